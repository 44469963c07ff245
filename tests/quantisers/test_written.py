"""Checkpoints that the real quantisers wrote, against what their own models compute."""

import sys
from pathlib import Path

import pytest
import torch

from ascend_ray.checkpoint.model_config import read_config
from ascend_ray.checkpoint.schemes import read_quantisation
from ascend_ray.errors import UserError
from ascend_ray.gateway.text.tokenizer import keep_transformers_off_npus
from tests.quantisers import reference, sources
from tests.rank.speculation.test_speculation import assert_head_is_right
from tests.support import drafts
from tests.support.group import ThreadGroup
from tests.support.harness import TOLERANCE, Harness

pytestmark = pytest.mark.quantisers

WRITTEN = Path(sys.prefix, "quantised")  # by `make test-quantisers`
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 16}
FLAGS = {"modelslim": "ascend", "compressed": "compressed-tensors", "gptq": "gptq", "awq": "awq", "fp8": "fp8"}

# What each must be found to hold.
SCHEMES = {
    "modelslim-w8a8": ["W8A8 static"],
    "modelslim-w8a8-dynamic": ["W8A8"],
    "modelslim-w8a8-groups": ["W8A8 in groups of 32"],
    "modelslim-w8a8-mix": ["W8A8"],
    "modelslim-w8a16": ["W8A16"],
    "modelslim-w8a16-asymmetric": ["W8A16 asymmetric"],
    "modelslim-w4a8-bfloat16": ["W4A8", "W8A8 static"],
    "modelslim-w4a8-quarot": ["W4A8", "W8A8", "W8A8 static"],
    "modelslim-fp8": [],
    "modelslim-mxfp8": [],
    "modelslim-v0-w8a8": ["W8A8 static"],
    "modelslim-v0-w8a8-mixed": ["W8A8", "W8A8 static"],
    "modelslim-v0-w8a8-mix": ["W8A8"],
    "modelslim-v0-w8a8s": ["W8A8 static"],
    "modelslim-v0-w8a16-groups": ["W8A16 asymmetric in groups of 32"],
    "modelslim-v0-w4a16": ["W4A16"],
    "modelslim-v0-w4a16-groups": ["W4A16 asymmetric in groups of 32"],
    "modelslim-v0-w4a16-unversioned": ["W4A16 in groups of 32"],
    "modelslim-v0-w4a8": ["W4A8 in groups of 32"],
    "modelslim-v0-w4a8-unversioned": ["W4A8 in groups of 32"],
    "compressed-w8a8": ["W8A8"],
    "compressed-w8a8-static": ["W8A8 static"],
    "compressed-w8a16-asymmetric": ["W8A16 asymmetric"],
    "compressed-w4a8-mixed": ["W4A8 in groups of 32", "W8A8"],
    "compressed-w4a16": ["W4A16 in groups of 32"],
    "compressed-w4a16-gptq": ["W4A16 in groups of 32"],
    "compressed-w4a16-awq": ["W4A16 asymmetric in groups of 32"],
    "compressed-fp8": [],
    "compressed-fp8-dynamic": [],
    "compressed-fp8-block": [],
    "compressed-mxfp8": [],
    "gptq-w4": ["W4A16 in groups of 32"],
    "gptq-w4-asymmetric": ["W4A16 asymmetric in groups of 32"],
    "gptq-w8": ["W8A16"],
    "awq": ["W4A16 asymmetric in groups of 32"],
    "fp8": [],
}
REFUSED = {
    "modelslim-online-quarot": "needs online QuaRot",
    "modelslim-w4a4": "has the scheme W4A4_MXFP4",
    "modelslim-c8": "its cache is quantised",
    "compressed-nvfp4": "its weights are float4",
}
SPARSE = [
    *("modelslim-w8a8-dynamic", "modelslim-w4a8-quarot", "modelslim-v0-w4a16-groups", "modelslim-v0-w4a8"),
    *("compressed-w4a8-mixed", "compressed-fp8-block", "gptq-w4", "awq"),
]
# One for each way to compute. The layouts of the files are the same to every back end.
COMPUTED = [
    *("modelslim-w8a8", "modelslim-w8a8-dynamic", "modelslim-w8a8-groups", "modelslim-w8a16-asymmetric"),
    *("modelslim-w4a8-quarot", "modelslim-v0-w8a16-groups", "modelslim-v0-w4a16", "modelslim-v0-w4a8"),
    *("compressed-w8a8-static", "compressed-fp8-block", "awq"),
]


@pytest.fixture(scope="module", autouse=True)
def reference_on_the_cpu():
    keep_transformers_off_npus()


