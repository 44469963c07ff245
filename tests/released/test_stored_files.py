"""What a release stored opens whole, and what is written today still has all its fields."""

import json
import shutil

import pytest

from tests.released import formats, models
from tests.released.facts import assert_kept, read, shape


@pytest.mark.parametrize("scheme", formats.SCHEMES)
def test_a_quantised_checkpoint_gives_its_log_probabilities(release, scheme):
    logprobs, outputs = formats.generated(release / scheme)
    # Another CPU may round an input to the next integer. The two schemes differ by up to 2.
    assert logprobs == pytest.approx(json.loads((release / f"{scheme}.logprobs.json").read_text()), abs=0.05)
    assert_kept(read(release, "outputs"), outputs)


@pytest.mark.parametrize("scheme", formats.SCHEMES)
def test_quantize_writes_the_same_files_and_description(release, scheme, tmp_path):
    def describe(folder):
        config = json.loads((folder / "config.json").read_text())
        ours = {key: config[key] for key in ("quantization_config", "ascend_ray")}
        return shape(ours, "", literal=("format", "quant_method", "strategy")) | {
            "files": [each.name for each in folder.iterdir()]
        }

    formats.quantize(models.generator(tmp_path / "model"), scheme, tmp_path / scheme)
    assert_kept(describe(release / scheme), describe(tmp_path / scheme))


def test_a_batch_resumes(release, tmp_path):
    target = shutil.copy(release / "batch-output.jsonl", tmp_path / "output.jsonl")
    stored = target.read_bytes()
    formats.run_batch(release, release / "batch-input.jsonl", target)

    assert target.read_bytes().startswith(stored)
    then, now = (list(map(json.loads, part.splitlines())) for part in (stored, target.read_bytes()[len(stored) :]))
    assert sorted(row["line"] for row in then + now) == list(range(1, 2 * len(then) + 1))
    by_line = {row["line"]: row for row in now}
    for row in then:
        assert_kept(*(shape(each, "", literal=("code", "object")) for each in (row, by_line[row["line"] + len(then)])))


@pytest.mark.parametrize(
    "write", [formats.plan, formats.plan_with_pools, formats.doctor], ids=lambda each: each.__name__
)
def test_json_has_every_field(release, write):
    then, now = json.loads((release / f"{write.__name__}.json").read_text()), json.loads(write(release))
    # Which variables are set depends on the machine.
    assert_kept(
        *(
            shape(each | ({"variables": type(each["variables"])()} if "variables" in each else {}), "")
            for each in (then, now)
        )
    )
