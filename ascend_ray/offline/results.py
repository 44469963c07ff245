"""From finished choices to what `LLM` returns."""

from ascend_ray.console import log
from ascend_ray.errors import GenerationError
from ascend_ray.gateway.requests.events import Text
from ascend_ray.gateway.requests.generation import Choice
from ascend_ray.gateway.text.tokenizer import Tokenizer
from ascend_ray.outputs import CompletionOutput, Logprob, RequestOutput
from ascend_ray.protocol.outputs import TokenLogprobs

_MOST_NAMED = 20


def report_failures(errors: list[list[str | None]]) -> None:
    """Takes the error of each output, by prompt. A call that has nothing else to return raises the first."""
    failed = [index for index, own in enumerate(errors) if any(own)]
    if failed and all(map(all, errors)):
        raise GenerationError(errors[0][0])
    if failed:
        named = ", ".join(map(str, failed[:_MOST_NAMED])) + ", ..." * (len(failed) > _MOST_NAMED)
        log.warning("%d of %d prompts failed, at index %s", len(failed), len(errors), named)


def request_output(request_id: str, text: str | None, choices: list[Choice], tokenizer: Tokenizer) -> RequestOutput:
    """`text` stands for a prompt that was given as token ids."""
    first, outputs = choices[0], []
    for index, choice in enumerate(choices):
        delta, is_scored = choice.read(), choice.params.logprobs is not None
        outputs.append(
            CompletionOutput(
                index=index,
                text="".join(event.text for event in delta.events if isinstance(event, Text)),
                token_ids=delta.token_ids,
                cumulative_logprob=sum(score.logprob for score in delta.logprobs) if is_scored else None,
                logprobs=_logprobs(delta.token_ids, delta.logprobs, tokenizer) if is_scored else None,
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
            )
        )
    prompt_ids, prompt_logprobs = first.request.prompt, None
    scores = max((choice.prompt_scores for choice in choices), key=len)  # one that failed may lack some
    if first.params.prompt_logprobs is not None and len(scores) == len(prompt_ids) - 1:
        prompt_logprobs = [None, *_logprobs(prompt_ids[1:], scores, tokenizer)]
    prompt = text if first.prompt.text is None else first.prompt.text
    return RequestOutput(request_id, prompt, prompt_ids, prompt_logprobs, outputs, first.cached_tokens)


def _logprobs(token_ids: list[int], scores: list[TokenLogprobs], tokenizer: Tokenizer) -> list[dict[int, Logprob]]:
    return [
        {token: Logprob(logprob, rank, tokenizer.token_label(token)) for token, logprob, rank in score.ranked(chosen)}
        for chosen, score in zip(token_ids, scores, strict=True)
    ]
