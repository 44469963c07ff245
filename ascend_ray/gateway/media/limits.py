"""What media cost beyond their tokens."""

from collections.abc import Iterable

import numpy as np

from ascend_ray.errors import OverloadedError, RequestError
from ascend_ray.protocol.requests import Media

MAX_SENT_BYTES = 256 << 20  # for one prompt, whose every choice carries a copy
_MOST_HELD_BYTES = 4 << 30  # by a gateway, which keeps them in case a replica fails


def extra_positions(media: list[Media]) -> int:
    """By how much the rotary positions outrun the tokens, as they can in a video with few, far-apart frames."""
    gains = ((len(item.starts), np.frombuffer(item.offsets, np.int32)) for item in media)
    return max(0, sum(runs * (int(offsets.max()) + 1 - len(offsets) // 3) for runs, offsets in gains))


def require_memory(media: list[Media], choices: int, held: Iterable[Media]) -> None:
    if choices * sum(len(item.data) for item in media) > MAX_SENT_BYTES:
        raise RequestError(f"the resized media, times n, may take {MAX_SENT_BYTES >> 20} MiB at most", "n")
    if sum({id(item): len(item.data) for item in held}.values()) > _MOST_HELD_BYTES:
        raise OverloadedError(f"{_MOST_HELD_BYTES >> 30} GiB of media are already waiting; try again later")
