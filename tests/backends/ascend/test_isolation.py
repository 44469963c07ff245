"""One request's NaN must not reach another: through a step, a page or a state slot."""

import pytest
import torch

from ascend_ray.rank.step.page_zeroing import PageZeroer
from tests.backends.ascend.test_models import SMALL, STREAM
from tests.support.checkpoints import with_tensors
from tests.support.group import ThreadGroup
from tests.support.harness import Harness

BROKEN = 1001
OPTIONS = {"max_tokens": 4, "logit_bias": {BROKEN: -100}}
SETTINGS = SMALL | {"max_num_seqs": 2, "max_num_batched_tokens": 160, "enable_prefix_caching": False}
# The one ends its first page in a decode step, and the other in the middle of its prompt.
HEALTHY, POISONED = [STREAM[:127], STREAM[:131]], [BROKEN] * 250


@pytest.fixture
def with_a_broken_token(model, tmp_path):
    def edit(tensors):
        tensors["model.embed_tokens.weight"][BROKEN] = torch.nan

    return lambda name: with_tensors(model(name), tmp_path, edit)


def endings_after_poison(engine):
    endings = []
    for prompt in HEALTHY:
        assert [each.finish_reason for each in engine.generate([POISONED], **OPTIONS)] == ["error"]
        endings += [each.finish_reason for each in engine.generate([prompt], **OPTIONS)]
    return endings


@pytest.mark.parametrize(
    ("chip", "name"), [("a2", "qwen3-next"), ("a2", "mixtral"), ("a2", "deepseek-v3.2"), ("310p", "qwen3")]
)
def test_pages_and_slots_that_held_nan_are_safe_to_reuse(with_a_broken_token, monkeypatch, chip, name):
    engine = Harness(with_a_broken_token(name), device=f"emulated-{chip}", **SETTINGS)
    assert endings_after_poison(engine) == ["length"] * 2
    monkeypatch.setattr(PageZeroer, "zero_new_pages", lambda zeroer, step: None)
    assert endings_after_poison(engine) == ["error"] * 2


def test_a_nan_stays_in_its_own_rows_among_remote_experts_and_micro_batches(with_a_broken_token):
    layout = {"device": "emulated-a2", "tp": 2, "ep": True, "dbo": True, "dbo_prefill_token_threshold": 32}
    with ThreadGroup(with_a_broken_token("qwen3-moe"), **SETTINGS | layout) as group:
        assert endings_after_poison(group) == ["length"] * 2
        beside = group.generate([POISONED[:9], STREAM[:9]], **OPTIONS)
    assert [each.finish_reason for each in beside] == ["error", "length"]
