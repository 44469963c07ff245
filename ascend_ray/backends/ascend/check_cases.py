"""Small, seeded uses of each operator at a model's shapes. They run alike on any back end, so two can be compared."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ascend_ray.backends import op_specs
from ascend_ray.backends.base import Backend
from ascend_ray.backends.operands import (
    Batch,
    DeltaGates,
    ExpertRouter,
    Experts,
    KeyValueCache,
    Matrix,
    RowCache,
    SamplingBatch,
    StateCache,
)
from ascend_ray.checkpoint.integers import quantise
from ascend_ray.checkpoint.schemes import Scheme

_EXPERTS, _CHOICES = 4, 3  # few experts of the real size are enough, and quick
Spans = list[tuple[int, int]]  # cached and new tokens of each sequence


class Bench:
    """Makes the inputs. All are rounded to `dtype`, so that a float32 reference gets the same values."""

    def __init__(self, backend: Backend, dtype: torch.dtype, page_size: int, use_graphs: bool) -> None:
        self.backend, self.page_size = backend, page_size
        self._dtype, self._use_graphs = dtype, use_graphs
        self.chance = torch.Generator().manual_seed(0)
        self.timed: list[Callable[[], object]] = []
        # A prefill, a mixed step and a decode step, with a sequence that crosses a page.
        self.steps: list[Spans] = [
            [(0, 5), (0, page_size - 2)],
            [(5, 1), (page_size - 2, 9)],
            [(6, 1), (page_size + 7, 1)],
        ]

    def put(self, values: Tensor) -> Tensor:
        return values.to(self._dtype).to(self.backend.device, self.backend.activation_dtype)

    def random(self, *shape: int) -> Tensor:
        return self.put(torch.randn(shape, generator=self.chance))

    def matrix(self, values: Tensor) -> Matrix:
        matrix = self.backend.new_matrix(*values.shape[-2:], *values.shape[:-2])
        for index, rows in enumerate(values.to(self._dtype).view(-1, *values.shape[-2:])):
            self.backend.write_rows(matrix[index] if values.dim() == 3 else matrix, 0, rows)
        return matrix

    def integers(self, values: Tensor, scheme: Scheme) -> Matrix:
        rows, columns = values.shape[-2:]
        matrix = self.backend.new_matrix(rows, columns, len(values) if values.dim() == 3 else None, scheme)
        for index, own in enumerate(values.view(-1, rows, columns)):
            uneven = own * (0.5 + torch.rand(rows, 1, generator=self.chance))  # so that a misplaced scale shows
            stored = quantise(uneven, scheme, self._dtype)._replace(static_input=(1 / 32, 19))
            self.backend.write_integers(matrix[index] if values.dim() == 3 else matrix, 0, stored)
        return matrix

    def weights(self, *shape: int, scheme: Scheme | None = None) -> Matrix:
        values = torch.randn(shape, generator=self.chance) * shape[-1] ** -0.5
        matrix = self.integers(values, scheme) if scheme else self.matrix(values)
        self.backend.finish_matrix(matrix)
        return matrix

    def angles(self, positions: int, size: int) -> Tensor:
        angles = 7 * torch.rand(positions, size // 2, generator=self.chance)
        return self.put(torch.cat([angles.cos(), angles.sin()], dim=1))

    def batch(self, spans: Spans, pages_each: int = 2) -> Batch:
        table = torch.arange(len(spans) * pages_each).flip(0).view(len(spans), -1)
        owners = torch.tensor([row for row, (_, new) in enumerate(spans) for _ in range(new)])
        positions = torch.cat([torch.arange(cached, cached + new) for cached, new in spans])
        slots = table[owners, positions // self.page_size] * self.page_size + positions % self.page_size
        starts = np.cumsum([0, *(new for _, new in spans)], dtype=np.int32)
        lengths = np.array([sum(span) for span in spans], np.int32)
        fields = positions, positions, slots, torch.tensor(starts), torch.tensor(lengths), torch.arange(len(spans)) + 1
        ids, places, slots, begins, sizes, states, pages = (x.int().to(self.backend.device) for x in (*fields, table))
        return Batch(ids, places, slots, begins, sizes, states, pages, starts, lengths)

    def run(self, operator: Callable[[Batch], Tensor], spans: Spans, pages_each: int = 2) -> Tensor:
        """A decode step is captured at other lengths and then replayed, which shows up a length that froze."""
        batch = self.batch(spans, pages_each)
        self.timed.append(partial(operator, batch))
        if not (self._use_graphs and batch.is_decode):
            return operator(batch)
        lengths = batch.host_lengths.copy()
        batch.host_lengths[:] = 1
        graph = self.backend.capture(lambda: (operator(batch),))
        batch.host_lengths[:] = lengths
        return graph.replay()[0].clone()

    def once(self, operator: Callable[[], Tensor]) -> Tensor:
        return self.run(lambda batch: operator(), [(0, 1)])


CheckCase = Callable[[Bench], list[Tensor]]


def cases_for(spec: op_specs.OpSpec) -> Iterator[tuple[str, CheckCase]]:
    """Named after the fused operator that each exercises. Later ones may rely on earlier ones."""
    match spec:
        case op_specs.Norm():
            yield "rms_norm", partial(_norm, spec)
        case op_specs.Mlp():
            yield from ((name, partial(_mlp, spec)) for name in ("swiglu", "nz_weights"))
        case op_specs.Heads():
            yield "rotary", partial(_rotary, spec)
            yield from (
                (name, partial(_attention, spec)) for name in ("cache_write", "attention", "attention_by_sequence")
            )
        case op_specs.Latent():
            yield "rotary", partial(_lone_rotary, spec.heads, spec.rotary_size, spec.rotary_size)
            yield "latent_attention", partial(_latent, spec)
        case op_specs.Index():
            yield "rotary", partial(_lone_rotary, spec.heads, spec.size, spec.rotary_size)
            yield "indexer", partial(_indexer, spec)
        case op_specs.DeltaRule():
            yield "delta_rule", partial(_delta, spec)
        case op_specs.Mixture():
            yield "route", partial(_route, spec)
            yield "swiglu", partial(_mlp, op_specs.Mlp(spec.hidden_size, spec.width))
            yield from ((name, partial(_experts, spec, 0)) for name in ("experts", "nz_weights"))
            if spec.has_remote_experts:
                yield "remote_experts", partial(_experts, spec, 9)
            if any(spec.schemes):
                yield "integer_experts", partial(_experts, spec, 9 * spec.has_remote_experts, schemes=spec.schemes)
        case op_specs.IntegerProduct():
            yield "integer_linear", partial(_integer_linear, spec)
        case op_specs.Sample():
            yield "sample", partial(_sample, spec)


def _norm(spec: op_specs.Norm, bench: Bench) -> list[Tensor]:
    backend, x, residual, weight = bench.backend, *bench.random(2, 5, spec.size), bench.random(spec.size)
    added = bench.once(lambda: torch.cat(backend.add_rms_norm(x, residual, weight, 1e-6)))
    return [added, backend.rms_norm(x.view(1, 5, -1), weight, 0.5)[0]]


def _mlp(spec: op_specs.Mlp, bench: Bench) -> list[Tensor]:
    backend, x, weight = (
        bench.backend,
        bench.random(5, spec.hidden_size),
        bench.weights(2 * min(spec.width, 512), spec.hidden_size),
    )
    wide = bench.random(5, 2 * spec.width)
    return [bench.once(lambda: backend.swiglu(backend.linear(x, weight, None))), backend.swiglu(wide)]


def _integer_linear(spec: op_specs.IntegerProduct, bench: Bench) -> list[Tensor]:
    rows = min(spec.rows, 512 + spec.rows % 64)
    weight, bias = bench.weights(rows, spec.columns, scheme=spec.scheme), bench.random(rows)
    linear, (one, many) = bench.backend.linear, bench.random(20, spec.columns).split([1, 19])
    return [bench.once(lambda: linear(one, weight, bias)), linear(many, weight, None)]


def _lone_rotary(heads: int, size: int, rotary_size: int, bench: Bench) -> list[Tensor]:
    x, table = bench.random(2, heads, size + 32)[..., 32:], bench.angles(2 * bench.page_size, rotary_size)
    return [bench.run(partial(bench.backend.rotary, x, table), bench.steps[-1])]


def _rotary(spec: op_specs.Heads, bench: Bench) -> list[Tensor]:
    return _attention(spec, bench, steps=bench.steps[:1])


def _attention(spec: op_specs.Heads, bench: Bench, steps: list[Spans] | None = None) -> list[Tensor]:
    backend, cache = bench.backend, KeyValueCache(spec.kv_heads, spec.size)
    backend.allocate_pages([cache], 4, bench.page_size)
    table, counts = bench.angles(2 * bench.page_size, spec.rotary_size), [spec.heads, spec.kv_heads, spec.kv_heads]

    def attend(qkv: Tensor, batch: Batch) -> Tensor:
        query, key, value = qkv.split_with_sizes(counts, 1)
        query = backend.rotary_and_cache(query, key, value, table, cache, batch)
        return backend.attention(query, cache, batch, spec.size**-0.5)

    return [
        bench.run(partial(attend, bench.random(_tokens(s), sum(counts), spec.size)), s) for s in steps or bench.steps
    ]


def _latent(spec: op_specs.Latent, bench: Bench) -> list[Tensor]:
    backend, sizes = bench.backend, [spec.rank, spec.rotary_size]
    cache = RowCache(sum(sizes), spec.rotary_size)
    length = 2 * (spec.top_k or 0) + 3
    long_pages = -(-length // bench.page_size)
    backend.allocate_pages([cache], max(4, long_pages), bench.page_size)

    def attend(rows: Tensor, queries: Tensor, selected: Tensor | None, batch: Batch) -> Tensor:
        backend.cache_rows(rows.split_with_sizes(sizes, 1), cache, batch)
        query, rotary_query = queries.split_with_sizes(sizes, 2)
        return backend.latent_attention(query, rotary_query, cache, batch, cache.size**-0.5, selected)

    def step(spans: Spans, pages_each: int, stride: int) -> Tensor:
        selected, tokens = None, _tokens(spans)
        if spec.top_k:
            wanted = stride * torch.arange(spec.top_k, dtype=torch.int32, device=backend.device).expand(tokens, -1)
            selected = wanted.masked_fill(wanted > bench.batch(spans, pages_each).positions[:, None], -1)
        inputs = bench.random(tokens, cache.size), bench.random(tokens, spec.heads, cache.size), selected
        return bench.run(partial(attend, *inputs), spans, pages_each)

    results = [step(spans, 2, 1) for spans in bench.steps]
    if spec.top_k:  # only a token that sees more than that leaves some out: here, every other one
        earlier = bench.random(length, cache.size).split_with_sizes(sizes, 1)
        backend.cache_rows(earlier, cache, bench.batch([(0, length)], long_pages))
        results += [step([(length - new, new)], long_pages, 2) for new in (3, 1)]
    return results


def _indexer(spec: op_specs.Index, bench: Bench) -> list[Tensor]:
    """Gives the sorted scores of the chosen tokens, since near ties may fall either way."""
    backend, cache, length = bench.backend, RowCache(spec.size), 2 * spec.top_k + 3
    pages, keys, results = -(-length // bench.page_size), bench.random(length, spec.size), []
    backend.allocate_pages([cache], pages, bench.page_size)
    backend.cache_rows([keys], cache, bench.batch([(0, length)], pages))
    for spans in ([(0, 3)], [(length - 3, 3)], [(length - 1, 1)]):
        query, weights = bench.random(_tokens(spans), spec.heads, spec.size), bench.random(_tokens(spans), spec.heads)
        select = partial(backend.select_tokens, query, weights, cache, count=spec.top_k)
        chosen = bench.run(select, spans, pages).cpu().long()
        scores = (weights.cpu().float()[:, None] @ (query.cpu().float() @ keys.cpu().float().T).relu())[:, 0]
        results.append(scores.gather(1, chosen.clamp(min=0)).masked_fill(chosen < 0, 0).sort().values)
    return results


def _delta(spec: op_specs.DeltaRule, bench: Bench) -> list[Tensor]:
    """Some heads forget far faster than the chunk kernel's documentation allows, as the real model's do."""
    backend, cache = bench.backend, StateCache((spec.heads, spec.key_size, spec.size))
    for pool in backend.allocate_states([cache], 6):
        pool.zero_()
    constants = [x.to(backend.device) for x in (torch.zeros(spec.heads), torch.logspace(1, -2, spec.heads))]
    results = []
    for spans in [*bench.steps, [(7, 1), (bench.page_size + 8, 1)]]:
        tokens = _tokens(spans)
        query, key = bench.random(2, tokens, spec.key_heads, spec.key_size)
        strength, time_step = bench.random(2, tokens, spec.heads)
        gates = DeltaGates(strength, time_step, constants[0], constants[1])
        value = bench.random(tokens, spec.heads, spec.size)
        results.append(bench.run(partial(backend.delta_rule, query, key, value, gates, cache), spans))

    def with_drafts(batch: Batch) -> Tensor:
        return backend.delta_rule(query, key, value, gates, cache, replace(batch, query_len=2))

    results.append(
        bench.run(with_drafts, [(8, 1), (9, 1)])
    )  # a token and its draft; then each goes on from its own slot
    return [*results, bench.run(partial(backend.delta_rule, query, key, value, gates, cache), [(9, 1), (10, 1)])]


def _route(spec: op_specs.Mixture, bench: Bench) -> list[Tensor]:
    """Each token's logits are distinct and exact in 16 bits, so rounding cannot change its choice."""
    backend, rule, tokens = bench.backend, spec.rule, 16
    rows = rule.experts + rule.has_shared_gate
    logits = (2 - torch.rand(rows, tokens, generator=bench.chance).argsort(dim=0) / 4).clamp(min=-60)
    bias = (torch.rand(rule.experts, generator=bench.chance) / 4).to(backend.device) if rule.sigmoid else None
    router, x = ExpertRouter(rule, bench.matrix(logits.contiguous()), bias), bench.put(torch.eye(tokens))

    def dense(batch: Batch) -> Tensor:
        ids, weights = backend.route(x, router, batch)
        return weights.new_zeros(tokens, rule.experts + rule.shared).scatter(1, ids.long(), weights)

    return [bench.run(dense, [(0, 1)] * tokens)]


