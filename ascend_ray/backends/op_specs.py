"""The shapes at which a model uses operators, as its layers declare them. The self-check tries each."""

from dataclasses import dataclass

from ascend_ray.backends.operands import RoutingRule
from ascend_ray.checkpoint.schemes import Scheme


@dataclass(frozen=True)
class Norm:
    size: int


@dataclass(frozen=True)
class Mlp:
    hidden_size: int
    width: int


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    size: int
    rotary_size: int


@dataclass(frozen=True)
class Latent:
    heads: int
    rank: int
    rotary_size: int
    top_k: int | None


@dataclass(frozen=True)
class Index:
    heads: int
    size: int
    rotary_size: int
    top_k: int


@dataclass(frozen=True)
class DeltaRule:
    key_heads: int
    key_size: int
    heads: int
    size: int


@dataclass(frozen=True)
class Mixture:
    rule: RoutingRule
    hidden_size: int
    width: int
    has_remote_experts: bool
    schemes: tuple[Scheme | None, Scheme | None] = (None, None)  # of the two products


@dataclass(frozen=True)
class IntegerProduct:
    rows: int
    columns: int
    scheme: Scheme


@dataclass(frozen=True)
class Sample:
    vocabulary: int


OpSpec = Norm | Mlp | Heads | Latent | Index | DeltaRule | Mixture | IntegerProduct | Sample
