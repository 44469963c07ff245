import json
from collections import Counter

import pytest

from ascend_ray.errors import UserError
from tests.support.group import ThreadGroup
from tests.support.harness import Harness


def traces(folder):
    return [json.loads(path.read_text())["traceEvents"] for path in sorted(folder.iterdir())]


def test_each_rank_traces_its_first_steps_and_the_kernels_inside_their_graphs(tiny, tmp_path):
    with ThreadGroup(tiny("qwen3"), tp=2, profile=str(tmp_path / "new"), profile_steps=3) as group:
        group.generate([[1, 2, 3, 4, 5]], max_tokens=8)
    assert len(traces(tmp_path / "new")) == 2
    for events in traces(tmp_path / "new"):
        steps, kernels = ([each for each in events if each["cat"] == kind] for kind in ("step", "kernel"))
        assert [step["name"] for step in steps] == ["prefill 5", "decode 1", "decode 1"]
        for step in steps:
            inside = Counter(each["name"] for each in kernels if 0 <= each["ts"] - step["ts"] <= step["dur"])
            assert (inside["attention"], inside["linear"]) == (2, 9)
    stats = [outputs.stats for outputs in group.all_outputs]
    assert 0 < sum(each.host_seconds for each in stats) < sum(each.step_seconds for each in stats)


def test_the_portable_back_end_uses_torchs_profiler(tiny, tmp_path):
    with ThreadGroup(tiny("qwen3"), device="portable", profile=str(tmp_path), profile_steps=2) as group:
        group.generate([[1, 2, 3]], max_tokens=4)
    [events] = traces(tmp_path)
    assert {"prefill 3", "decode 1", "aten::linear"} <= {each["name"] for each in events}


def test_a_folder_that_cannot_be_made_is_refused_before_loading(tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--profile: cannot write to"):
        Harness(tiny("qwen3"), profile=str(tmp_path / "file/traces"))
