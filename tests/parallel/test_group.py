"""How a group behaves: what it reads, when it overlaps and rests, and whom it blames."""

import re
import socket
import threading
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascend_ray.backends.cpu import CpuBackend
from ascend_ray.checkpoint.catalogue import Entry
from ascend_ray.errors import EngineError, UserError
from ascend_ray.parallel.gloo import GlooCommunicator
from ascend_ray.parallel.mesh import grouped_part
from ascend_ray.rank.step.forward import Forward
from ascend_ray.rank.step.runner import Runner
from tests.parallel.test_layouts import PROMPTS
from tests.support.group import ThreadGroup
from tests.support.harness import Harness


@given(st.integers(1, 9), st.integers(1, 9), st.data())
def test_every_head_has_one_rank_which_holds_its_key_head(groups, size, data):
    ranks = data.draw(st.integers(1, groups * size))
    parts = [grouped_part(groups * size, groups, ranks, rank) for rank in range(ranks)]
    assert [head for heads, _ in parts for head in heads] == list(range(groups * size))
    for heads, keys in parts:
        assert [keys[i // (len(heads) // len(keys))] for i in range(len(heads))] == [head // size for head in heads]
        assert heads


@pytest.mark.parametrize("layout", [{"tp": 2}, {"tp": 2, "ep": True}, {"pp": 2}], ids=str)
def test_between_them_the_ranks_read_each_large_weight_once(tiny, monkeypatch, layout):
    counts, lock, read = Counter(), threading.Lock(), Entry.read

    def counted(entry, rows, columns):
        values = read(entry, rows, columns)
        with lock:
            counts[entry.stored.name] += values.numel() * ("_proj" in entry.stored.name or "head" in entry.stored.name)
        return values

    monkeypatch.setattr(Entry, "read", counted)
    Harness(tiny("qwen3-next"))
    whole = counts.copy()
    counts.clear()
    with ThreadGroup(tiny("qwen3-next"), **layout):
        assert counts == whole
        assert whole.total() > 200_000


@pytest.mark.parametrize("dbo", [False, True])
def test_one_micro_batch_computes_while_the_others_tokens_travel(tiny, monkeypatch, dbo):
    travelling, overlapped, start, experts = threading.local(), [], GlooCommunicator.start, CpuBackend.experts

    def watched_start(comm, exchange, micro_batch, *tensors):
        pending = start(comm, exchange, micro_batch, *tensors)
        travelling.count = getattr(travelling, "count", 0) + 1

        def wait():
            travelling.count -= 1
            return pending()

        return wait

    def watched_experts(*args):
        overlapped.append(travelling.count > 0)
        return experts(*args)

    monkeypatch.setattr(GlooCommunicator, "start", watched_start)
    monkeypatch.setattr(CpuBackend, "experts", watched_experts)
    with ThreadGroup(tiny("qwen3-moe"), dp=2, ep=True, dbo=dbo, ranks_per_node=1, enforce_eager=True) as group:
        overlapped.clear()
        group.generate(PROMPTS[1:], max_tokens=1)
    assert set(overlapped) == {dbo}


def test_an_idle_dp_group_runs_no_step_but_is_still_watched(tiny, monkeypatch):
    pings, steps, thaw, submit = Counter(), [], threading.Event(), Runner.submit

    def watched(runner, step, deliver):
        thread = threading.current_thread()
        pings[thread] += 1
        if thread is group.threads[1] and pings[thread] > 2:
            thaw.wait()
        submit(runner, step, deliver)

    with ThreadGroup(tiny("qwen3-moe"), dp=2, ep=True, stall_timeout=3) as group:
        monkeypatch.setattr(Forward, "run", lambda *args: steps.append(args))
        monkeypatch.setattr(Runner, "submit", watched)
        assert group.engine.stopped.wait(60)
        thaw.set()
    assert steps == []
    assert re.match(r"rank 1 \(node 127.0.0.1, CPU, pid \d+\) did not answer", group.engine.failure)


def test_a_node_without_the_local_folder_does_not_take_its_name_to_a_hub(tmp_path):
    with pytest.raises(UserError, match=r"rank \d .*absent is missing on this node"):
        ThreadGroup(tmp_path / "absent", tp=2)


@pytest.mark.parametrize(
    ("layout", "frozen"),
    [({"tp": 3}, 1), ({"dp": 2, "ep": True, "ranks_per_node": 1}, 0), ({"pp": 2, "ranks_per_node": 1}, 0)],
    ids=str,
)
def test_the_rank_that_the_others_wait_for_is_named(tiny, monkeypatch, layout, frozen):
    thaw, run = threading.Event(), Forward.run
    with ThreadGroup(tiny("qwen3-moe"), stall_timeout=3, **layout) as group:

        def freezing(*args):
            if threading.current_thread() is group.threads[frozen]:
                thaw.wait()
                raise EngineError("thawed")
            return run(*args)

        monkeypatch.setattr(Forward, "run", freezing)
        try:
            with pytest.raises(EngineError, match=rf"^rank {frozen} \([^)]*\) did not answer within 3 s"):
                group.generate(PROMPTS, max_tokens=4)
        finally:
            thaw.set()


def test_a_node_that_cannot_be_reached_is_named_before_any_weight_is_read(tiny, monkeypatch):
    def refuse(*args):
        raise ConnectionRefusedError("refused")

    monkeypatch.setattr(socket, "create_connection", refuse)
    monkeypatch.setattr(Entry, "read", lambda *args: pytest.fail("a weight was read"))
    with pytest.raises(EngineError, match=r"rank \d .*: node 127.0.0.1 cannot reach node 127.0.0.1 \(refused\)"):
        ThreadGroup(tiny("qwen2"), tp=2, ranks_per_node=1)


def test_no_stage_of_a_pipeline_puts_off_a_capture(tiny, monkeypatch):
    captured, capture = [], Forward._capture
    monkeypatch.setattr(Forward, "_capture", lambda self, *key: captured.append(key[0]) or capture(self, *key))
    with ThreadGroup(tiny("qwen3"), pp=2) as group:
        assert group.info.graph_sizes[-1] > CpuBackend.largest_graph_at_start
        assert Counter(captured) == dict.fromkeys(group.info.graph_sizes, 2)
