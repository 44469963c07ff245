import os

import pytest

from ascend_ray.host import system
from ascend_ray.parallel import cores
from tests.parallel.test_layouts import STREAM
from tests.support.group import small_launch
from tests.support.harness import Harness, assert_parity


@pytest.mark.parametrize(
    ("given", "sizes", "is_short"),
    [
        ({"cudagraph_capture_sizes": [64, 3, 3]}, [3, 6], False),
        ({"cudagraph_capture_sizes": [2]}, [2], True),
        ({"max_cudagraph_capture_size": 3}, [1, 2, 3], True),
    ],
)
def test_any_batch_runs_whatever_is_captured(tiny, given, sizes, is_short):
    engine = Harness(tiny("qwen3"), max_num_seqs=6, **given)
    assert (engine.info.graph_sizes, any("are slow" in each for each in engine.info.notices)) == (sizes, is_short)
    for count in (1, 5):
        prompts = [STREAM[start : start + 9] for start in range(count)]
        assert_parity(tiny("qwen3"), engine.generate(prompts, max_tokens=3, logprobs=5, prompt_logprobs=5))


@pytest.mark.parametrize("binds", [True, False])
def test_cpu_binding_can_be_turned_off(monkeypatch, binds):
    pinned = []
    monkeypatch.setattr(system, "usable_cores", lambda: 2)
    monkeypatch.setattr(system, "physical_cores", lambda: [{0}, {1}])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: pinned.append(cpus))
    monkeypatch.setattr(cores, "_claims", claims := [])
    cores.claim_cores(small_launch("m", tp=2, enable_cpu_binding=binds))
    for claim in claims:
        claim.close()
    assert len(pinned) == binds
