# ascend-ray serve --config examples/serve.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: smol
max-model-len: 4K
max-num-seqs: 32
override-generation-config:
  temperature: 0.2
