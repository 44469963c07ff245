import gzip
import json
from collections import Counter

import pytest

from ascend_ray.config import options, profiler
from ascend_ray.config.frontend import LLMSettings
from ascend_ray.config.server import ServerSettings
from ascend_ray.engine.control import EngineControl
from ascend_ray.errors import EngineError, UserError
from ascend_ray.protocol.control import StartProfile, StopProfile
from tests.support.group import ThreadGroup
from tests.support.harness import Harness
from tests.support.logs import messages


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


def control_of(group):
    control = EngineControl(lambda busy: None)
    with control.adopting(group.engine):
        return control


def step_names(path):
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [each["name"] for each in json.loads(text)["traceEvents"] if each["cat"] == "step"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, ["prefill 3"] + ["decode 1"] * 5),
        ({"max_iterations": 2, "torch_profiler_use_gzip": False}, ["prefill 3", "decode 1"]),
        ({"delay_iterations": 1}, ["decode 1"] * 6),
        ({"wait_iterations": 1, "warmup_iterations": 1, "active_iterations": 3}, ["decode 1"] * 3),
    ],
)
def test_each_start_gives_a_bounded_trace_of_the_steps_asked_for(tiny, tmp_path, monkeypatch, config, expected):
    monkeypatch.setattr(profiler, "_USUAL_STEPS", 6)
    with ThreadGroup(tiny("qwen3"), profiler_config={"torch_profiler_dir": str(tmp_path)} | config) as group:
        control = control_of(group)
        group.generate([[1, 2]], max_tokens=2)
        for operation in (StopProfile(), StartProfile(), StopProfile()):  # with nothing to write
            control.run(operation)
        for _ in range(2):
            control.run(StartProfile())
            control.run(StartProfile())
            group.generate([[1, 2, 3]], max_tokens=20)
            control.run(StopProfile())
    paths = list(tmp_path.iterdir())
    assert [step_names(path) for path in paths] == [expected] * 2
    assert {path.name.endswith(".pt.trace.json.gz") for path in paths} == {config.get("torch_profiler_use_gzip", True)}


def test_a_stop_reports_a_trace_that_ended_by_itself_and_was_not_written(tiny, tmp_path):
    folder = tmp_path / "traces"
    with ThreadGroup(tiny("qwen3"), profiler_config={"torch_profiler_dir": str(folder), "max_iterations": 2}) as group:
        control = control_of(group)
        control.run(StartProfile())
        folder.rmdir()
        group.generate([[1, 2]], max_tokens=4)
        with pytest.raises(EngineError, match="was not written"):
            control.run(StopProfile())
        control.run(StopProfile())


def test_a_start_ends_the_trace_of_the_first_steps(tiny, tmp_path):
    config = {"torch_profiler_dir": str(tmp_path / "later")}
    with ThreadGroup(tiny("qwen3"), profile=str(tmp_path / "first"), profiler_config=config) as group:
        for prompt, operation in (([1, 2], StartProfile()), ([1, 2, 3], StopProfile())):
            group.generate([prompt], max_tokens=1)
            control_of(group).run(operation)
    assert [step_names(path) for path in sorted(tmp_path.glob("*/*"))] == [["prefill 2"], ["prefill 3"]]


TORCH = {"profiler": "torch", "torch_profiler_dir": "/traces"}


@pytest.mark.parametrize(
    ("given", "is_on", "notice"),
    [
        (TORCH | {"torch_profiler_with_stack": False, "ignore_frontend": "true", "max_iterations": "7"}, True, None),
        (TORCH | {"torch_profiler_with_stack": True}, True, "torch_profiler_with_stack is ignored, since traces"),
        (TORCH | {"proton_mode": "pcsampling"}, True, "proton_mode is ignored"),
        (TORCH | {"active_iterations": 9}, True, "active_iterations is ignored without"),
        (TORCH | {"max_iterations": 10**6}, True, "a trace ends after 2000 steps"),
        (TORCH | {"torch_profiler_dir": "s3://traces"}, False, "not a URI"),
        ({"profiler": "torch"}, False, "needs a torch_profiler_dir"),
        ({"profiler": "cuda"}, False, 'needs "profiler": "torch"'),
    ],
)
def test_each_key_is_honoured_or_gets_a_notice(records, given, is_on, notice):
    settings = options.resolve(ServerSettings, {"model": "m", "profiler_config": json.dumps(given)})
    assert bool(profiler.ProfilerConfig.of(settings.observability.profiler_config)) == is_on
    assert [notice in line for line in messages(records)] == [True] * bool(notice)


def test_a_wrong_value_is_refused_and_only_a_server_has_the_routes(records):
    with pytest.raises(UserError, match=r"profiler_config: .*delay_iterations"):
        options.resolve(ServerSettings, {"model": "m", "profiler_config": TORCH | {"delay_iterations": -1}})
    assert not options.resolve(LLMSettings, {"model": "m", "profiler_config": TORCH}).observability.profiler_config
    assert messages(records) == ["profiler_config is ignored: only a server has its routes"]
