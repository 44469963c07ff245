"""Small random checkpoints that are able to fail: every norm weight and bias matters, and sizes are odd."""

import json
import shutil

import torch

COMMON = {
    "vocab_size": 1003,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 5000.0}

# Name: transformers' model type, and what differs from COMMON.
RECIPES = {
    "llama": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0}}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN, "num_key_value_heads": 6}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-yarn": ("qwen3", {"head_dim": 128, "rope_parameters": YARN, "tie_word_embeddings": True}),
    # With the real tokenizer's vocabulary, for tests that send text.
    "chat": ("llama", {"vocab_size": 49152, "tie_word_embeddings": True, "max_position_embeddings": 8192}),
}


def save(name, folder, tokenizer_from):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, changes = RECIPES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **COMMON | changes), dtype=torch.float32)
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
            elif "norm" in parameter_name:
                parameter += 0.3 * torch.randn_like(parameter)
            else:
                parameter.normal_(0, 0.3)
    model.save_pretrained(folder, max_shard_size="200KB")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_from / file, folder / file)
    return folder


def copy_with(source, target, **files):
    """Link `source` into `target`. Each keyword names a JSON file, and gives a function that edits it."""
    target.mkdir(exist_ok=True)
    for file in source.iterdir():
        (target / file.name).symlink_to(file.resolve())
    for stem, edit in files.items():
        path = target / f"{stem}.json"
        content = json.loads(path.read_text()) if path.exists() else {}
        edit(content)
        path.unlink(missing_ok=True)
        path.write_text(json.dumps(content))
    return target
