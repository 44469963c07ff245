"""The collectives of one group of ranks.

Each returns a function that waits for its result. A collective on a `lane` runs in the background until then, and a
lane carries one at a time. Without a lane, the result must be taken before the next collective. `all_reduce` may
overwrite its input. A missed deadline raises TimeoutError, and a lost peer ConnectionError.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

Pending = Callable[[], Tensor]
LANES = 2


class Link:
    """As it stands, a group of one."""

    size = 1
    rank = 0
    kind = "none"

    def all_reduce(self, x: Tensor, lane: int | None = None, rows: slice = slice(None)) -> Pending:
        """Those rows of the sum, which is the same to the last bit on every rank."""
        return lambda: x[rows]

    def all_gather(self, x: Tensor, lane: int | None = None) -> Pending:
        """Every rank's rows, in the order of the ranks."""
        return lambda: x

    def send(self, x: Tensor) -> Callable[[], object]:
        """From rank 0 to rank 1 of a pair, in the background. `x` may be overwritten at once."""
        raise NotImplementedError

    def receive(self, out: Tensor) -> None:
        raise NotImplementedError


class Pair(Protocol):
    """From device 0 to device 1, matched by order. A call holds up its own thread, and no step."""

    def send(self, x: Tensor) -> None: ...

    def receive(self, out: Tensor) -> None: ...

    def close(self) -> None: ...


class Host(Protocol):
    """What a link needs from its back end."""

    def empty(self, *shape: int, like: Tensor) -> Tensor: ...

    def call(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """Run `function(*tensors)` at this point of the step, and at each replay if the step is being captured."""


class Store(Protocol):
    def put(self, key: str, value: bytes) -> None: ...

    def take(self, key: str) -> bytes:
        """Waits until some rank has put it."""


@dataclass(frozen=True)
class Meeting:
    """What the ranks of a group need to find each other."""

    name: str
    rank: int
    size: int
    address: str  # this rank's
    on_one_host: bool
    store: Store
    deadline_s: float
    largest_message: int  # in numbers
    may_spin: bool  # every rank has a core of its own


@dataclass
class Links:
    tensor: Link = field(default_factory=Link)
    gang: Link = field(default_factory=Link)
    experts: Link | None = None  # only where tokens travel by all-to-all
    previous_stage: Link | None = None
    next_stage: Link | None = None

    @property
    def communicators(self) -> int:
        links = self.tensor, self.gang, self.experts, self.previous_stage, self.next_stage
        return sum(link.size > 1 for link in links if link)

    def describe(self) -> list[str]:
        links = {"tensor group": self.tensor, "gang": self.gang, "experts": self.experts, "stages": self.next_stage}
        return [f"{name} by {link.kind}" for name, link in links.items() if link and link.size > 1]
