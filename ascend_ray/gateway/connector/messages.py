"""What the gateways of a prefill server and a decode server say to each other. Each exchange has its own connection."""

from msgspec import Struct

from ascend_ray.protocol.outputs import TokenLogprobs
from ascend_ray.protocol.requests import SequenceRequest


class Claim(Struct, tag=True):
    """The decoder has pages ready. It brings its own tokens, so no request can get the cache of another prompt.

    Hanging up cancels the export.
    """

    transfer_id: str  # as in kv_transfer_params, so for all of a request's prompts
    prompt: int
    cache_terms: dict[str, str]
    request: SequenceRequest


class Exported(Struct, tag=True):
    """The answer to a Claim."""

    problem: str | None
    cached_tokens: int = 0
    prompt_scores: list[TokenLogprobs] = []


class Decline(Struct, tag=True):
    """No Claim will come."""

    transfer_id: str


class Offer(Struct, tag=True):
    """From the prefill server that a layerwise proxy has chosen. The decoder hangs up when it needs nothing more."""

    transfer_id: str
    address: str  # signed
