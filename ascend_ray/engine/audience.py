"""The gateways of one engine: which sequence is whose, and what each of them is told."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ascend_ray.messages import EngineStats, Frame

Sink = Callable[[Frame], None]  # writes to one gateway, without waiting

_QUIET_PERIOD_S = 0.1  # a gateway that has nothing in a step hears of it only this often


@dataclass
class _Feed:
    """One member's news for one gateway."""

    frame: Frame
    wants_prefixes: bool
    sent_load: tuple[int, int] = (-1, -1)
    sent_at: float = 0.0


class Audience:
    def __init__(self) -> None:
        self._feeds: dict[Sink, list[_Feed]] = {}
        self.owners: dict[str, Sink] = {}

    def join(self, gateway: Sink, prefixes: list[set[int]], wants_prefixes: bool) -> None:
        """`prefixes` has what each member holds now."""
        frames = [
            Frame([], EngineStats(), member, prefixes=dict.fromkeys(held, True) if wants_prefixes else {})
            for member, held in enumerate(prefixes)
        ]
        self._feeds[gateway] = [_Feed(frame, wants_prefixes) for frame in frames]

    def leave(self, gateway: Sink) -> list[str]:
        """Returns its sequences."""
        self._feeds.pop(gateway, None)
        return [sequence_id for sequence_id, owner in self.owners.items() if owner is gateway]

    def accept(self, gateway: Sink, member: int, sequence_id: str) -> None:
        self.owners[sequence_id] = gateway
        self._feeds[gateway][member].frame.received += 1

    def tell(self, member: int, news: Frame) -> None:
        owners, frames = self.owners, {gateway: feeds[member].frame for gateway, feeds in self._feeds.items()}
        for sequence_id in news.seated:
            if gateway := owners.get(sequence_id):
                frames[gateway].seated.append(sequence_id)
        for sequence_id, transfer in news.intakes.items():
            if gateway := owners.get(sequence_id):
                frames[gateway].intakes[sequence_id] = transfer
        for sequence_id in news.returned:
            if gateway := owners.pop(sequence_id, None):
                frames[gateway].returned.append(sequence_id)
        for update in news.updates:
            if gateway := owners.pop(update.id, None) if update.finish_reason else owners.get(update.id):
                frames[gateway].updates.append(update)

        stats, now = news.stats, time.monotonic()
        load = stats.running, stats.waiting
        for number, (gateway, frame) in enumerate(frames.items()):
            feed = self._feeds[gateway][member]
            if feed.wants_prefixes:
                frame.prefixes |= news.prefixes
            # The counters go to the oldest gateway alone, so that their sum over the gateways is right.
            frame.stats = EngineStats(*load, stats.cache_usage, stats.queued_tokens) if number else stats
            is_own = frame.updates or frame.received or frame.seated or frame.returned or frame.intakes
            if is_own or not number or load != feed.sent_load or now - feed.sent_at > _QUIET_PERIOD_S:
                feed.frame, feed.sent_load, feed.sent_at = Frame([], stats, member), load, now
                gateway(frame)
