# A chat model and an embedder on Atlas A2 cards, and a reranker on CPUs, behind one port and under MindCluster's Volcano.
model: Qwen/Qwen3-Next-80B-A3B-Instruct
chip: a2
parallel: {tensor: 4}
options: {max-model-len: 32768, max-num-seqs: 128}
extraModels:
  embedder:
    model: Qwen/Qwen3-Embedding-0.6B
    replicas: {min: 1, max: 2}
    worker: {memoryGi: 8}
  reranker:
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    chip: cpu
    worker: {cpus: 8, memoryGi: 8}
volcano: {enabled: true}
weights: {claimName: models}
apiKey: {name: ascend-ray}