def gaps(name, engine):
    """[prompts, scores]: ours, and those of the quantiser's model in 16 bits, from that model in float32."""
    expected = torch.load(WRITTEN / name / reference.FILE)
    results = engine.generate(reference.PROMPTS.tolist(), max_tokens=1, logprobs=5, prompt_logprobs=5)
    scores = [result.prompt_scores + result.scores for result in results]
    tokens, ours = (
        torch.tensor([[getattr(each, part) for each in row] for row in scores]) for part in ("top_ids", "top_logprobs")
    )
    exact, rounded = (expected[kind].gather(2, tokens) for kind in ("exact", "rounded"))
    return (ours - exact).abs().flatten(1), (rounded - exact).abs().flatten(1)


def assert_same(name, engine):
    """Where inputs are rounded, a tie between two integers sets a few prompts apart."""
    differ = gaps(name, engine)[0].amax(1) > TOLERANCE
    assert differ.sum() <= (len(differ) // 4 if "A8" in str(SCHEMES[name]) else 0)


def assert_close(name, engine):
    ours, theirs = gaps(name, engine)
    assert ours.median() <= 2.5 * theirs.median()


def test_every_checkpoint_is_tried():
    assert {path.name for path in WRITTEN.iterdir()} == {
        *SCHEMES,
        *REFUSED,
        "modelslim-quarot",
        "modelslim-quarot-mtp",
        "sources",
    }


@pytest.mark.parametrize("name", SCHEMES)
def test_cpu(name):
    engine = Harness(WRITTEN / name, quantization=FLAGS[name.split("-")[0]], **SMALL)
    assert engine.info.dtype.split(", ")[1:] == SCHEMES[name]
    assert_same(name, engine)


@pytest.mark.parametrize("name", COMPUTED)
def test_portable(name):
    assert_same(name, Harness(WRITTEN / name, device="portable", **SMALL))


@pytest.mark.parametrize("name", SCHEMES)
def test_tensor_parallel(name):
    """Each rank finds a scale for its own part of a token, which is another rounding than the whole token's."""
    is_dynamic = any("A8" in each and "static" not in each for each in SCHEMES[name])
    with ThreadGroup(WRITTEN / name, tp=2, **SMALL) as group:
        (assert_close if is_dynamic else assert_same)(name, group)


@pytest.mark.parametrize("name", SPARSE)
def test_expert_parallel(name):
    with ThreadGroup(WRITTEN / name, dp=2, ep=True, **SMALL) as group:
        assert_same(name, group)


@pytest.mark.parametrize("name", COMPUTED)
@pytest.mark.parametrize("device", ["emulated-a2", "emulated-310p"])
def test_ascend(name, device):
    if device == "emulated-310p" and "W4" in str(SCHEMES[name]):
        with pytest.raises(UserError, match="a 310P has no operator for W4A"):
            Harness(WRITTEN / name, device=device, dtype="auto", **SMALL)
        return
    engine = Harness(WRITTEN / name, device=device, dtype="auto", **SMALL)
    assert engine.info.fallbacks == {}
    assert_close(name, engine)


@pytest.mark.parametrize(
    ("name", "layout"), [("awq", {"tp": 2}), ("modelslim-w4a8-quarot", {"tp": 2, "ep": True})], ids=str
)
def test_ascend_in_a_group(name, layout):
    with ThreadGroup(WRITTEN / name, device="emulated-a2", dtype="auto", **SMALL | layout) as group:
        assert group.info.fallbacks == {}
        assert_close(name, group)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_run_is_refused_from_its_json_files(name, tmp_path):
    for file in (WRITTEN / name).glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    with pytest.raises(UserError, match=REFUSED[name]):
        read_quantisation(tmp_path, read_config(tmp_path), None)


@pytest.mark.parametrize("own_embedding", [False, True])
def test_eagle3_guesses_as_it_would_before_quarot(tmp_path, monkeypatch, own_embedding):
    case = drafts.Eagle3(WRITTEN / "sources/qwen3", tmp_path, own_embedding=own_embedding)
    case.folder = WRITTEN / "modelslim-quarot"
    assert_head_is_right(case, case.folder, monkeypatch)


def test_mtp_guesses_as_it_would_before_quarot(tmp_path, monkeypatch):
    """The first guess. Later ones start from the head's own final norm, whose weights QuaRot has moved away."""
    case = sources.mtp(WRITTEN / "sources", tmp_path)
    case.folder = WRITTEN / "modelslim-quarot-mtp"
    assert_head_is_right(case, case.folder, monkeypatch, length=1)