def _experts(
    spec: op_specs.Mixture, remote: int, bench: Bench, schemes: Sequence[Scheme | None] = (None, None)
) -> list[Tensor]:
    """With `remote` other experts, some tokens have none here, and the last step has none at all."""
    backend, hidden, first, total = bench.backend, spec.hidden_size, remote // 2, _EXPERTS + remote
    gate_up = bench.weights(_EXPERTS, 2 * spec.width, hidden, scheme=schemes[0])
    down = bench.weights(_EXPERTS, hidden, spec.width, scheme=schemes[1])
    experts, results = Experts(gate_up, down, first, total), []
    for spans, among in (([(0, 19)], total), ([(0, 1)] * 2, total), ([(0, 1)], first or total)):
        ids = torch.rand(_tokens(spans), among, generator=bench.chance).topk(_CHOICES).indices.int().to(backend.device)
        x, weights = bench.random(len(ids), hidden), bench.random(*ids.shape).float()
        results.append(bench.run(partial(backend.experts, x, ids, weights, experts, x), spans))
    return results


def _sample(spec: op_specs.Sample, bench: Bench) -> list[Tensor]:
    backend, results = bench.backend, []
    for temperature, top_k, top_p in itertools.product((0, 1), (0, 20), (1, 0.8)):
        logits = (8 * torch.randn(2, spec.vocabulary, generator=bench.chance)).to(backend.device)
        floats = torch.tensor([[temperature] * 2, [top_p] * 2, [0.0] * 2], device=backend.device)
        ints = torch.tensor([[top_k] * 2, [-7, 2**31 - 1], [3, -(2**31)], [1, 9]], device=backend.device).int()
        hints = not temperature, bool(top_k or top_p < 1), top_k
        params = SamplingBatch(floats[0], floats[1], floats[2], ints[0], ints[1:3], ints[3], *hints)
        bench.timed.append(draw := partial(backend.sample, logits, params, 100))
        results.append(draw()[:, None] == torch.arange(spec.vocabulary, device=backend.device))
    return results


def _tokens(spans: Spans) -> int:
    return sum(new for _, new in spans)
