"""Serve large language models. The names in `__all__` are the whole public Python interface."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ascend_ray.llm import LLM, CompletionOutput, Logprob, RequestOutput, SamplingParams

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `ascend-ray --help` answers at once.
    if name in __all__:
        from ascend_ray import llm

        return getattr(llm, name)
    raise AttributeError(f"module 'ascend_ray' has no attribute {name!r}")
