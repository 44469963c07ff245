"""Teacher-forced parity: transformers reads the server's tokens, and each log-probability is compared."""

from pathlib import Path
from statistics import fmean, median
from typing import Any

from ascend_ray.checkpoint.model_config import read_config
from ascend_ray.checkpoint.schemes import read_quantisation
from ascend_ray.checkpoint.source import ModelSource
from ascend_ray.config.engine import EngineSettings
from ascend_ray.console import format_bytes
from ascend_ray.gateway.text.tokenizer import keep_transformers_off_npus
from ascend_ray.host import system
from ascend_ray.qualify.consistency import EXACT_GAP
from ascend_ray.qualify.endpoint import Scored, ServerClient
from ascend_ray.qualify.steps import StepSkippedError, require

TIMES_ITS_OWN_ROUNDING = 2.5
QUANTISED_LOSS = 0.05  # nats a token
_PROMPT_TOKENS, _REPLY_TOKENS = 256, 32
_MEMORY_PER_STORED_BYTE = 3  # float32 from 16 bits, while the files are mapped


async def collect(server: ServerClient, count: int) -> list[Scored]:
    """Passages and their continuations, so that both prefill and decode are compared."""
    texts = []
    for number in range(count):
        prompt = server.passage(4 * number, min(_PROMPT_TOKENS, server.context - _REPLY_TOKENS))
        read, reply = await server.read_text(prompt), await server.continue_text(prompt, _REPLY_TOKENS, number)
        texts.append(Scored(reply.tokens, read.logprobs + reply.logprobs))
    return texts


def judge(settings: EngineSettings, served_as: str, texts: list[Scored]) -> str:
    """`served_as` is the server's type, followed by any integer schemes."""
    folder, (dtype, _, schemes) = _loadable_folder(settings), served_as.partition(", ")
    ours = [logprob for text in texts for logprob in text.logprobs]
    exact = _reference(folder, settings, "float32", texts)
    gaps = _gaps(ours, exact)
    if schemes:
        # Only the passages count: the replies are the quantised model's own samples, which it likes better.
        is_passage = [left > _REPLY_TOKENS for text in texts for left in range(len(text.logprobs), 0, -1)]
        loss = fmean(b - a for a, b, counts in zip(ours, exact, is_passage, strict=True) if counts)
        found = f"{schemes} changes the loss by {loss:+.3f} nats a token, of {QUANTISED_LOSS} allowed"
        require(abs(loss) <= QUANTISED_LOSS, found)
    elif dtype == "float32":
        found = f"over {len(gaps)} tokens the largest gap is {max(gaps):.2g}, of {EXACT_GAP} allowed"
        require(max(gaps) <= EXACT_GAP, found)
    else:
        # Any rounding can send a token to another expert, and one such token outweighs all others in a mean.
        is_sparse = "num_experts_per_tok" in str(read_config(folder, settings.model.hf_overrides))
        name, average = ("median", median) if is_sparse else ("mean", fmean)
        own, theirs = average(gaps), average(_gaps(_reference(folder, settings, dtype, texts), exact))
        found = (
            f"over {len(gaps)} tokens the {name} gap to float32 is {own:.2g}; "
            f"transformers' own in {dtype} is {theirs:.2g}, and {TIMES_ITS_OWN_ROUNDING} times that is allowed"
        )
        require(own <= TIMES_ITS_OWN_ROUNDING * theirs, found)
    return found


def _gaps(first: list[float], second: list[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(first, second, strict=True)]


def _loadable_folder(settings: EngineSettings) -> Path:
    if not settings.model.name:
        raise StepSkippedError("name the server's checkpoint as MODEL")
    if settings.model.load_format == "dummy":
        raise StepSkippedError("the server's weights are random")
    folder = (source := ModelSource.from_settings(settings)).fetch_config()
    if stored := read_quantisation(folder, read_config(folder, settings.model.hf_overrides), None).format:
        raise StepSkippedError(f"the checkpoint is stored as {stored}, so there is no float32 model to compare with")
    if source.needs_download:
        raise StepSkippedError("the weights are not on this host")
    needed = _MEMORY_PER_STORED_BYTE * sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    if needed > (free := system.free_memory_bytes()):
        raise StepSkippedError(f"transformers needs about {format_bytes(needed)}, and {format_bytes(free)} is free")
    return folder


def _reference(folder: Path, settings: EngineSettings, dtype: str, texts: list[Scored]) -> list[float]:
    import torch

    model, found = _load(folder, settings, getattr(torch, dtype)), []
    with torch.no_grad():
        for text in texts:
            tokens = torch.tensor(text.tokens)
            rows = model(input_ids=tokens[None]).logits[0, :-1].float().log_softmax(-1)
            found += rows.gather(1, tokens[1:, None])[:, 0].tolist()
    return found


def _load(folder: Path, settings: EngineSettings, dtype: Any) -> Any:
    keep_transformers_off_npus()
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, **settings.model.hf_overrides or {}
        )
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
        return kind.from_pretrained(folder, config=config, dtype=dtype, experts_implementation="eager").eval()
    except Exception as error:
        raise StepSkippedError(f"transformers cannot load this model: {error!s:.200}") from None
