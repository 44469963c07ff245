"""The sampler against transformers' logits processors, and against the distribution it should draw from."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from ascend_ray.backends.cpu import CpuBackend, available_isas
from ascend_ray.layers.shares import Share
from ascend_ray.protocol.requests import Sampling
from ascend_ray.protocol.steps import NewRequest
from ascend_ray.rank.sampling.sampler import Sampler
from ascend_ray.rank.sampling.split_vocabulary import SplitVocabulary
from tests.support.checkpoints import with_tensors
from tests.support.harness import Harness, faulty_cache, reference_logprobs, reference_model

DRAWS = 20_000


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 7}, [TopKLogitsWarper(7)]),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.1}, [MinPLogitsWarper(0.1)]),
        (
            {"min_p": 0.02, "top_k": 12, "top_p": 0.9},
            [MinPLogitsWarper(0.02), TopKLogitsWarper(12), TopPLogitsWarper(0.9)],
        ),
    ],
)
@pytest.mark.parametrize("varied", ["position", "seed", "choice"])
def test_draws_follow_the_distribution(options, warpers, varied):
    logits = torch.randn(1, 41, generator=torch.Generator().manual_seed(1))
    scores = logits / 0.8
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0] * DRAWS

    backend = CpuBackend(torch.float32, 2, available_isas()[0])
    sampler = Sampler(backend, SplitVocabulary(backend, Share.all(41)), DRAWS)
    for req_index in range(DRAWS):
        sampling = Sampling(max_tokens=1, temperature=0.8, seed=req_index * (varied == "seed"), **options)
        sampler.add(NewRequest(req_index, [0], 1, 0, 1, sampling, choice=req_index * (varied == "choice")))
    req_indices = np.arange(DRAWS, dtype=np.int32)
    tokens, _ = sampler.finish(
        sampler.start(logits.repeat(DRAWS, 1), req_indices, req_indices * (varied == "position"))
    )

    seen, possible = torch.bincount(torch.tensor(tokens), minlength=41), expected > 0
    assert torch.equal(seen > 0, possible)
    chi_squared = ((seen - expected) ** 2 / expected)[possible].sum()
    assert torch.special.gammaincc((possible.sum() - 1) / 2, chi_squared / 2) > 1e-3


@pytest.mark.parametrize("pages", [None, 9], ids=["undisturbed", "preempted"])
def test_bias_and_penalties_follow_their_definitions(tiny, pages):
    folder, bias = tiny("qwen3"), {5: 6.0, 6: 5.0, 20: 4.0, 7: -100.0}
    engine = Harness(folder, num_gpu_blocks_override=pages)
    penalties = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.3}
    results = engine.generate(
        [[20, 21, 22], [5] * 9, list(range(100, 170))], max_tokens=60, logit_bias=bias, **penalties
    )
    assert bool(engine.preemptions) == bool(pages)

    for result in results:
        tokens = result.prompt + result.token_ids
        with torch.no_grad():
            all_logits = reference_model(folder)(torch.tensor([tokens])).logits[0]
        for position in range(len(result.prompt), len(tokens)):
            logits = all_logits[position - 1].clone()
            logits[list(bias)] += torch.tensor(list(bias.values()))
            logits = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens[:position]]), logits[None])[0]
            for token, count in Counter(tokens[len(result.prompt) : position]).items():
                logits[token] -= 0.7 + 0.4 * count
            assert tokens[position] == logits.argmax()


def test_logprobs_are_the_models_own_whatever_the_bias(tiny):
    [result] = Harness(tiny("qwen3")).generate([[1, 2]], max_tokens=1, temperature=0.5, logit_bias={9: 100}, logprobs=2)
    expected = reference_logprobs(tiny("qwen3"), [1, 2])[-1]
    assert result.token_ids == [9]
    assert result.scores[0].logprob == pytest.approx(expected[9].item(), abs=1e-4)
    assert result.scores[0].rank == (expected >= expected[9]).sum()
    assert result.scores[0].top_ids == expected.topk(2).indices.tolist()


def test_min_tokens_holds_the_stop_token_back(tiny):
    options = {"max_tokens": 20, "logit_bias": {9: 100}, "stop_token_ids": frozenset([9]), "frequency_penalty": 1}
    results = Harness(tiny("qwen3")).generate([[1]] * 2, [Sampling(**options, min_tokens=n) for n in (0, 5)])
    assert [(result.token_ids.index(9), result.finish_reason) for result in results] == [(0, "stop"), (5, "stop")]


def test_both_back_ends_draw_the_same_tokens(tiny):
    options = {"max_tokens": 30, "temperature": 1.2, "top_p": 0.95, "seed": 7}
    runs = [Harness(tiny("qwen2"), device=device).generate([[4, 5]], **options) for device in ("cpu", "portable")]
    assert runs[0] == runs[1]


@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_logits_that_are_not_finite_fail_only_their_request(tiny, tmp_path, device):
    folder = with_tensors(tiny("qwen3"), tmp_path, lambda t: t["model.embed_tokens.weight"][666].fill_(torch.nan))
    engine, options = Harness(folder, device=device), {"max_tokens": 20, "logit_bias": {666: -100}}
    [before] = engine.generate([[1, 2, 3]], **options)
    broken, beside = engine.generate([[1, 666] * 7, [1, 2, 3]], **options)
    [after] = engine.generate([[1, 2, 3]], **options)  # in the pages that held NaN
    assert (broken.finish_reason, broken.token_ids) == ("error", [])
    assert before == beside == after


@pytest.mark.parametrize("name", ["qwen3", "qwen3-next", "qwen2-window"])
def test_a_passing_fault_does_not_fail_the_retry(tiny, name):
    engine, prompt = Harness(tiny(name)), list(range(65))
    [expected] = Harness(tiny(name)).generate([prompt], max_tokens=4)
    with faulty_cache(engine.runner):
        assert engine.generate([prompt], max_tokens=4)[0].finish_reason == "error"
    assert engine.generate([prompt], max_tokens=4) == [expected]
