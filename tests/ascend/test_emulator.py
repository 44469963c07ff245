"""The emulator against naive formulas. Each call here is also compared with the vendor's Meta kernel."""

import importlib.util
import inspect
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch.nn import functional as F

from ascend_ray.backends import emulator
from ascend_ray.backends.emulator import placeholders, registry, runtime
from ascend_ray.errors import UserError

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch_npu") is None, reason="needs the emulator extra")

BF16, FP16 = torch.bfloat16, torch.float16
MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
COUNTS, LENGTHS = (3, 1), (20, 7)


@pytest.fixture(autouse=True)
def npu():
    torch.manual_seed(0)
    yield emulator.install("a2")
    emulator.install("a2")


def rand(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def close(actual, expected):
    """Equal but for one rounding to the output's type."""
    torch.testing.assert_close(actual.float(), expected.float(), rtol=torch.finfo(actual.dtype).eps, atol=1e-5)


def paged(*tail, block=16, dtype=BF16):
    """Two sequences, and a cache that holds them among NaNs. The table's unused entry is invalid."""
    sequences = [rand(length, *tail, dtype=dtype) for length in LENGTHS]
    table = ints([3, 1], [2, -1])
    slots = torch.cat(
        [row[torch.arange(n) // block] * block + torch.arange(n) % block for row, n in zip(table, LENGTHS, strict=True)]
    )
    cache = torch.full((4, block, *tail), torch.nan, dtype=dtype)
    cache.flatten(0, 1)[slots] = torch.cat(sequences)
    return sequences, cache, table, slots.int()


def causal(query, keys, values, counts=COUNTS, scale=0.1):
    outputs = []
    for q, k, v in zip(query.split(counts), keys, values, strict=True):
        visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        heads_first = (x.float().transpose(0, 1) for x in (q, k, v))
        outputs.append(F.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


def attention_case(size=128):
    (keys, key_cache, table, _), (values, value_cache, _, _) = paged(2, size), paged(2, size)
    query = rand(4, 4, size)
    options = {
        "atten_mask": MASK,
        "actual_seq_lengths": [3, 4],
        "actual_seq_lengths_kv": list(LENGTHS),
        "block_table": table,
        "num_heads": 4,
        "num_key_value_heads": 2,
        "scale": 0.1,
        "input_layout": "TND",
        "sparse_mode": 3,
        "block_size": 16,
    }
    return (query, key_cache.flatten(2), value_cache.flatten(2)), options, keys, values


def on_ranks(npu, size, work):
    store = torch.distributed.HashStore()
    hccl = npu._C._distributed_c10d.ProcessGroupHCCL

    def run(rank):
        options = hccl.Options()
        options._timeout = timedelta(seconds=20)
        with torch.inference_mode():
            return work(hccl(store, rank, size, options), rank)

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


def test_norms_and_swiglu(npu):
    x, residual, gamma = rand(3, 64), rand(3, 64), rand(64)
    close(npu.npu_rms_norm(x, gamma, 0.1)[0], F.rms_norm(x.float(), (64,), gamma.float(), 0.1))
    y, _, total = npu.npu_add_rms_norm(x, residual, gamma, 0.1)
    close(y, F.rms_norm(x.float() + residual, (64,), gamma.float(), 0.1))
    close(total, x + residual)
    close(npu.npu_swiglu(x), F.silu(x[:, :32].float()) * x[:, 32:])


def test_rotary_forms_multiply_by_a_complex_number(npu):
    positions, angles = torch.tensor([4, 0, 2]), torch.randn(5, 16)
    cache, query = torch.cat([angles.cos(), angles.sin()], -1).half(), rand(3, 2, 64, dtype=FP16)
    turn = torch.complex(*cache[positions, None].float().chunk(2, -1))
    part = query[..., :32].contiguous()
    turned = torch.complex(*part.float().chunk(2, -1)) * turn
    expected = torch.cat([turned.real, turned.imag], -1)
    rotated = npu.npu_mrope(positions, query.flatten(1), query[:, 0], cache, 64)[0].view(3, 2, 64)
    close(rotated, torch.cat([expected, query[..., 32:]], -1))
    close(npu.npu_rotary_mul(part, turn.real.repeat(1, 1, 2).half(), turn.imag.repeat(1, 1, 2).half()), expected)
    pairs = torch.view_as_real(torch.view_as_complex(part.float().view(3, 2, 16, 2)) * turn).flatten(2)
    cos, sin = (x.repeat_interleave(2, -1).half() for x in (turn.real, turn.imag))
    close(npu.npu_rotary_mul(part, cos, sin, "interleave"), pairs)
    emulator.install("310p")
    npu._npu_rotary_embedding(positions, part.view(3, 64), part[:, 0].clone(), 32, cache, True)
    close(part, expected)


def test_top_p_applies_after_top_k(npu):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log().repeat(3, 1)
    kept = npu.npu_top_k_top_p(logits, torch.tensor([1.0, 0.75, 0.75]), ints(2, 4, 3)).isfinite()
    assert kept.int().tolist() == [[0, 1, 0, 1], [0, 1, 1, 1], [0, 1, 0, 1]]


def test_cache_write(npu):
    rows, expected, _, slots = paged(2, 8)
    keys, values = torch.full_like(expected, torch.nan), torch.full_like(expected, torch.nan)
    npu.npu_scatter_pa_kv_cache(torch.cat(rows), -torch.cat(rows), keys, values, slots, cache_mode="Norm")
    torch.testing.assert_close((keys, values), (expected, -expected), rtol=0, atol=0, equal_nan=True)


def test_attention_layouts(npu):
    (query, *caches), options, keys, values = attention_case()
    close(npu.npu_fused_infer_attention_score(query, *caches, **options)[0], causal(query, keys, values))
    options |= {"atten_mask": None, "sparse_mode": 0, "actual_seq_lengths": None}
    for layout, shape in (("BSND", (2, 1, 4, 128)), ("BSH", (2, 1, 512))):
        out, _ = npu.npu_fused_infer_attention_score(
            query[:2].view(shape), *caches, **options | {"input_layout": layout}
        )
        close(out, causal(query[:2], keys, values, (1, 1)).reshape(shape))


def test_padded_prefill_leaves_its_padding_undefined(npu):
    (keys, cache, table, _), query = paged(1, 64, block=128), rand(2, 3, 2, 64)
    out, _ = npu.npu_fused_infer_attention_score(
        query,
        cache.flatten(2),
        cache.flatten(2),
        atten_mask=MASK,
        actual_seq_lengths=COUNTS,
        actual_seq_lengths_kv=LENGTHS,
        block_table=table,
        num_heads=2,
        num_key_value_heads=1,
        scale=0.1,
        input_layout="BSND",
        sparse_mode=3,
        block_size=128,
    )
    close(out.flatten(0, 1)[:4], causal(query.flatten(0, 1)[:4], keys, keys))
    assert out[1, 1:].isnan().all()


def test_an_empty_context_gives_zeros(npu):
    args, options, _, _ = attention_case()
    assert not npu.npu_fused_infer_attention_score(*args, **options | {"actual_seq_lengths_kv": [20, 0]})[0][3].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actual_seq_lengths": [2, 3]}, "cover exactly"),
        ({"actual_seq_lengths_kv": [20, 17]}, "used entries"),
        ({"actual_seq_lengths_kv": [33, 7]}, "does not fit"),
        ({"actual_seq_lengths_kv": ints(20, 7)}, "on the host"),
        ({"atten_mask": 1 - MASK}, "above the diagonal"),
        ({"block_table": torch.ones(2, 2, dtype=torch.int64)}, "int32"),
        ({"softmax_lse_flag": True}, "does not implement softmax_lse_flag"),
    ],
)
def test_attention_refuses(npu, change, message):
    args, options, _, _ = attention_case()
    with pytest.raises(RuntimeError, match=message):
        npu.npu_fused_infer_attention_score(*args, **options | change)


def test_latent_and_sparse_attention(npu):
    (latents, cache, table, _), (ropes, rope_cache, _, _) = paged(1, 512), paged(1, 64)
    query, query_rope = rand(4, 2, 512), rand(4, 2, 64)
    whole, keys = torch.cat([query, query_rope], -1), [torch.cat(pair, -1) for pair in zip(latents, ropes, strict=True)]
    options = attention_case()[1] | {"num_heads": 2, "num_key_value_heads": 1, "query_rope": query_rope}
    flat = cache.flatten(2)
    out, _ = npu.npu_fused_infer_attention_score(query, flat, flat, key_rope=rope_cache.flatten(2), **options)
    close(out, causal(whole, keys, latents))

    (index_keys, index_cache, _, _), index_query, weights = paged(1, 128), rand(4, 8, 128), rand(4, 8)
    shared = {"actual_seq_lengths_query": ints(3, 4), "block_table": table, "layout_query": "TND"}
    chosen, _ = npu.npu_lightning_indexer(
        index_query,
        index_cache,
        weights,
        actual_seq_lengths_key=ints(*LENGTHS),
        layout_key="PA_BSND",
        sparse_count=8,
        **shared,
    )
    out, _, _ = npu.npu_sparse_flash_attention(
        query,
        cache,
        cache,
        chosen,
        0.1,
        actual_seq_lengths_kv=ints(*LENGTHS),
        query_rope=query_rope,
        key_rope=rope_cache,
        layout_kv="PA_BSND",
        attention_mode=2,
        **shared,
    )
    for token, (sequence, seen) in enumerate([(0, 18), (0, 19), (0, 20), (1, 7)]):
        scores = weights[token].float() @ (index_query[token].float() @ index_keys[sequence][:seen, 0].float().T).relu()
        best = scores.topk(min(8, seen)).indices
        assert chosen[token, 0].tolist() == [*best.tolist(), -1][:8]
        close(out[token, None], causal(whole[token, None], [keys[sequence][best]], [latents[sequence][best]], (1,)))


def test_310p_attention(npu):
    emulator.install("310p")
    (keys, _, table, slots), (values, _, _, _) = paged(2, 32, dtype=FP16), paged(2, 32, dtype=FP16)
    caches = [npu.empty_with_format(size=(4, 4, 16, 16), dtype=FP16, device="cpu", acl_format=29) for _ in range(2)]
    npu._npu_reshape_and_cache(torch.cat(keys), torch.cat(values), *caches, slots)
    query, out, lengths = rand(4, 4, 32, dtype=FP16), rand(4, 4, 32, dtype=FP16), ints(*LENGTHS)
    mask = MASK.half() * -10000
    npu._npu_paged_attention_splitfuse_v2(query, *caches, table, lengths, mask, ints(*COUNTS), 2, 4, 0.1, out=out)
    close(out, causal(query, keys, values))
    npu._npu_paged_attention(query[:2], *caches, 2, 4, 0.1, table, lengths, out[:2])
    close(out[:2], causal(query[:2], keys, values, (1, 1)))
    with pytest.raises(RuntimeError, match="NZ format"):
        npu._npu_paged_attention(query[:2], caches[0].clone(), caches[1], 2, 4, 0.1, table, lengths, out[:2])


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_formats_follow_the_storage(npu, where):
    plain = torch.ones(16, 16, dtype=FP16, device=where)
    tiled = npu.npu_format_cast(plain, 29)
    made = npu.empty_with_format(size=(16, 16), dtype=FP16, device=where, acl_format=29)
    assert [npu.get_npu_format(x) for x in (plain, tiled.T, made, npu.npu_format_cast(tiled, 2))] == [2, 29, 29, 2]


def test_gating(npu):
    logits = torch.randn(5, 8)
    weights, chosen, _ = npu.npu_moe_gating_top_k_softmax(logits, None, 3)
    torch.testing.assert_close((weights, chosen.long()), tuple(logits.softmax(-1).topk(3)))
    scores, bias = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.5, 0.2]]), torch.tensor([0, 0, 0, 0, 0, 0.5])
    weights, chosen, _ = npu.npu_moe_gating_top_k(
        scores.logit(), 2, bias=bias, group_count=2, group_select_mode=1, norm_type=1, routed_scaling_factor=2.0
    )
    assert chosen.tolist() == [[5, 3]]
    torch.testing.assert_close(weights, torch.tensor([[0.5, 1.5]]))


