"""compressed-tensors' description, as LLM Compressor writes it: schemes with the modules that they target."""

import re
from typing import Any

from ascend_ray.checkpoint.schemes.base import Quantisation, Scheme
from ascend_ray.errors import UserError


def read_compressed_tensors(described: dict[str, Any]) -> Quantisation:
    for key in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        if described.get(key) and described[key].get("format") != "dense":
            raise UserError(f"it has a {key}")
    if described.get("format") == "marlin-24":
        raise UserError("its weights are packed as marlin-24")
    found, by_class = Quantisation("compressed-tensors", "compressed-tensors"), []
    rules: list[tuple[Any, Scheme | None]] = [(described.get("ignore") or [], None)]
    for group in described["config_groups"].values():
        weights = group["weights"]
        if not weights or group.get("output_activations"):
            raise UserError(f"the outputs or the attention of {', '.join(group['targets'])} are quantised")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise UserError("its groups are reordered (actorder group); use a checkpoint with actorder weight")
        if (weights["type"], weights["num_bits"]) == ("float", 8):
            found.has_fp8 = True
            if weights["strategy"] == "block":
                rows, columns = (max(1, int(size)) for size in weights["block_structure"])
                found.fp8_block = rows, columns
            rules.append((group["targets"], None))
        else:
            rules.append((group["targets"], _read_integers(weights, group.get("input_activations"))))
    for targets, scheme in rules:
        for target in targets:
            if target.startswith("re:"):
                found.patterns.append((re.compile(target.removeprefix("re:")), scheme))
            elif target == "Linear":
                by_class.append((re.compile(r"(?!.*(embed_tokens|\.gate)$)"), scheme))
            else:
                found.modules.setdefault(target, scheme)
    found.patterns += by_class
    if not any(scheme for _, scheme in rules):
        found.layout = None
    return found


def _read_integers(weights: dict[str, Any], inputs: dict[str, Any] | None) -> Scheme:
    if (weights["type"], weights["num_bits"]) not in (("int", 8), ("int", 4)):
        raise UserError(f"its weights are {weights['type']}{weights['num_bits']}")
    if weights["strategy"] not in ("tensor", "channel", "group"):
        raise UserError(f"its weights have the strategy {weights['strategy']}")
    if inputs and (inputs["type"], inputs["num_bits"]) != ("int", 8):
        raise UserError(f"its inputs are {inputs['type']}{inputs['num_bits']}")
    return Scheme(
        weights["num_bits"],
        max(0, weights["group_size"]) if weights["strategy"] == "group" else 0,
        ("dynamic" if inputs["dynamic"] else "static") if inputs else "float",
        symmetric=weights.get("symmetric", True),
    )
