"""The sampling defaults that a generation config gives."""

from typing import Any

from ascend_ray.config.frontend import SAMPLING_KEYS
from ascend_ray.errors import RequestError, UserError
from ascend_ray.gateway.requests.params import SamplingParams


def read_sampling_defaults(generation: dict[str, Any], label: str = "the generation config") -> dict[str, Any]:
    defaults = {ours: generation[key] for key, ours in SAMPLING_KEYS.items() if generation.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise UserError(f"{label}: {error}") from None
    return defaults
