# Four Atlas A2 cards of 64 GiB for each replica.
model: Qwen/Qwen3-Next-80B-A3B-Instruct
chip: a2
parallel: {tensor: 4}
replicas: {min: 1, max: 2}
options: {max-model-len: 32768, max-num-seqs: 128}
weights: {claimName: models}
apiKey: {name: ascend-ray}
gateway: {replicas: 2}