def mixture(npu, x, ids, probs, weight, first, end, list_type=1):
    rows, index, counts, _ = npu.npu_moe_init_routing_v2(
        x,
        ids,
        expert_num=len(weight),
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[first, end],
    )
    (products,) = npu.npu_grouped_matmul(
        [rows], [weight[first:end]], group_list=counts, split_item=2, group_type=0, group_list_type=list_type
    )
    return npu.npu_moe_token_unpermute(products, index.abs(), probs * (index.view_as(ids) >= 0)), products


def mixture_case():
    return rand(3, 32, dtype=FP16), ints([0, 3], [2, 1], [3, 2]), torch.rand(3, 2), rand(4, 32, 16, dtype=FP16)


@pytest.mark.parametrize(("chip", "first", "list_type"), [("a2", 0, 1), ("a2", 2, 1), ("310p", 2, 0)])
def test_experts(npu, chip, first, list_type):
    emulator.install(chip)
    x, ids, probs, weight = mixture_case()
    out, products = mixture(npu, x, ids, probs, weight, first, 4, list_type)
    each = torch.einsum("th,tkhn->tkn", x.float(), weight[ids].float()).half().float()
    close(out, (each * (probs * (ids >= first))[..., None]).sum(1))
    assert products[(ids >= first).sum() :].isnan().all()


