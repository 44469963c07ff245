# Eight 310P chips, which is four Atlas 300I Duo cards. There are none to spare, so upgrades are in place.
model: /models/pangu-pro-moe-model
servedModelName: pangu-pro-moe
chip: 310p
parallel: {tensor: 8, expert: true}
options: {max-model-len: 8192, max-num-seqs: 32, trust-remote-code: true, reasoning-parser: pangu}
weights: {hostPath: /data/models, readOnly: true}
apiKey: {name: ascend-ray}
worker: {memoryGi: 16}
upgrade: in-place
