served-model-name: [m, other]
max_model_len: 1K
max-num-seqs: 4
no-enable-log-requests: true
enable-auto-tool-choice: true
tool-call-parser: hermes
reasoning-parser: qwen3
speculative-config: {method: ngram, num_speculative_tokens: 2, adaptive: false}
override-generation-config:
  temperature: 0
swap-space: 4
kv-cache-dtype: auto