def test_dispatch_and_combine_reach_the_right_experts(npu):
    x, probs = rand(2, 3, 32), torch.rand(2, 3, 2)
    ids, active = ints([[0, 3], [2, 1], [3, 2]], [[1, 0], [3, 0], [-1, -1]]), ints([1, 1, 1], [1, 1, 0]).bool()

    def work(group, rank):
        where, mask = (group.get_hccl_comm_name(rank), 2, rank, 4), {"x_active_mask": active[rank]}
        rows, _, assist, counts, ends, _, _ = npu.npu_moe_distribute_dispatch_v2(
            x[rank], ids[rank], *where, expert_scales=probs[rank], **mask
        )
        rows[: counts.sum()] *= 2 ** (2 * rank + torch.arange(2)).repeat_interleave(counts)[:, None]
        with pytest.raises(RuntimeError, match="no other collective"):
            group.allreduce([rows])
        return npu.npu_moe_distribute_combine_v2(rows, ids[rank], assist, ends, probs[rank], *where, **mask)

    out = torch.stack(on_ranks(npu, 2, work))
    close(out[active], (x * (probs * 2.0**ids).sum(-1, keepdim=True))[active])
    assert out[~active].isnan().all()


def delta_case():
    query, key = (F.normalize(torch.randn(4, 2, 8), dim=-1).bfloat16() for _ in range(2))
    gates = {"beta": torch.rand(4, 4).bfloat16(), "g": -torch.rand(4, 4), "scale": 0.5}
    return (query, key, rand(4, 4, 6)), gates | {"actual_seq_lengths": ints(*COUNTS)}


