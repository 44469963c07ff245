"""Token ids only: admission, batching, preemption and cache book-keeping."""
