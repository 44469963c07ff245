"""What a command brings to its group, and whether that goes with what the others have brought."""

from pathlib import Path

import msgspec

from ascend_ray.config import options
from ascend_ray.config.engine import EngineSettings, ObservabilitySettings
from ascend_ray.config.nodes import Node, name_ranks
from ascend_ray.protocol.launch import Launch

# Each command has these for its own ranks. Every other option of the engine must be the same in all.
_OWN_OPTIONS = (
    *("model", "revision", "download_dir", "use_modelscope", "cpu_threads", "gpu_memory_utilization"),
    *ObservabilitySettings.__struct_fields__,
)


class Offer(msgspec.Struct, tag=True):
    """A command's first message to the head."""

    node: Node
    launch: Launch
    facts: dict[str, str]  # by the words that name them to a user
    address: str = ""

    def __str__(self) -> str:
        if self.node.is_head:
            return f"the head on {self.address or self.node.host}"
        return f"the command for {name_ranks(self.node.ranks, self.node.ranks_per_dp_rank)} on {self.address}"

    def settings_under(self, head: EngineSettings) -> EngineSettings:
        own = self.launch.settings.flat()
        return head.replace(**{name: own[name] for name in _OWN_OPTIONS})


def make_offer(node: Node, launch: Launch) -> Offer:
    from ascend_ray.rank.planning.model_spec import ModelSpec  # these import torch, which the engine does without
    from ascend_ray.rank.transfer.caches import fingerprint

    settings, rules = launch.settings, launch.transfer
    # vllm-ascend's scripts spell the default --block-size out on only some nodes, so the head's counts.
    shared = {name: value for name, value in settings.flat().items() if name not in (*_OWN_OPTIONS, "block_size")}
    facts = {options.spell(name): _show(value) for name, value in shared.items()}
    facts["the role in --kv-transfer-config"] = _show(rules and rules.role)
    facts["--kv-transport hccl"] = _show(bool(rules and rules.may_use_hccl))
    model_spec = ModelSpec.read(Path(launch.folder), settings)
    facts["the digest of the model's config.json"] = fingerprint(model_spec, has_weights=False)
    if node.num_ranks and settings.model.load_format != "dummy":
        facts["the digest of its weights"] = fingerprint(model_spec, has_weights=True)
    return Offer(node, launch, facts)


def find_disagreement(offer: Offer, other: Offer) -> str | None:
    differences = [
        f"{name} is {own} against {other.facts[name]}"
        for name, own in offer.facts.items()
        if other.facts.get(name, own) != own
    ]
    return f"{offer} disagrees with {other}: {'; '.join(differences)}" if differences else None


def find_overlap(offer: Offer, other: Offer) -> str | None:
    own, theirs = offer.node.ranks, other.node.ranks
    if not (both := range(max(own.start, theirs.start), min(own.stop, theirs.stop))):
        return None
    return (
        f"{offer} cannot have {name_ranks(both, offer.node.ranks_per_dp_rank)}, which {other} has; "
        "give each command its own --data-parallel-start-rank, --data-parallel-rank or --node-rank"
    )


def _show(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "unset", True: "on", False: "off"}[value]
    return value if isinstance(value, str) else msgspec.json.encode(value, order="sorted").decode()
