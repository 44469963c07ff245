# One batch file on two groups of four Atlas A2 cards, which are freed when it is done.
model: Qwen/Qwen3-Next-80B-A3B-Instruct
chip: a2
parallel: {tensor: 4}
replicas: {min: 2, max: 2}
options: {max-model-len: 8192}
weights: {claimName: models}
batch: {enabled: true, claimName: batches, input: requests.jsonl, output: results.jsonl}
