"""Prompts that a prefill server has read, and keeps in its prefix cache until a decode server comes for them."""

import time
from collections.abc import Iterable

from ascend_ray.engine.cache.manager import CacheManager
from ascend_ray.engine.sequence import Sequence


class Holds:
    """A hold takes pages, but no place among the running sequences. After it, they age like any cached prefix."""

    def __init__(self, cache: CacheManager, timeout: float) -> None:
        self._cache, self._timeout = cache, timeout
        self._held: dict[str, tuple[float, list[int]]] = {}  # by sequence, oldest first: the deadline and the pages

    def __len__(self) -> int:
        return len(self._held)

    @property
    def pages(self) -> Iterable[int]:
        return (page for _, pages in self._held.values() for page in pages)

    def take(self, sequence: Sequence) -> None:
        self.release(sequence.id)
        self._cache.pool.share(pages := self._cache.pages_for_export(sequence))
        self._held[sequence.id] = time.monotonic() + self._timeout, pages

    def release(self, sequence_id: str) -> None:
        if held := self._held.pop(sequence_id, None):
            self._cache.pool.release(held[1])

    def expire(self) -> None:
        while self._held and self._held[oldest := next(iter(self._held))][0] < time.monotonic():
            self.release(oldest)
