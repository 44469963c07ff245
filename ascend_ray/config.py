"""Every setting, declared once. Flags, YAML keys, `LLM(...)` arguments and docs/options.md derive from here."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Ranks = Annotated[int, Meta(ge=1, le=1024)]
Replicas = Annotated[int, Meta(ge=0, le=1024)]
Seconds = Annotated[float, Meta(ge=0, le=1e8)]
Timeout = Annotated[float, Meta(gt=0, le=1e6)]


def _help(text: str, *short_flags: str) -> Meta:
    return Meta(description=text, extra={"short_flags": short_flags})


class Speculation(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The keys of --speculative-config."""

    method: Literal["ngram", "mtp", "eagle3"]
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=15)]
    model: str | None = None  # for eagle3
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=64)] = 2
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=64)] = 5
    adaptive: bool = True


class PoolerConfig(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The keys of --pooler-config."""

    pooling_type: Literal["CLS", "LAST", "MEAN", "MAX"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # its older name


class EngineSettings(msgspec.Struct, kw_only=True, frozen=True):
    """What `LLM(...)` and `ascend-ray serve` have in common."""

    model: Annotated[str, _help("A local folder, or a model's name on the Hugging Face hub or ModelScope.")]
    tokenizer: Annotated[str | None, _help("Take the tokenizer from this folder or hub name instead.")] = None
    revision: Annotated[str | None, _help("The model's branch, tag or commit on the hub.")] = None
    download_dir: Annotated[str | None, _help("Where downloads are kept, instead of the hub's own cache.")] = None
    use_modelscope: Annotated[bool, _help("Download from ModelScope. VLLM_USE_MODELSCOPE=true sets it too.")] = False
    trust_remote_code: Annotated[bool, _help("Run the tokenizer code that comes with the model.")] = False
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], _help("`dummy` reads no weights and uses random ones.")
    ] = "auto"
    hf_overrides: Annotated[dict[str, Any] | None, _help("Values that replace those in config.json.")] = None
    generation_config: Annotated[
        Literal["auto", "vllm"],
        _help("`auto` takes sampling defaults from generation_config.json; `vllm` uses neutral ones."),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None, _help("Sampling defaults that replace those in generation_config.json.")
    ] = None
    chat_template: Annotated[str | None, _help("A Jinja chat template, or the path of a file that holds one.")] = None
    tool_call_parser: Annotated[
        str | None, _help("The format of the model's tool calls. By default it is told from the chat template.")
    ] = None
    enable_auto_tool_choice: Annotated[
        bool, _help("Refuse to start unless that format is known. Calls are parsed without this too.")
    ] = False
    reasoning_parser: Annotated[
        str | None,
        _help("Split reasoning from content, in this format: `qwen3`, `deepseek_r1`, `deepseek_v3` or `pangu`."),
    ] = None
    limit_mm_per_prompt: Annotated[
        dict[str, Any] | None, _help('Most items in a request. By default `{"image": 32, "video": 4, "audio": 8}`.')
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None,
        _help("`min_pixels` and `max_pixels` that an image or frame is resized to, and the `fps` taken from a video."),
    ] = None
    allowed_media_domains: Annotated[
        list[str] | None, _help("Hosts that media may be fetched from. By default, none.")
    ] = None
    allowed_local_media_path: Annotated[
        str | None, _help("A folder under which `file://` media may be read. By default, none.")
    ] = None
    runner: Annotated[
        Literal["auto", "generate", "pooling"], _help("What the model is served for. `auto` reads the checkpoint.")
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"], _help("Serve a model that generates text as one that pools.")
    ] = "auto"
    task: Annotated[
        Literal["auto", "generate", "embed", "embedding", "classify", "score", "transcription"],
        _help("The older form of those two."),
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any] | None,
        _help('Replaces the checkpoint\'s pooling: `{"pooling_type": "MEAN", "use_activation": false}`.'),
    ] = None

    device: Annotated[
        Literal["auto", "npu", "cpu", "portable", "emulated-a2", "emulated-310p"],
        _help("`auto` takes an Ascend NPU if the host has one, else `cpu`, our kernels. `portable` is plain PyTorch."),
    ] = "auto"
    strict_operators: Annotated[
        bool, _help("On an NPU, refuse to start if an operator fails the self-check, instead of replacing it.")
    ] = False
    strict_emulation: Annotated[
        bool, _help("On an emulated chip, refuse the uses of operators that the vendor does not document.")
    ] = False
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        _help("Type of the weights and the cache. `auto` keeps the checkpoint's, if the device takes it."),
    ] = "auto"
    quantization: Annotated[
        Literal["w8a8", "ascend", "compressed-tensors", "fp8"] | None,
        _help(
            "`w8a8` quantises while loading. The others name the checkpoint's format, which is detected anyway.", "-q"
        ),
    ] = None
    speculative_config: Annotated[
        dict[str, Any] | None,
        _help(
            'Guess tokens and verify them: `{"method": "ngram", "num_speculative_tokens": 4}`, or `mtp` or `eagle3`.'
        ),
    ] = None
    cpu_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        _help("Compute threads for each rank. By default the ranks on a host share the physical cores evenly."),
    ] = None
    enforce_eager: Annotated[bool, _help("Do not capture decode steps. This is the slow path.")] = False

    tensor_parallel_size: Annotated[Ranks, _help("Devices that divide each layer between them.", "-tp")] = 1
    pipeline_parallel_size: Annotated[Ranks, _help("Stages, each with some of the layers.", "-pp")] = 1
    data_parallel_size: Annotated[
        Ranks, _help("Copies that serve different requests. With expert parallelism, they share the experts.", "-dp")
    ] = 1
    enable_expert_parallel: Annotated[
        bool, _help("Give each rank whole experts, spread over the tensor and data parallel ranks.", "-ep")
    ] = False
    expert_exchange: Annotated[
        Literal["auto", "all-reduce", "all-to-all"],
        _help("How tokens reach their experts. `auto` takes all-to-all for more than 8 NPUs, or CPUs across hosts."),
    ] = "auto"
    enable_dbo: Annotated[
        bool, _help("Cut each step in two, so that one half computes while the other's tokens travel to their experts.")
    ] = False
    dbo_decode_token_threshold: Annotated[
        Annotated[int, Meta(ge=2)], _help("With --enable-dbo, the fewest tokens in a decode step that is cut.")
    ] = 2
    dbo_prefill_token_threshold: Annotated[
        Annotated[int, Meta(ge=2)], _help("The same, for a step that holds a prompt.")
    ] = 2
    ray_address: Annotated[
        str | None, _help("Place the ranks on this Ray cluster, `auto` or HOST:PORT, instead of an embedded one.")
    ] = None

    max_model_len: Annotated[
        Count | None,
        _help("Most tokens in a prompt and its reply, like 8192 or 32K. By default the model's own, if that fits."),
    ] = None
    max_num_seqs: Annotated[
        Annotated[int, Meta(ge=1, le=4096)], _help("Most sequences that a replica runs at once.")
    ] = 256
    max_num_batched_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=2**20)] | None,
        _help("Most tokens in one step; longer prompts are cut into chunks. By default 512, on NPUs 1024 or 2048."),
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)],
        _help("The share of an NPU's memory to use. On CPUs, the share of free memory that all caches may grow to."),
    ] = 0.9
    block_size: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        _help("Tokens in a cache page. A multiple of 16; by default 16 on CPUs and up to 128 on NPUs."),
    ] = None
    num_gpu_blocks_override: Annotated[Count | None, _help("Give the cache exactly this many pages.")] = None
    enable_prefix_caching: Annotated[bool, _help("Reuse the cache of prompts that start alike.")] = True
    state_snapshot_share: Annotated[
        Annotated[float, Meta(gt=0, le=0.5)],
        _help("For models with recurrent state, the most of the cache's memory that copies of it may take."),
    ] = 0.2

    max_logprobs: Annotated[
        Annotated[int, Meta(ge=0)], _help("Most alternatives that a request may ask log-probabilities for.")
    ] = 20
    max_n: Annotated[Count, _help("Most choices that a request may ask for, for each prompt.")] = 128
    max_stop_strings: Annotated[Count, _help("Most stop strings in a request.")] = 64
    max_stop_length: Annotated[Count, _help("Most characters in a stop string.")] = 1024
    seed: Annotated[int | None, _help("Makes the seeds given to unseeded requests repeat from run to run.")] = None
    stall_timeout: Annotated[
        Annotated[float, Meta(gt=0)],
        _help("Seconds without a finished step, while work waits, after which the engine counts as dead."),
    ] = 300.0
    resume_streams: Annotated[
        bool, _help("When a replica fails, continue its requests on another or on its replacement.")
    ] = True
    disable_log_stats: Annotated[bool, _help("Do not print the throughput line.")] = False
    enable_log_requests: Annotated[
        bool, _help("Log each request's id, token counts and times, in the gateway and the engine. Never its text.")
    ] = False
    log_format: Annotated[Literal["text", "json"], _help("`json` prints one object on each line.")] = "text"
    profile: Annotated[str | None, _help("A folder where each rank writes a trace of its first steps.")] = None
    profile_steps: Annotated[Annotated[int, Meta(ge=1, le=2000)], _help("How many steps --profile records.")] = 32

    @property
    def speculation(self) -> Speculation | None:
        return msgspec.convert(self.speculative_config, Speculation, strict=False) if self.speculative_config else None

    @property
    def total_ranks(self) -> int:
        return self.data_parallel_size * self.pipeline_parallel_size * self.tensor_parallel_size

    @property
    def replicas(self) -> int:
        """Engines that a server runs independently. A gang is one."""
        return 1 if self.enable_expert_parallel else self.data_parallel_size

    def for_engine(self) -> "EngineSettings":
        """A copy without the server's own settings, so that no secret travels with it."""
        return EngineSettings(**{name: getattr(self, name) for name in EngineSettings.__struct_fields__})


class ServerSettings(EngineSettings, kw_only=True, frozen=True):
    """What only `ascend-ray serve` has."""

    host: Annotated[str, _help("The address to listen on. Use 0.0.0.0 to accept other machines.")] = "127.0.0.1"
    port: Annotated[Annotated[int, Meta(ge=1, le=65535)], _help("The port to listen on.")] = 8000
    served_model_name: Annotated[
        list[str] | None, _help("Names that the API answers to, instead of MODEL. Replies carry the first.")
    ] = None
    api_key: Annotated[list[str] | None, _help("Require one of these bearer tokens. By default, VLLM_API_KEY.")] = None
    ssl_keyfile: Annotated[str | None, _help("The private key for HTTPS, in PEM form.")] = None
    ssl_certfile: Annotated[str | None, _help("The certificate for HTTPS, in PEM form.")] = None
    shutdown_timeout: Annotated[
        Annotated[float, Meta(ge=0)],
        _help("Seconds that running requests get to finish after Ctrl-C or SIGTERM, or on a replica that is removed."),
    ] = 30.0
    max_body_size: Annotated[Count, _help("Most bytes in a request's body, like 32M.")] = 32 << 20
    max_body_nesting: Annotated[Annotated[int, Meta(ge=4, le=200)], _help("Most levels in a JSON body.")] = 64
    max_body_values: Annotated[
        Count, _help("Most values in a JSON body, such as token ids. A string, key or object counts as 16.")
    ] = 1 << 20
    max_prompts: Annotated[Count, _help("Most prompts, inputs or documents in a request, times its `n`.")] = 2048
    max_request_tokens: Annotated[
        Count, _help("Most tokens in all of a request's prompts, times its `n`. A prompt log-probability counts as 4.")
    ] = 1 << 21
    extra_models: Annotated[
        dict[str, Any] | None,
        _help('More models behind the same port, each with its options: `{"NAME": {"model": "MODEL", ...}}`.'),
    ] = None

    api_server_count: Annotated[Ranks, _help("Gateways, which share the port.", "-asc")] = 1
    routing: Annotated[
        Literal["soonest", "round-robin"],
        _help("`soonest` weighs the prefix that each replica holds against its load."),
    ] = "soonest"
    max_waiting_requests: Annotated[
        Count, _help("Requests that may wait for each replica. Further ones get 429 with Retry-After.")
    ] = 1024
    replica_wait_timeout: Annotated[
        Timeout, _help("Seconds that a request waits while no replica is ready, as after scaling to zero.")
    ] = 900.0

    min_replicas: Annotated[Replicas | None, _help("The fewest replicas when autoscaling; may be 0.")] = None
    max_replicas: Annotated[Ranks | None, _help("The most replicas when autoscaling.")] = None
    upscale_delay: Annotated[Seconds, _help("Seconds of pressure before replicas are added.")] = 10.0
    downscale_delay: Annotated[Seconds, _help("Seconds of spare capacity before replicas are removed.")] = 300.0

    prefill_replicas: Annotated[Ranks | None, _help("Replicas that only read prompts.")] = None
    prefill_tensor_parallel_size: Annotated[Ranks | None, _help("For those, instead of -tp.")] = None
    prefill_data_parallel_size: Annotated[Ranks | None, _help("For those, with -ep, instead of -dp.")] = None
    prefill_min_replicas: Annotated[Replicas | None, _help("For those, instead of --min-replicas.")] = None
    prefill_max_replicas: Annotated[Ranks | None, _help("For those, instead of --max-replicas.")] = None
    prefill_downscale_delay: Annotated[Seconds | None, _help("For those, instead of --downscale-delay.")] = None
    decode_replicas: Annotated[Ranks | None, _help("Replicas that take over their cache and write the reply.")] = None
    decode_tensor_parallel_size: Annotated[Ranks | None, _help("For those, instead of -tp.")] = None
    decode_data_parallel_size: Annotated[Ranks | None, _help("For those, with -ep, instead of -dp.")] = None
    decode_min_replicas: Annotated[Replicas | None, _help("For those, instead of --min-replicas.")] = None
    decode_max_replicas: Annotated[Ranks | None, _help("For those, instead of --max-replicas.")] = None
    decode_downscale_delay: Annotated[Seconds | None, _help("For those, instead of --downscale-delay.")] = None
    prefill_threshold: Annotated[Count, _help("A prompt with fewer uncached tokens skips the prefill pool.")] = 64
    kv_transfer_timeout: Annotated[
        Timeout, _help("Seconds that pages are held for a transfer whose prefill has ended, or whose sender is silent.")
    ] = 30.0
    kv_transport: Annotated[
        Literal["auto", "tcp"], _help("`auto` takes HCCL between NPUs, if a probe passes, and otherwise TCP.")
    ] = "auto"

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [self.model]


class BatchSettings(EngineSettings, kw_only=True, frozen=True):
    """What `ascend-ray run-batch` adds."""

    input_file: Annotated[str | None, _help("An OpenAI batch file: one request on each line.", "-i")] = None
    output_file: Annotated[str | None, _help("Results are appended here; a second run resumes it.", "-o")] = None
    served_model_name: Annotated[list[str] | None, _help("Names that the requests may use, instead of MODEL.")] = None


class QuantizeSettings(EngineSettings, kw_only=True, frozen=True):
    """What `ascend-ray quantize` adds. The engine's options are for the two runs that measure the loss."""

    scheme: Annotated[Literal["w8a8", "w4a8"], _help("Bits of the weights, and of the inputs.")] = "w8a8"
    output: Annotated[str | None, _help("A new folder for the quantised model.", "-o")] = None
    sample_text: Annotated[str | None, _help("A text file to measure the loss on, instead of ours.")] = None
    measure_loss: Annotated[bool, _help("Run the model before and after, which needs a device that it fits.")] = True


class PlanSettings(ServerSettings, kw_only=True, frozen=True):
    """What `ascend-ray plan` adds to serve's flags."""

    device: Annotated[
        Literal["auto", "cpu", "portable", "a2", "a3", "310p", "npu", "emulated-a2", "emulated-310p"],
        _help("This host's CPU, or one Atlas A2 card, A3 die or 310P chip."),
    ] = "auto"  # type: ignore[assignment]
    device_memory_gb: Annotated[
        Annotated[float, Meta(gt=0, le=2**20)] | None,
        _help("The device's memory in GiB. By default 64 for an A2 or A3, 48 for a 310P, and what is free for a CPU."),
    ] = None
    count_launches: Annotated[
        bool, _help("With an emulated device, trace a decode step and count what it launches.")
    ] = False
    json: Annotated[bool, _help("Print the plan as JSON, and nothing else on standard output.")] = False


class DoctorSettings(EngineSettings, kw_only=True, frozen=True):
    """What `ascend-ray doctor` adds to the engine's flags."""

    model: Annotated[str, _help("Optional: a model whose shapes the operators are checked at.")] = ""
    json: Annotated[bool, _help("Print the report as JSON, and nothing else on standard output.")] = False


class QualifySettings(ServerSettings, kw_only=True, frozen=True):
    """What `ascend-ray qualify` adds to serve's flags."""

    model: Annotated[str, _help("The model to serve. With --url, the checkpoint behind it, if you have it.")] = ""
    port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None, _help("The port to listen on. By default a free one.")
    ] = None  # type: ignore[assignment]
    url: Annotated[str | None, _help("Qualify the server that runs here, instead of starting one.")] = None
    output: Annotated[str | None, _help("The folder for report.json, report.html and the logs.", "-o")] = None
    quick: Annotated[bool, _help("Use short loads, and run only the lm-eval tasks that are named.")] = False
    baseline: Annotated[str | None, _help("The output of an earlier run, to flag regressions against.")] = None
    tasks: Annotated[
        list[str] | None, _help("lm-eval tasks, or their YAML files. By default gsm8k and ceval-valid.")
    ] = None
    include_path: Annotated[str | None, _help("A folder with more tasks for lm-eval.")] = None
    limit: Annotated[Count | None, _help("Ask only this many questions of each task.")] = None
    apply_chat_template: Annotated[bool, _help("Have lm-eval put its questions in the chat template.")] = False
