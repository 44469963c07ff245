import sys
from pathlib import Path

import pytest

from ascend_ray.protocol.requests import Sampling
from ascend_ray.rank.step.feature import Feature
from tests.support.harness import Harness


class Witness(Feature):
    def __init__(self):
        self.heard = []

    def add(self, request):
        return request.sampling.seed == 7 and not self.heard.append("add")

    def before_forward(self, run):
        self.heard.append("step")

    def remove(self, req_index):
        self.heard.append("remove")


def test_a_feature_hears_of_steps_only_while_a_request_of_its_own_runs(tiny):
    engine = Harness(tiny("qwen3"))
    engine.runner.features.all.append(witness := Witness())
    engine.generate([[1], [2]], [Sampling(max_tokens=9), Sampling(max_tokens=2, seed=7)])
    assert witness.heard[0] == "add" and witness.heard[-1] == "remove"
    assert witness.heard.count("step") in (2, 3)  # a step may have been planned before its end was known


def test_it_hears_of_a_preemption_and_of_the_return(tiny):
    engine = Harness(tiny("qwen3"), num_gpu_blocks_override=3, enable_prefix_caching=False)
    engine.runner.features.all.append(witness := Witness())
    engine.generate([[1] * 9, [2] * 9], [Sampling(max_tokens=30), Sampling(max_tokens=30, seed=7)])
    assert [each for each in witness.heard if each != "step"] == ["add", "remove"] * 2


@pytest.mark.parametrize("model", ["text", "seeing"])
def test_a_plain_request_calls_no_feature_in_its_steps(tiny, seeing, model):
    engine, called = Harness(tiny("qwen3") if model == "text" else seeing("qwen3_vl")), set()
    engine.generate([[1, 2, 3]], max_tokens=2, prompt_logprobs=1, presence_penalty=1)

    def note(frame, event, _):
        if event == "call" and Path(frame.f_code.co_filename).parent.name in ("features", "speculation", "transfer"):
            called.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        engine.generate([[1, 2, 3]], max_tokens=20)
    finally:
        sys.setprofile(None)
    assert called == {"add"}
