"""A server that is one prefill or decode replica behind the user's proxy, and speaks vLLM's `kv_transfer_params`."""
