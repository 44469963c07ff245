"""Encoders, Whisper's layers and grammars on the Ascend back end."""

import pytest
import torch

from tests.backends.ascend.conftest import SIZES
from tests.models.test_pooling import PROMPTS, pooled, save
from tests.rank.features.test_grammars import SAMPLING, prepare, tokenizer  # noqa: F401
from tests.support import checkpoints
from tests.support.fleet import Fleet, finished
from tests.support.group import ThreadGroup
from tests.support.harness import Harness


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_embeddings(tmp_path, smol, device, model_type):
    folder, model = save(tmp_path, smol, model_type, "", **SIZES | {"pad_token_id": 1})
    with ThreadGroup(folder, device=device, dtype="float16", max_model_len=128, max_num_batched_tokens=128) as group:
        assert (group.info.backend, group.info.fallbacks) == ("ascend", {})
        for vector, prompt in zip(pooled(group, "mean")[0], PROMPTS, strict=True):
            assert (
                torch.cosine_similarity(vector, model(torch.tensor([prompt])).last_hidden_state[0].mean(0), 0) > 0.999
            )


def test_whisper(tmp_path, device):
    def shorten(tensors):
        name = "model.encoder.embed_positions.weight"
        tensors[name] = tensors[name][:40].clone()

    source = checkpoints.download("openai/whisper-tiny")
    folder = checkpoints.with_tensors(source, tmp_path, shorten, config=lambda own: own.update(max_source_positions=40))
    prompt, small = [50258, 50259, 50359], {"max_num_seqs": 1, "max_model_len": 8, "max_num_batched_tokens": 8}
    [ours] = Harness(folder, device=device, dtype="float16", **small).generate([prompt], max_tokens=2, logprobs=1)
    [expected] = Harness(folder, **small).generate([prompt], max_tokens=2, logprobs=1)
    assert ours.token_ids == expected.token_ids
    assert ours.scores[1].logprob == pytest.approx(expected.scores[1].logprob, abs=0.05)


def test_a_grammar(tmp_path, smol, device, tokenizer):  # noqa: F811
    folder, _ = save(tmp_path, smol, "qwen3", "ForCausalLM", **SIZES | checkpoints.WITH_TEXT)
    with Fleet() as fleet:
        fleet.add("both", folder, device=device, dtype="float16", max_model_len=128, max_num_seqs=2)
        results = fleet.begin(PROMPTS[:2], *prepare(fleet, tokenizer, {"choice": ["a red fox", "no"]}), **SAMPLING)
        assert {tokenizer.decode(each.token_ids[:-1]) for each in finished(results)} <= {"a red fox", "no"}
