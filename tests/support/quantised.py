"""Quantised copies of a checkpoint, each with a float twin on which transformers computes what it stands for."""

import heapq
import json
import re

import torch
from safetensors.torch import load_file
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tests.support.checkpoints import with_tensors
from tests.support.harness import TOLERANCE, logprob_gaps, reference_model

SIZES = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 64, "q_lora_rank": 32}
SIZES |= {"shared_expert_intermediate_size": 96, "linear_value_head_dim": 32, "head_dim": 32, "v_head_dim": 16}
PROJECTION = re.compile(r".*\.(?!kv_b_)(\w+_proj|kv_a_proj_with_mqa|in_proj_qkvz)\.weight")
STATIC_SCALE, STATIC_OFFSET = 0.03125, 21.0
TIE = 1e-4  # of a step: what float32 sums in another order can move an input by


def by_token(x, to_integers):
    scales = x.abs().amax(-1, keepdim=True) / 127
    return to_integers(x / scales) * scales


def static(x, to_integers):
    return (to_integers(x / STATIC_SCALE + STATIC_OFFSET).clamp(-128, 127) - STATIC_OFFSET) * STATIC_SCALE


class Twin(TorchFunctionMode):
    """Rounds the inputs of every product whose weights it knows by their first few."""

    def __init__(self, folder=None, floats=None):
        super().__init__()
        self.folder, self.floats, self._roundings = folder, floats, {}
        self._ties, self._flipped = set(), ()

    def round_inputs_of(self, weights, rounding):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            self._roundings[tuple(weights[0, :16].to(dtype).tolist())] = rounding

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.linear and (rounding := self._roundings.get(tuple(args[1][0, :16].tolist()))):
            args = rounding(args[0].float(), self._to_integers).to(args[0].dtype), *args[1:]
        return function(*args, **kwargs or {})

    def _to_integers(self, steps):
        self._ties.update(steps[(steps % 1 - 0.5).abs() < TIE].tolist())
        nearest = steps.round()
        return torch.where(torch.isin(steps, torch.tensor(self._flipped)), 2 * steps.floor() + 1 - nearest, nearest)

    def logprobs(self, folder, tokens, dtype=torch.float32):
        model = reference_model(folder, dtype)
        with self, torch.no_grad():
            return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)

    def gaps(self, results):
        return torch.cat([logprob_gaps(self.floats, result, self.logprobs) for result in results])

    def explains(self, result):
        """An input halfway between two integers may round to either, and changes all after it. Closest ties first."""
        choices = [(0.0, ())]
        for _ in range(300):
            if not choices:
                break
            distance, flipped = heapq.heappop(choices)
            self._ties, self._flipped = set(), flipped
            gap, self._flipped = self.gaps([result]).max(), ()
            if gap < TOLERANCE:
                return True
            for tie in self._ties.difference(flipped):
                heapq.heappush(choices, (distance + abs(tie % 1 - 0.5) + TIE / 10, (*flipped, tie)))
        return False


def _round_weights(weights, bits, group=None):
    groups = weights.unflatten(1, (-1, group or weights.shape[1]))
    scales = groups.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 0.5)
    values = (groups / scales).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return values.flatten(1).to(torch.int8), scales[..., 0], (values * scales).flatten(1)


def modelslim(source, target, kind_of, group=None, wide_scales=False):
    """`kind_of(module)` names a projection's scheme. `wide_scales` is the form for float16 models."""
    twin, floats, description = Twin(), {}, {"version": "1.0.0", "group_size": group or 0}

    def convert(tensors):
        for name, weights in list(tensors.items()):
            module = name.removesuffix(".weight")
            kind = description[name] = kind_of(module) if PROJECTION.fullmatch(name) else "FLOAT"
            if kind == "FLOAT":
                continue
            is_narrow = kind == "W4A8_DYNAMIC"
            values, scales, floats[name] = _round_weights(weights, *((4, group) if is_narrow else (8,)))
            own = {"weight": values, "weight_scale": scales, "weight_offset": torch.zeros(len(values), 1)}
            twin.round_inputs_of(floats[name], static if kind == "W8A8" else by_token)
            if is_narrow:
                own["weight"] = (values[::2] & 15) | (values[1::2] << 4)
                own["scale_bias"] = 8 * floats[name].sum(1, keepdim=True)
            if is_narrow and group:
                own |= {"weight_scale": torch.full((len(values), 1), 0.25), "weight_scale_second": 4 * scales}
            if kind == "W8A8":
                both, bias = scales[:, 0] * STATIC_SCALE, tensors.get(f"{module}.bias")
                steps = torch.zeros(len(values)) if bias is None else (bias / both).round()
                floats.update({} if bias is None else {f"{module}.bias": steps * both})
                own["quant_bias"] = (steps - STATIC_OFFSET * values.sum(1)).int()
                own["deq_scale"] = both.view(torch.int32).long() if wide_scales else both
                own |= {"input_scale": torch.tensor([STATIC_SCALE]), "input_offset": torch.tensor([STATIC_OFFSET])}
            tensors.update({f"{module}.{part}": value for part, value in own.items()})
            description.update({f"{module}.{part}": kind for part in own})

    twin.folder = with_tensors(source, target / "integers", convert)
    (twin.folder / "quant_model_description.json").write_text(json.dumps(description))
    twin.floats = with_tensors(source, target / "floats", lambda tensors: tensors.update(floats))
    return twin


def deepseek_w4a8(module):
    """As the published checkpoints mix them."""
    return "W4A8_DYNAMIC" if ".experts." in module else "W8A8" if "self_attn" in module else "W8A8_DYNAMIC"


def compressed(source, target, preset, group=32):
    """Quantised, packed and described by the compressed-tensors library."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = _module_tree(source), preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = group
    linears = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    ignored = [name for name in linears if not PROJECTION.fullmatch(f"{name}.weight")]
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignored))
    for linear in (each for name, each in linears.items() if name not in ignored):
        groups = linear.weight.unflatten(1, (linear.weight_scale.shape[1], -1))
        linear.weight_scale.data = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)

    def replace(tensors):
        for name in linears:
            del tensors[f"{name}.weight"]
        tensors.update({name: each.contiguous() for name, each in model.state_dict().items()})

    folder = with_tensors(source, target / "integers", replace, config=lambda config: None)
    compressor.update_config(str(folder))
    return twin_of(folder, source, target / "floats")


def twin_of(folder, source, target):
    """Of a compressed-tensors checkpoint, as that library's compressors unpack it."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    [scheme], stored, twin = config.config_groups.values(), all_tensors(folder), Twin(folder)
    compressor = BaseCompressor.get_value_from_registry(config.format)

    def convert(tensors):
        for module in (name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")):
            own = {name.rpartition(".")[2]: each for name, each in stored.items() if name.startswith(f"{module}.")}
            tensors[f"{module}.weight"] = weights = compressor.decompress(own, scheme)["weight"].contiguous()
            twin.round_inputs_of(weights, by_token if scheme.input_activations else None)

    twin.floats = with_tensors(source, target, convert)
    return twin


def all_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def _module_tree(folder):
    """A Linear for each stored matrix. transformers' own models fuse their experts, which the library passes over."""
    root = torch.nn.Module()
    for name, weights in all_tensors(folder).items():
        if weights.dim() == 2 and name.endswith(".weight") and "embed" not in name:
            parent, (*path, last, _) = root, name.split(".")
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, torch.nn.Module())
                parent = getattr(parent, step)
            parent.add_module(last, linear := torch.nn.Linear(*weights.shape[::-1], bias=False))
            linear.weight = torch.nn.Parameter(weights, requires_grad=False)
    return root
