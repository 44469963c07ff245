"""The emulator's streams, graphs and collectives."""

import importlib.util
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from ascend_ray.backends import emulator
from ascend_ray.backends.emulator import placeholders, runtime
from ascend_ray.errors import UserError
from tests.support.emulator import BF16, FP16, attention_case, causal, close, ints, on_ranks

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch_npu") is None, reason="needs the emulator extra")


@pytest.fixture(autouse=True)
def npu():
    torch.manual_seed(0)
    yield emulator.install("a2")
    emulator.install("a2")


def test_runtime_has_the_vendors_signatures():
    def parameters(function):
        return [
            (p.name, p.default)
            for p in inspect.signature(function).parameters.values()
            if p.name not in ("self", "cls")
        ]

    for replacement in runtime.REPLACEMENTS:
        original = runtime.originals[replacement.__name__]
        assert getattr(torch.npu, replacement.__name__) is replacement is not original
        assert parameters(replacement) == parameters(original), replacement
        for name, method in vars(replacement).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                assert parameters(method) == parameters(getattr(original, name)), method
    assert [emulator.install(chip).npu.get_soc_version() for chip in ("a2", "310p")] == [220, 202]


def test_a_missing_tool_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"`nm`.*binutils"):
        placeholders.import_torch_npu()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_capture_runs_nothing_and_freezes_python_values(npu, mode):
    with mode():
        x, total, weight, factor = torch.ones(2, 4), torch.zeros(2, 4), torch.randn(6, 2), [2]

        def step():
            y = F.linear(x.T.reshape(4, 2) * factor[0], weight)[torch.arange(3)].softmax(-1)
            torch.add(total, x, out=total)
            return npu.npu_swiglu(y.to(BF16)).float() + y.new_ones(3) + F.one_hot(y.argmax(-1) % 3, 3)

        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph, pool=torch.npu.graph_pool_handle()):
            out = step()
        assert out.isnan().all() and not total.any()
        expected = (x.normal_(), step())[1]
        factor[0] = 5
        graph.replay()
        assert torch.equal(out, expected) and torch.equal(total, 2 * x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
        lambda x: bool(x[0]),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.index_put_([x > 0], x[0]),
        lambda x: x.unique(),
        lambda x: x.repeat_interleave(x),
        lambda x: torch.npu.synchronize(),
    ],
)
def test_a_host_read_fails_the_capture(mode, read):
    graph, x = torch.npu.NPUGraph(), ints(1, 2)
    with pytest.raises(RuntimeError, match="during graph capture"), mode(), torch.npu.graph(graph):
        read(x)
    with pytest.raises(RuntimeError, match="no successful capture"):
        graph.replay()


def test_lengths_change_only_through_update(npu):
    args, options, keys, values = attention_case()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        out, _ = npu.npu_fused_infer_attention_score(*args, **options)
    options["actual_seq_lengths_kv"][:] = [5, 5]
    graph.update(cpu_update_input=[{"actual_seq_kvlen": [5, 5]}])
    graph.replay()
    close(out, causal(args[0], keys, values))
    with pytest.raises(RuntimeError, match="without an update"):
        graph.replay()
    graph.update(cpu_update_input=[{"actual_seq_lengths_kv": [5, 5]}])
    graph.replay()
    close(out, causal(args[0], [k[:5] for k in keys], [v[:5] for v in values]))


def test_streams_run_out(monkeypatch):
    monkeypatch.setattr(emulator.graphs, "graph_limit", 1)

    def capture():
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            return graph

    with ThreadPoolExecutor(1) as rank:
        first = rank.submit(capture).result()
        with pytest.raises(RuntimeError, match="207008"):
            rank.submit(capture).result()
        first.reset()
        rank.submit(capture).result().replay()


def test_collectives_run_at_replay(npu):
    def work(group, rank):
        x, graph = torch.zeros(2, dtype=BF16), torch.npu.NPUGraph()
        with pytest.raises(RuntimeError, match="contiguous"):
            group.allreduce([torch.zeros(2, 2).T])
        with torch.npu.graph(graph):
            total, gathered, swapped, passed = x * 1, x.new_empty(2, 2), x.new_empty(2), x.new_empty(2)
            group.allreduce([total]).wait()
            group._allgather_base(gathered, x).wait()
            group.alltoall_base(swapped, x, [1, 1], [1, 1]).wait()
            for pending in (group.send([x], 1 - rank, 0), group.recv([passed], 1 - rank, 0)):
                pending.wait()
        assert gathered.isnan().all()
        for _ in range(2):
            x.copy_(torch.tensor([1, 2]) + 10 * rank)
            graph.replay()
        return [tensor.flatten().tolist() for tensor in (total, gathered, swapped, passed)]

    assert on_ranks(npu, 2, work) == [
        [[12, 14], [1, 2, 11, 12], [1, 11], [11, 12]],
        [[12, 14], [1, 2, 11, 12], [2, 12], [1, 2]],
    ]


def test_replay_matches_eager_for_writes_and_constants():
    def step(x, index):
        x[0], x[index] = 1.0, x[:2] * 3
        y = torch.cat(
            [F.embedding(index, x), torch.tensor([[1.0, 2, 3, 4]]), torch.zeros_like(x).index_add_(0, index, x[:2])]
        )
        y.unsqueeze_(0)
        y = torch.where(y > 0, y, -1.0).masked_fill_(y > 2, 0.5).cumsum(-1).to("cpu", torch.float64)
        return torch.einsum("bij,bkj->bik", y, y).sort().values.topk(2).values.repeat_interleave(2, -1)

    with torch.inference_mode():
        x, index, graph = torch.zeros(4, 4), torch.tensor([99, 99]), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            out = step(x, index)
        index.copy_(torch.tensor([3, 2]))
        expected = step(written := x.normal_().clone(), index)
    graph.replay()
    assert torch.equal(out, expected) and torch.equal(x, written)


def test_operators_without_a_vendor_meta_kernel_can_be_traced(npu):
    emulator.install("310p")
    cache = npu.empty_with_format(size=(4, 4, 16, 16), dtype=FP16, device="meta", acl_format=29)
    rows = torch.empty(2, 2, 32, dtype=FP16, device="meta")
    assert npu._npu_reshape_and_cache(rows, rows, cache, cache, ints(0, 1).to("meta")) is None
    assert cache.is_meta
