"""Whether a reply depends on the path that its tokens took.

Rounding may flip one token, after which two replies cannot be compared. So each reply is read back as a prompt,
alone and cold, and every token's log-probability must be the same both times.
"""

import asyncio
import secrets
from statistics import fmean

from ascend_ray.qualify.endpoint import Scored, ServerClient
from ascend_ray.qualify.steps import StepSkippedError, require

EXACT_GAP = 0.005
ROUNDED_MEAN_GAP, ROUNDED_GAP = 0.1, 2.0
_PROMPT_LENGTHS = (300, 7, 41, 130)  # within a page, and across several of any size
_REPLY_TOKENS = 24


def _prompts(server: ServerClient) -> list[list[int]]:
    room = server.context - _REPLY_TOKENS - 1
    return [server.passage(number, min(length, room)) for number, length in enumerate(_PROMPT_LENGTHS)]


async def alone(server: ServerClient) -> list[Scored]:
    return [await server.continue_text(prompt, _REPLY_TOKENS, seed) for seed, prompt in enumerate(_prompts(server))]


async def batched(server: ServerClient) -> list[Scored]:
    requests = (server.continue_text(prompt, _REPLY_TOKENS, seed) for seed, prompt in enumerate(_prompts(server)))
    return await asyncio.gather(*requests)


async def cached(server: ServerClient) -> list[Scored]:
    """Tried several times, since routing may send a prompt to a replica that has not seen it."""
    prompt, salt = _prompts(server)[0], secrets.token_hex(8)
    for _ in range(9):
        if (reply := await server.continue_text(prompt, _REPLY_TOKENS, 0, salt)).cached_tokens:
            return [reply]
    raise StepSkippedError("a repeated prompt never came from the prefix cache")


async def judge(server: ServerClient, replies: list[Scored], others: list[Scored]) -> str:
    """`others` are the same requests' replies on the plain path, which must pass too."""
    read: dict[tuple[int, ...], Scored] = {}
    gaps = []
    for reply in [*replies, *others[: len(replies)]]:
        require(len(reply.logprobs) == _REPLY_TOKENS, f"a reply has {len(reply.logprobs)} log-probabilities")
        if (key := tuple(reply.tokens)) not in read:
            read[key] = await server.read_text(reply.tokens)
        gaps += [abs(a - b) for a, b in zip(reply.logprobs, read[key].logprobs[-_REPLY_TOKENS:], strict=True)]
    same = sum(reply.tokens == other.tokens for reply, other in zip(replies, others, strict=False))
    mean, largest = fmean(gaps), max(gaps)
    found = f"{same} of {len(replies)} replies are identical; "
    found += f"read back, the mean gap is {mean:.2g} and the largest {largest:.2g}"
    if server.is_exact:
        require(largest <= EXACT_GAP, f"{found}, above {EXACT_GAP}")
    else:
        require(
            mean <= ROUNDED_MEAN_GAP and largest <= ROUNDED_GAP, f"{found}, above {ROUNDED_MEAN_GAP} or {ROUNDED_GAP}"
        )
    return found