def test_delta_rules(npu):
    (query, key, value), gates = delta_case()
    pool, outputs, states = rand(5, 4, 6, 8), torch.empty(4, 4, 6), torch.empty(4, 4, 6, 8)
    initial = pool[[2, 1]]
    for head in range(4):
        for start, tokens in zip(initial, ([0, 1, 2], [3]), strict=True):
            state = start[head].float()
            for t in tokens:
                k, beta = key[t, head // 2].float(), gates["beta"][t, head].float()
                kept = gates["g"][t, head].exp() * (torch.eye(8) - beta * k.outer(k))
                states[t, head] = state = state @ kept + beta * value[t, head].float().outer(k)
                outputs[t, head] = state @ query[t, head // 2].float() * 0.5
    out, final = npu.npu_chunk_gated_delta_rule(query, key, value, initial_state=initial, **gates)
    close(out, outputs)
    close(final, states[2:])
    slots = ints(4, 2, 0, 1)
    out = npu.npu_recurrent_gated_delta_rule(
        query, key, value, pool, ssm_state_indices=slots, num_accepted_tokens=ints(2, 1), **gates
    )
    close(out, outputs)
    close(pool[slots], states)


@pytest.mark.parametrize("use", ["head size 256", "g below -1", "some of the rows", "repeating"])
def test_strict_mode_refuses_what_is_undocumented(npu, use):
    (args, options, _, _), (inputs, gates) = attention_case(256), delta_case()
    gates |= {"g": gates["g"] - 1, "initial_state": rand(2, 4, 6, 8)}
    call = {
        "head size 256": lambda: npu.npu_fused_infer_attention_score(*args, **options),
        "g below -1": lambda: npu.npu_chunk_gated_delta_rule(*inputs, **gates),
        "some of the rows": lambda: mixture(npu, *mixture_case(), 2, 4),
        "repeating": lambda: npu.npu_moe_token_unpermute(rand(2, 8), ints(1, 1)),
    }[use]
    assert call()[0].isfinite().all()
    emulator.install("a2", strict=True)
    with pytest.raises(RuntimeError, match=f"{use}.*strict"):
        call()


@pytest.mark.parametrize(
    ("chip", "call", "message"),
    [
        ("a2", lambda npu: npu.npu_rms_norm(rand(2, 8), rand(8).float()), "gamma must be"),
        ("a2", lambda npu: npu.npu_top_k_top_p(rand(1, 2000), None, ints(1025)), "k must lie"),
        ("a2", lambda npu: npu.npu_mrope(ints(0), rand(1, 64), rand(1, 64), rand(1, 16), 64), "multiples of 32"),
        ("a2", lambda npu: npu.npu_moe_token_unpermute(rand(2, 8), ints(0, -1)), "must lie"),
        (
            "a2",
            lambda npu: npu.npu_scatter_pa_kv_cache(
                *rand(2, 2, 1, 8), *rand(2, 1, 16, 1, 8), ints(0, 0), cache_mode="Norm"
            ),
            "distinct",
        ),
        ("a2", lambda npu: npu.npu_scatter_pa_kv_cache(*rand(2, 2, 1, 8), *rand(2, 1, 16, 1, 8), ints(0, 1)), "Norm"),
        ("310p", lambda npu: npu.npu_swiglu(rand(2, 64)), "no bfloat16"),
        ("310p", lambda npu: npu.npu_swiglu(rand(2, 48).half()), "multiple of 32"),
        ("310p", lambda npu: npu.npu_top_k_top_p(rand(1, 8).half(), None, ints(1)), "not available"),
    ],
)
def test_limits(npu, chip, call, message):
    emulator.install(chip)
    with pytest.raises(RuntimeError, match=message):
        call(npu)


def test_a_result_that_differs_from_meta_is_refused(npu, monkeypatch):
    (entry,) = (entry for entry in registry._kernels if entry.name == "npu_swiglu")
    monkeypatch.setattr(entry, "_function", lambda x: x.clone())
    with pytest.raises(RuntimeError, match="Meta kernel"):
        npu.npu_swiglu(rand(7, 14))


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
