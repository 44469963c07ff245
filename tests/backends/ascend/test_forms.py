"""Single forms against the portable operator, where a card's hidden state or a stranger's page could reach them."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from ascend_ray.backends import emulator
from ascend_ray.backends.ascend.backend import AscendBackend
from ascend_ray.backends.ascend.card import open_card
from ascend_ray.backends.ascend.checks.bench import Bench
from ascend_ray.backends.ascend.checks.compare import relative_error
from ascend_ray.backends.ascend.operators import products
from ascend_ray.backends.ascend.operators.attention import ATTENTION, CacheShape
from ascend_ray.backends.emulator.kernels import rotary
from ascend_ray.backends.operands import KeyValueCache, RowCache
from ascend_ray.backends.portable import PortableBackend
from ascend_ray.backends.portable.integers import whole_values
from ascend_ray.checkpoint.schemes import Scheme

PAGE = 128


def on_both(backend, case):
    benches = (
        Bench(backend, torch.float16, PAGE, True),
        Bench(PortableBackend(torch.float32), torch.float16, PAGE, False),
    )
    return max(relative_error(*pair) for pair in zip(*map(case, benches), strict=True))


def test_atbs_rotary_operator_keeps_its_first_table(monkeypatch):
    monkeypatch.setattr(rotary, "first_table", [])
    card, turned = open_card("emulated-310p"), []
    bench = Bench(AscendBackend(card, torch.float16), torch.float16, PAGE, False)
    x, positions = bench.random(1, 64), bench.batch([(1, 1)]).positions
    for _ in range(2):
        turned.append(x.clone())
        emulator.install("310p")._npu_rotary_embedding(positions, turned[-1], x.clone(), 64, bench.angles(2, 64), True)
    assert torch.equal(*(each.cpu() for each in turned))


@pytest.mark.parametrize(("size", "width"), [(128, 128), (256, 64), (96, 96)])
def test_each_rotary_table_is_heeded_and_the_inputs_are_left_alone(device, size, width):
    def case(bench):
        cache, (query, key) = KeyValueCache(2, size), bench.random(2, 1, 2, size)
        bench.backend.allocate_pages([cache], 2, 64)
        turn = partial(bench.backend.rotary_and_cache, query, key, key)
        return [
            *(turn(bench.angles(rows, width), cache, bench.batch([(rows - 1, 1)], 1)) for rows in (9, 60)),
            query,
            key,
        ]

    assert on_both(AscendBackend(open_card(device), torch.float16), case) < 0.01


@pytest.mark.parametrize("form", ["window_attention", "window_attention_by_sequence"])
@pytest.mark.parametrize("window", [1, 21, 128, 129, 300])
def test_a_window_never_touches_the_pages_behind_it(form, window):
    backend = AscendBackend(open_card("emulated-a2"), torch.float16, {"window_attention"} - {form})
    assert backend.forms.choose(ATTENTION, CacheShape(128, window)).name == form

    def case(bench):
        chance, cache, results = random.Random(window), KeyValueCache(1, 128, window), []
        bench.backend.allocate_pages([cache], 16, PAGE)
        for stored in (cache.keys, cache.values):
            stored.copy_(bench.random(*stored.shape))
            stored[15] = torch.nan
        for counts in [(1, 1, 1)] * 6 + [(1, 130, 2), (5, 5, 1), (1, 1, 128)] * 2:
            edges = [0, 127, 128, window - 1, window + 126, window + 127, 640, chance.randrange(640)]
            spans = [(min(chance.choice(edges), 640 - count), count) for count in counts]
            pages = torch.arange(15).view(3, 5)
            for row, (cached, count) in zip(pages, spans, strict=True):
                row[: max(0, cached + 1 - window) // PAGE] = row[-(-(cached + count) // PAGE) :] = 15
            attend = partial(bench.backend.attention, bench.random(sum(counts), 2, 128), cache, scale=0.3)
            results.append(bench.run(attend, spans, pages))
        return results

    assert on_both(backend, case) < 0.01


def test_one_graph_gives_full_and_windowed_layers_their_own_lengths():
    def case(bench):
        caches, query = [KeyValueCache(1, 128, window) for window in (None, 9, 200)], bench.random(2, 2, 128)
        bench.backend.allocate_pages(caches, 8, PAGE)
        for stored in (each for cache in caches for each in (cache.keys, cache.values)):
            stored.copy_(bench.random(*stored.shape))

        def layers(batch):
            return torch.cat([bench.backend.attention(query, cache, replace(batch), 0.3) for cache in caches])

        return [bench.run(layers, [(400, 1), (140, 1)], 4)]

    assert on_both(AscendBackend(open_card("emulated-a2"), torch.float16), case) < 0.01


def test_chunks_that_share_more_pages_than_the_cache_has_take_several_calls():
    def case(bench):
        cache = KeyValueCache(1, 64)
        bench.backend.allocate_pages([cache], 7, PAGE)
        for stored in (cache.keys, cache.values):
            stored.copy_(bench.random(*stored.shape))
        attend = partial(bench.backend.attention, bench.random(15, 2, 64), cache, scale=0.3)
        return [bench.run(attend, [(2 * PAGE, 3)] * 5, torch.tensor([[0, 1, own] for own in range(2, 7)]))]

    assert on_both(AscendBackend(open_card("emulated-a2"), torch.float16, {"attention"}), case) < 0.01


def test_latent_attention_cuts_chunks_into_runs_that_the_operator_takes():
    def case(bench):
        backend, cache, spans = bench.backend, RowCache(576, 64), [(0, 16), (120, 17), (5, 1), (0, 40)]
        backend.allocate_pages([cache], 8, PAGE)
        backend.cache_rows(bench.random(8 * PAGE, 576).split([512, 64], 1), cache, bench.batch([(0, 8 * PAGE)], 8))
        queries = bench.random(74, 2, 576).split([512, 64], 2)
        return [backend.latent_attention(*queries, cache, bench.batch(spans), 0.04, None)]

    assert on_both(AscendBackend(open_card("emulated-a2"), torch.float16), case) < 0.01


@pytest.mark.parametrize("columns", [64, 7])
def test_four_bit_weights_are_packed_as_the_vendor_packs_them(columns):
    backend = AscendBackend(open_card("emulated-a2"), torch.float16)
    matrix = backend.new_matrix(16, columns, scheme=Scheme(4, 0, "float"))
    matrix.data.copy_(torch.randint(-128, 128, matrix.data.shape, generator=torch.Generator().manual_seed(0)))
    theirs = backend.ops.npu_convert_weight_to_int4pack(whole_values(matrix).T.int().contiguous())
    assert torch.equal(products._by_column(backend, matrix).cpu(), theirs.cpu())


def test_what_is_made_once_a_step_is_made_anew_for_each_graph():
    backend = AscendBackend(open_card("emulated-a2"), torch.float16)
    source = torch.zeros(2, dtype=torch.int32, device=backend.device)

    def step():
        return (backend.once_a_step("wide", source, torch.Tensor.long) + 1,)

    step()
    graphs = [backend.capture(step) for _ in range(2)]
    source.fill_(4)
    assert graphs[1].replay()[0].tolist() == [5, 5]
