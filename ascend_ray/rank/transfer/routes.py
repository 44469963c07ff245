"""Which sender gives a receiver which part of each cache, when their groups divide the model differently."""

from collections.abc import Iterator

from msgspec import Struct

from ascend_ray.errors import EngineError
from ascend_ray.protocol.transfer import CacheShard


class Part(Struct, array_like=True):
    """`count` units of one cache, by their places on the sender and on the receiver."""

    name: str
    source: int
    target: int
    count: int
    is_blank: bool = False  # no sender has it, so the receiver writes zeros along with this sender's pieces


def route(senders: list[list[CacheShard]], receiver: list[CacheShard], turn: int) -> list[list[Part]]:
    """Each sender's parts, which cover the receiver's exactly once. Senders that hold the same take turns."""
    by_name = [{shard.name: shard for shard in shards} for shards in senders]
    parts: list[list[Part]] = [[] for _ in senders]
    groups: dict[int, int] = {}  # a sender for each
    for number, wanted in enumerate(receiver):
        offers = [
            (sender, *span)
            for sender, shards in enumerate(by_name)
            if (held := shards.get(wanted.name)) and (held.group, held.width) == (wanted.group, wanted.width)
            for span in _spans(held)
        ]
        if wanted.is_draft and not offers and wanted.group in groups:
            count = sum(stop - start for start, stop in wanted.units)
            parts[groups[wanted.group]].append(Part(wanted.name, 0, 0, count, is_blank=True))
            continue
        for units, offset in _spans(wanted):
            unit = units.start
            while unit < units.stop:
                if not (holders := [offer for offer in offers if unit in offer[1]]):
                    raise EngineError(f"the replicas' caches are laid out differently, in {wanted.name}")
                sender, offered, source_offset = holders[(turn + number) % len(holders)]
                count = min(units.stop, offered.stop) - unit
                parts[sender].append(Part(wanted.name, unit + source_offset, unit + offset, count))
                groups[wanted.group] = sender
                unit += count
    return parts


def _spans(shard: CacheShard) -> Iterator[tuple[range, int]]:
    """Ranges of units, and what to add to a unit to get its place on the rank."""
    place = 0
    for start, stop in shard.units:
        yield range(start, stop), place - start
        place += stop - start
