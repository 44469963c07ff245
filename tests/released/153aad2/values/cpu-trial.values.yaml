# A first try on any cluster, with no NPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
chip: cpu
replicas: {min: 1, max: 2}
options: {max-num-seqs: 16}
worker: {cpus: 2, memoryGi: 4, sharedMemoryGi: 1}
gateway:
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 2Gi}
head:
  resources:
    requests: {cpu: 500m, memory: 4Gi}
    limits: {memory: 4Gi}
