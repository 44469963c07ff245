"""From a gateway to an engine."""

from msgspec import Struct

from ascend_ray.protocol.requests import SequenceRequest, TokenTable


class Subscribe(Struct, tag=True):
    """The answer to an EngineInfo. What a gateway sent before it was meant for an earlier engine, and is dropped."""

    engine: str
    wants_prefixes: bool = False
    dp_ranks: tuple[int, ...] = ()  # if it uses, and wants to hear of, only some


class Submit(Struct, tag=True):
    sequences: list[SequenceRequest]
    table: TokenTable | None = None  # along with a gateway's first grammar


class Abort(Struct, tag=True):
    ids: list[str]


class Recall(Struct, tag=True):
    """Give back up to `count` of this gateway's sequences that have not started."""

    dp_rank: int
    count: int


class Renew(Struct, tag=True):
    """The senders of these transfers are alive, so go on holding their pages."""

    transfer_ids: list[str]


class Handover(Struct, tag=True):
    """The sender has finished or, with a `problem`, never will."""

    transfer_id: str
    problem: str | None = None


class Release(Struct, tag=True):
    """Stop holding the prompt of this sequence, which has ended."""

    dp_rank: int
    id: str


EngineCommand = Subscribe | Submit | Abort | Recall | Renew | Handover | Release
