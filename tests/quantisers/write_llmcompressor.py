"""Checkpoints by LLM Compressor, in its own environment: python -m tests.quantisers.write_llmcompressor FOLDER.

It brings AutoRound along, which writes the files of GPTQ and AWQ on a CPU.
"""

import copy

import torch
from auto_round import AutoRound
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.quantisers import reference

torch.Tensor.pin_memory = lambda tensor: tensor  # AWQ asks for it even without a card
TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), pad_token="-")  # wanted, but not used
KEPT = ["lm_head", r"re:.*[._]gate$"]


def compress(source, target, *recipe):
    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(source)
    batches = [{"input_ids": tokens, "attention_mask": torch.ones_like(tokens)} for tokens in reference.CALIBRATION]
    oneshot(model=model, processor=TOKENIZER, recipe=list(recipe), dataset=DataLoader(batches))
    forwards = {module: module.forward for module in model.modules() if hasattr(module, "quantization_scheme")}
    for module in forwards:
        if (inputs := module.quantization_scheme.input_activations) and inputs.type == "float":
            reference.round_inputs(module, lambda x: x)
        elif inputs and inputs.dynamic:
            reference.round_inputs(module, reference.by_token)
    found = reference.compute(model)
    for module, forward in forwards.items():
        module.forward = forward
    model.save_pretrained(target, save_compressed=True)
    return found


def auto_round(source, target, file_format, options):
    model = AutoModelForCausalLM.from_pretrained(source)
    quantiser = AutoRound(model, TOKENIZER, iters=0, disable_opt_rtn=True, amp=False, device_map="cpu", **options)
    quantiser.quantize()
    for module in (model := copy.deepcopy(quantiser.model).float()).modules():
        if hasattr(module, "orig_layer"):  # which would round its inputs to FP8
            module.forward = module.orig_layer.forward
    found = reference.compute(model)
    quantiser.save_quantized(str(target), format=file_format)
    return found


def group(weights, inputs=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def scheme(*groups, modifier=QuantizationModifier, **options):
    return modifier(config_groups={f"group_{n}": each for n, each in enumerate(groups)}, ignore=KEPT, **options)


def preset(name):
    return QuantizationModifier(scheme=name, targets=["Linear"], ignore=KEPT)


W8, W4 = {"num_bits": 8, "strategy": "channel"}, {"num_bits": 4, "strategy": "group", "group_size": 32}
ASYMMETRIC, FP8 = {"symmetric": False}, {"num_bits": 8, "type": "float"}
DYNAMIC, STATIC = {"num_bits": 8, "strategy": "token", "dynamic": True}, {"num_bits": 8, "strategy": "tensor"}
BLOCKS = (
    FP8 | {"strategy": "block", "block_structure": [32, 64]},
    FP8 | {"strategy": "group", "group_size": 64, "dynamic": True},
)
EXPERTS, ATTENTION = [r"re:.*\.experts\..*_proj$"], [r"re:.*self_attn\..*_proj$"]

RECIPES = {
    "compressed-w8a8": (compress, "qwen3-next", preset("W8A8")),
    "compressed-w8a8-static": (compress, "qwen2", scheme(group(STATIC, STATIC | ASYMMETRIC))),
    "compressed-w8a16-asymmetric": (compress, "qwen3-moe", scheme(group(W8 | ASYMMETRIC))),
    "compressed-w4a8-mixed": (
        compress,
        "qwen3-moe",
        scheme(group(W8, DYNAMIC, ATTENTION), group(W4, DYNAMIC, EXPERTS)),
    ),
    "compressed-w4a16": (compress, "deepseek", scheme(group(W4))),
    "compressed-w4a16-gptq": (compress, "qwen2", scheme(group(W4), modifier=GPTQModifier)),
    "compressed-w4a16-awq": (compress, "qwen3", AWQModifier(n_grid=4), scheme(group(W4 | ASYMMETRIC))),
    "compressed-fp8": (compress, "qwen2", preset("FP8")),
    "compressed-fp8-dynamic": (compress, "qwen3", preset("FP8_DYNAMIC")),
    "compressed-fp8-block": (compress, "qwen3-moe", scheme(group(*BLOCKS))),
    "compressed-mxfp8": (compress, "qwen3", preset("MXFP8")),
    "compressed-nvfp4": (compress, "qwen3", preset("NVFP4A16")),
    "gptq-w4": (auto_round, "qwen3-moe", "auto_gptq", {"bits": 4, "group_size": 32}),
    "gptq-w4-asymmetric": (auto_round, "qwen2", "auto_gptq", {"bits": 4, "group_size": 32, "sym": False}),
    "gptq-w8": (auto_round, "qwen3", "auto_gptq", {"bits": 8, "group_size": -1}),
    "awq": (auto_round, "qwen3-moe", "auto_awq", {"bits": 4, "group_size": 32, "sym": False}),
    "fp8": (auto_round, "qwen3", "fp8", {"scheme": "FP8_BLOCK"}),
}

if __name__ == "__main__":
    reference.write_all(RECIPES)
