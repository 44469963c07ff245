"""vLLM's options that are not ours: those ignored with a notice, and those refused with the reason."""

from typing import Literal, NamedTuple

_GRAPHS = "nothing is compiled, and decode steps are captured by default"
# `ascend-ray serve` has these options, in config/nodes.py. The reasons are for `LLM`, the other commands and the chart.
_PLACEMENT = "ranks and addresses follow from Ray's placement"
_ONE_COMMAND = "only `ascend-ray serve` joins other commands; elsewhere Ray places the ranks"
_NO_REQUEST_LOG = "requests are logged only with --enable-log-requests"

# vLLM's options that mean nothing here, and why.
IGNORED = {
    "additional_config": "no extra tuning is needed",
    "all2all_backend": "see --expert-exchange",
    "async_scheduling": "scheduling always overlaps execution",
    "compilation_config": _GRAPHS,
    "cuda_graph_sizes": _GRAPHS,
    "cudagraph_capture_sizes": _GRAPHS,
    "data_parallel_address": _PLACEMENT,
    "data_parallel_backend": _PLACEMENT,
    "data_parallel_rpc_port": _PLACEMENT,
    "data_parallel_size_local": _PLACEMENT,
    "disable_custom_all_reduce": "collectives are chosen automatically",
    "disable_log_requests": _NO_REQUEST_LOG,
    "disable_uvicorn_access_log": _NO_REQUEST_LOG,
    "distributed_executor_backend": "ranks are processes of their own, placed by Ray or by the node flags",
    "enable_chunked_prefill": "prefill is always chunked",
    "enable_elastic_ep": "any expert-parallel group can be resized",
    "enable_prompt_tokens_details": "usage always reports cached tokens",
    "guided_decoding_backend": "grammars are always llguidance's",
    "max_num_queued_reqs": "the queue is bounded by --max-waiting-requests",
    "max_num_queued_tokens": "the queue is bounded by --max-waiting-requests",
    "max_seq_len_to_capture": _GRAPHS,
    "structured_outputs_config": "grammars are always llguidance's; see also --reasoning-parser",
    "mm_encoder_tp_mode": "every rank has the whole encoder",
    "mm_processor_cache_gb": "ranks keep the features of recent media",
    "swap_space": "preempted requests are recomputed, not swapped",
    "uvicorn_log_level": _NO_REQUEST_LOG,
}


class Unsupported(NamedTuple):
    reason: str
    harmless: tuple[object, ...] = (False,)  # values that leave the feature off, and so are accepted


# vLLM's options for features that we lack.
UNSUPPORTED = {
    "cpu_offload_gb": Unsupported("weights cannot be offloaded", (0,)),
    "data_parallel_multi_port_external_lb": Unsupported("start a command for each port, with --data-parallel-rank"),
    "headless": Unsupported(_ONE_COMMAND),
    "nnodes": Unsupported(_ONE_COMMAND, (1,)),
    "enable_lora": Unsupported("LoRA adapters are not supported; merge the adapter into the model"),
    "kv_cache_dtype": Unsupported("the cache cannot be quantised; it has the type given by dtype", ("auto",)),
    "kv_transfer_config": Unsupported("only `ascend-ray serve` takes it; elsewhere, use the pools"),
    "lora_modules": Unsupported(
        "LoRA adapters are not supported; merge the adapter into the model", (False, ["False"])
    ),
    "rope_scaling": Unsupported('give it as hf_overrides: {"rope_scaling": {...}}'),
    "tokenizer_mode": Unsupported("the tokenizer is always the one transformers chooses", ("auto",)),
}

IGNORED_SPECULATION = {
    "disable_by_batch_size": "the depth adapts to the batch",
    "disable_padded_drafter_batch": "drafts have one shape",
    "draft_tensor_parallel_size": "the drafter is divided as the model is",
    "enforce_eager": "the drafter is captured whenever the model is",
    "max_model_len": "the drafter has the model's context",
}

SHORT_FLAGS = {
    "O": "compilation_config",
    "cc": "compilation_config",
    "dpa": "data_parallel_address",
    "dpb": "data_parallel_backend",
    "dpl": "data_parallel_size_local",
    "dpm": "data_parallel_multi_port_external_lb",
    "dpp": "data_parallel_rpc_port",
    "n": "nnodes",
}

Arity = Literal["switch", "value", "list", "object"]

# What follows each of those flags in vLLM's own parser.
ARITY: dict[str, Arity] = {
    **dict.fromkeys([*IGNORED, *UNSUPPORTED], "value"),
    "additional_config": "object",
    "async_scheduling": "switch",
    "compilation_config": "object",
    "cuda_graph_sizes": "list",
    "cudagraph_capture_sizes": "list",
    "data_parallel_multi_port_external_lb": "switch",
    "disable_custom_all_reduce": "switch",
    "disable_log_requests": "switch",
    "disable_uvicorn_access_log": "switch",
    "enable_chunked_prefill": "switch",
    "enable_elastic_ep": "switch",
    "enable_lora": "switch",
    "enable_prompt_tokens_details": "switch",
    "headless": "switch",
    "kv_transfer_config": "object",
    "lora_modules": "list",
    "rope_scaling": "object",
    "structured_outputs_config": "object",
}
