"""What an engine and the ranks of its group say to each other. A rank answers every order, in turn."""

from msgspec import Struct

from ascend_ray.protocol.events import EngineInfo, Failure, LogLine, Place
from ascend_ray.protocol.launch import Launch
from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.steps import RankEvent, Step, StepResult
from ascend_ray.protocol.transfer import CacheShard


class Hello(Struct, tag=True):
    """A rank's first message."""

    place: Place
    isas: list[str]  # the kernels that its CPU can run, best first
    probe_port: int


class Join(Struct, tag=True):
    """Connect to the other ranks. The answer is Room."""

    launch: Launch
    rank: int
    everyone: list[Hello]


class Room(Struct, tag=True):
    limits: Limits
    fallbacks: dict[str, str] = {}


class Load(Struct, tag=True):
    """Read the weights, with the limits that all ranks can meet and all their fallbacks. The answer is Done."""

    limits: Limits
    fallbacks: dict[str, str]


class Measure(Struct, tag=True):
    """The answer is Room."""


class Capture(Struct, tag=True):
    """Allocate the caches and capture the graphs. The answer is WarmUp, with the sizes and caches of this rank."""

    limits: Limits


class WarmUp(Struct, tag=True):
    """With the graphs that all ranks have, and the caches of each rank of this DP rank. The answer is EngineInfo."""

    graph_sizes: list[int]
    shards: list[list[CacheShard]] = []


class Done(Struct, tag=True):
    """Also the answer to a Step. Only one rank of each DP rank has its result."""

    result: StepResult | None = None
    expert_load: list[int] | None = None


class Alive(Struct, tag=True):
    """Sent every second during start-up."""

    percent_loaded: int


class Put(Struct, tag=True):
    """The engine keeps the few values by which ranks find each other, which spares them a store on an open port."""

    key: str
    value: bytes


class Take(Struct, tag=True):
    """The engine answers with the Put, once it has had it."""

    key: str


class Stuck(Struct, tag=True):
    """A collective failed, so the fault lies with another rank or with the network."""

    message: str


ToRank = Join | Load | Measure | Capture | WarmUp | Step | Put
FromRank = Hello | Room | WarmUp | Done | EngineInfo | Alive | Put | Take | RankEvent | Stuck | Failure | LogLine
