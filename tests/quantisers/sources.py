"""Writes the small random models that the quantisers start from: python -m tests.quantisers.sources FOLDER."""

import json
import sys
from pathlib import Path

import torch

from tests.support import checkpoints, drafts

# Sizes that groups and Hadamard matrices divide, and heads that a card's operators take.
SIZES = checkpoints.COMMON | {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 192}
SIZES |= {"num_attention_heads": 2, "head_dim": 128, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 64}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "partial_rotary_factor": 0.25}
LATENT = {"first_k_dense_replace": 1, "q_lora_rank": 64, "kv_lora_rank": 512, "head_dim": 64}
LATENT |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "qwen2": ("qwen2", SIZES),
    "qwen3": ("qwen3", SIZES),
    "qwen3-moe": ("qwen3_moe", SIZES | EXPERTS),
    "qwen3-next": ("qwen3_next", SIZES | EXPERTS | HYBRID),
    "deepseek": ("deepseek_v3", SIZES | LATENT),
}


def write(folder):
    for name, (model_type, settings) in MODELS.items():
        checkpoints.random_model(model_type, settings).save_pretrained(folder / name)
        config = folder / name / "config.json"  # with the names that transformers 4 knows too
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    checkpoints.random_model(*MODELS["qwen3-moe"]).to(torch.bfloat16).save_pretrained(folder / "qwen3-moe-bfloat16")
    config = json.loads((folder / "qwen3-moe/config.json").read_text()) | {"dtype": "bfloat16"}
    (folder / "qwen3-moe-bfloat16/config.json").write_text(json.dumps(config))
    mtp(folder, folder / "deepseek-mtp")


def mtp(sources, target):
    """The same each time."""
    return drafts.Mtp(sources / "deepseek", target, *MODELS["deepseek"])


if __name__ == "__main__":
    write(Path(sys.argv[1], "sources"))
