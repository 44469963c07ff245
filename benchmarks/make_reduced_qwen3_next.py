"""Write a Qwen3-Next that a small CPU can run: the 80B model's head sizes and routing, with 229 M parameters.

    python benchmarks/make_reduced_qwen3_next.py FOLDER

The weights are random, so the model is good only for timing. It has no multi-token prediction layer: give
llama.cpp's converter --no-mtp.
"""

import argparse
import shutil
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3NextConfig

from ascend_ray.checkpoint.source import ModelSource

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = {
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 8192,
    "hidden_size": 512,
    "num_hidden_layers": 12,  # every fourth is attention, and the rest Gated DeltaNet
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 64,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="new or empty")
    folder = parser.parse_args().folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} exists, and is not an empty folder")

    tokenizer = ModelSource(TOKENIZER).fetch_tokenizer()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen3NextConfig(**CONFIG), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    print(f"Wrote {model.num_parameters() / 1e6:.0f} M parameters to {folder}")


if __name__ == "__main__":
    main()
