"""Which modules a checkpoint holds as integers, and how, by ModelSlim's or compressed-tensors' description."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ascend_ray.checkpoint.model_config import fp8_block, read_json_object
from ascend_ray.errors import UserError

MODELSLIM_FILE = "quant_model_description.json"
_SUPPORTED = (
    "supported are ModelSlim's W8A8, W8A8_DYNAMIC and W4A8_DYNAMIC, compressed-tensors' int8 and int4, and block-FP8"
)
# Routers, the vocabulary, DeltaNet's gates, and the latent projections that attention absorbs stay as they are.
_WORTH_QUANTISING = re.compile(r".*\.((q|k|v|o|q_a|q_b|gate|up|down|out)_proj|kv_a_proj_with_mqa|in_proj_(qkvz?|z))")


@dataclass(frozen=True, slots=True)
class Scheme:
    """Weights are signed and symmetric. Inputs stay floats, or become int8 by each token's scale or a stored one."""

    bits: int
    group: int = 0  # columns that share a scale; 0 for the whole row
    inputs: Literal["float", "dynamic", "static"] = "dynamic"
    has_bias: bool = False  # ModelSlim's static layers always have one

    def __str__(self) -> str:
        name = f"W{self.bits}A{16 if self.inputs == 'float' else 8}"
        return name + " static" * (self.inputs == "static") + (f" in groups of {self.group}" if self.group else "")


OUR_SCHEMES = {"w8a8": Scheme(8), "w4a8": Scheme(4, group=32)}


@dataclass
class Quantisation:
    """As it stands, none."""

    format: str = ""
    modules: dict[str, Scheme | None] = field(default_factory=dict)
    patterns: list[tuple[re.Pattern[str], Scheme | None]] = field(default_factory=list)  # the first that matches
    biased_norms: set[str] = field(default_factory=set)  # ModelSlim can shift a layer's inputs, in the norm before it
    is_rotated: bool = False  # its hidden states are in another basis than the original's

    def scheme(self, module: str) -> Scheme | None:
        if module in self.modules:
            return self.modules[module]
        return next((scheme for pattern, scheme in self.patterns if pattern.match(module)), None)


def our_quantisation(name: str) -> Quantisation:
    return Quantisation(name, patterns=[(re.compile(f"(?!.*visual){_WORTH_QUANTISING.pattern}$"), OUR_SCHEMES[name])])


def read_quantisation(folder: Path, config: dict[str, Any], asked: str | None) -> Quantisation:
    """Refuses what cannot be run, and a --quantization that the checkpoint contradicts."""
    described = config.get("quantization_config") or {}
    try:
        if (folder / MODELSLIM_FILE).exists():
            found = _read_modelslim(read_json_object(folder / MODELSLIM_FILE))
        elif described.get("quant_method") == "compressed-tensors":
            found = _read_compressed_tensors(described)
        elif described and not fp8_block(config):
            raise UserError(f"it is quantised in a format that is not supported, {described.get('quant_method')!r}")
        else:
            found = Quantisation("fp8" if described else "")
    except UserError as error:
        raise UserError(f"{folder}: {error}; {_SUPPORTED}") from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise UserError(f"{folder}: cannot read how it is quantised ({type(error).__name__}: {error})") from None
    if asked == "w8a8" and found.format in ("", "fp8"):
        return our_quantisation(asked)
    if asked and asked != found.format:
        actual = (
            f"already quantised as {found.format}" if found.format else "not quantised; w8a8 quantises while loading"
        )
        raise UserError(f"--quantization is {asked}, but {folder} is {actual}")
    return found


def _read_modelslim(description: dict[str, Any]) -> Quantisation:
    for key in ("fa_quant_type", "kv_cache_type", "kv_quant_type", "indexer_quant_type"):
        if description.get(key):
            raise UserError(f"its cache is quantised ({key} is {description[key]!r})")
    group = description.get("group_size") or 0
    known = {
        "FLOAT": None,
        "W8A8": Scheme(8, 0, "static", True),
        "W8A8_DYNAMIC": Scheme(8),
        "W8A8_MIX": Scheme(8),  # which also stores a static form
        "W8A16": Scheme(8, 0, "float"),
    }
    found = Quantisation("ascend", is_rotated=bool((description.get("optional") or {}).get("quarot")))
    for name, kind in description.items():
        module = name.rpartition(".")[0]
        if name.endswith(("norm.weight", "norm.bias")):
            found.biased_norms |= {module} if name.endswith("bias") else set()
        elif name.endswith(".weight") and kind == "W4A8_DYNAMIC":
            found.modules[module] = Scheme(4, int(group))
        elif name.endswith(".weight"):
            if kind not in known:
                raise UserError(f"{module} has the scheme {kind}")
            found.modules[module] = known[kind]
    has_static_experts = any(".experts." in name and each and each.has_bias for name, each in found.modules.items())
    if has_static_experts and any("post_attention" in name for name in found.biased_norms):
        raise UserError("its experts are W8A8 behind norms that have a bias")
    return found


def _read_compressed_tensors(described: dict[str, Any]) -> Quantisation:
    for key in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        if described.get(key) and described[key].get("format") != "dense":
            raise UserError(f"it has a {key}")
    if described.get("format") == "marlin-24":
        raise UserError("its weights are packed as marlin-24")
    found, by_class = Quantisation("compressed-tensors"), []
    rules: list[tuple[Any, Scheme | None]] = [(described.get("ignore") or [], None)]
    rules += [(group["targets"], _read_group(group)) for group in described["config_groups"].values()]
    for targets, scheme in rules:
        for target in targets:
            if target.startswith("re:"):
                found.patterns.append((re.compile(target.removeprefix("re:")), scheme))
            elif target == "Linear":
                by_class.append((re.compile(r"(?!.*(embed_tokens|\.gate)$)"), scheme))
            else:
                found.modules.setdefault(target, scheme)
    found.patterns += by_class
    return found


def _read_group(group: dict[str, Any]) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    if (weights["type"], weights["num_bits"]) not in (("int", 8), ("int", 4)):
        raise UserError(f"its weights are {weights['type']}{weights['num_bits']}")
    if not weights.get("symmetric", True):
        raise UserError("its weights are asymmetric")
    if weights["strategy"] not in ("tensor", "channel", "group") or weights.get("actorder") in (
        "group",
        "dynamic",
        True,
    ):
        raise UserError(f"its weights have the strategy {weights['strategy']} with actorder {weights.get('actorder')}")
    if group.get("output_activations"):
        raise UserError("its outputs are quantised")
    if inputs and (inputs["type"], inputs["num_bits"]) != ("int", 8):
        raise UserError(f"its inputs are {inputs['type']}{inputs['num_bits']}")
    size = weights["group_size"] if weights["strategy"] == "group" else 0
    return Scheme(
        weights["num_bits"], max(0, size), ("dynamic" if inputs["dynamic"] else "static") if inputs else "float"
    )
