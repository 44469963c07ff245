"""One file per architecture. This registry imports none of them, so a name can be checked without loading torch."""

from typing import Any

from ascend_ray.errors import UserError

# The name under `architectures` in config.json, and the class that runs it.
ARCHITECTURES = {
    "LlamaForCausalLM": "ascend_ray.models.llama:Llama",
    "Qwen2ForCausalLM": "ascend_ray.models.qwen2:Qwen2",
    "Qwen3ForCausalLM": "ascend_ray.models.qwen3:Qwen3",
}


def find_architecture(config: dict[str, Any]) -> str:
    """The import path of the class for this config."""
    names = config.get("architectures")
    names = [str(name) for name in names] if isinstance(names, list) else []
    for name in names:
        if name in ARCHITECTURES:
            return ARCHITECTURES[name]
    problem = f"the architecture {', '.join(names)} is not supported" if names else "config.json has no architectures"
    raise UserError(f"{problem}; supported are {', '.join(ARCHITECTURES)}")
