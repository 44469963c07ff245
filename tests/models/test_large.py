"""Real weights and real layer sizes, which take too long for the quick tests."""

import random

import pytest
import torch

from ascend_ray.checkpoint.source import ModelSource
from tests.models.test_parity import SCORED, TEXT
from tests.support import checkpoints
from tests.support.harness import Harness, assert_parity, assert_rounds_no_worse, reference_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def free_the_reference():
    yield
    reference_model.cache_clear()


def test_granite_batched_chunked_cached_and_preempted():
    from tokenizers import Tokenizer

    source = ModelSource("ibm-granite/granite-3.1-1b-a400m-instruct")
    source.fetch_config()
    text = Tokenizer.from_file(str(source.fetch_tokenizer() / "tokenizer.json")).encode(TEXT).ids
    folder = source.fetch_weights()

    engine = Harness(folder, max_num_batched_tokens=29, num_gpu_blocks_override=7)
    results = engine.generate([text[:45], text[5:14], text[20:33]], prompt_logprobs=5, **SCORED)
    assert engine.preemptions > 0
    results += engine.generate([text[:50], text[:40]], **SCORED | {"max_tokens": 4})
    assert results[-1].cached_tokens == 32
    del engine
    assert_parity(folder, results)


def test_qwen3_next_at_the_80b_models_layer_sizes_in_bfloat16(tmp_path):
    """transformers' defaults are that model's sizes."""
    model = checkpoints.random_model("qwen3_next", {"num_hidden_layers": 4, "num_experts": 16, "vocab_size": 4096})
    assert (model.config.hidden_size, model.config.linear_num_value_heads, model.config.head_dim) == (2048, 32, 256)
    model.bfloat16().save_pretrained(tmp_path)
    del model

    prompt, scored = random.Random(0).choices(range(4096), k=90), SCORED | {"max_tokens": 8, "prompt_logprobs": 5}
    engine = Harness(tmp_path, dtype="auto", max_num_batched_tokens=70)
    assert engine.info.dtype == "bfloat16"
    assert_rounds_no_worse(tmp_path, *engine.generate([prompt], **scored), torch.bfloat16)
    assert_parity(tmp_path, Harness(tmp_path).generate([prompt], **scored))
