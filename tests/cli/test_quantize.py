import itertools
import json
import re

import pytest
import torch

from ascend_ray.cli.main import main
from ascend_ray.quantize import writer
from tests.checkpoint.test_quantised import PROMPTS, SHORT, assert_close_to_twin
from tests.support import quantised
from tests.support.checkpoints import with_tensors
from tests.support.harness import Harness, reference_logprobs, reference_model


def quantize(source, target, *flags):
    return main(["quantize", str(source), "--output", str(target), *map(str, flags)])


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
@pytest.mark.parametrize("name", ["qwen2", "qwen3-next", "deepseek-v3", "mixtral"])
def test_the_library_reads_what_we_write_as_we_do(even, tmp_path, monkeypatch, name, scheme):
    monkeypatch.setattr(writer, "SHARD_BYTES", 100_000)
    assert quantize(even(name), tmp_path / "out", "--scheme", scheme, "--no-measure-loss") == 0
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    assert json.loads((tmp_path / "out/config.json").read_text())["ascend_ray"]["format_version"] == 1
    twin = quantised.twin_of(tmp_path / "out", even(name), tmp_path / "floats")
    assert_close_to_twin(twin, Harness(twin.folder).generate(PROMPTS, **SHORT))

    originals = quantised.all_tensors(even(name))
    errors = [(each - originals[key]).norm() / each.norm() for key, each in quantised.all_tensors(twin.floats).items()]
    assert 0 < max(errors) < {"w8a8": 0.01, "w4a8": 0.1}[scheme]


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5-moe", "granite-moe", "deepseek-v3.2", "pangu"])
def test_quantising_while_loading_gives_the_same_model(tiny, smol, tmp_path, name):
    assert quantize(tiny(name), tmp_path, "--no-measure-loss", "--tokenizer", smol) == 0
    stored, loaded = Harness(tmp_path), Harness(tiny(name), quantization="w8a8")
    assert stored.info.dtype == "float32, W8A8"
    assert stored.generate(PROMPTS, **SHORT) == loaded.generate(PROMPTS, **SHORT)


def written_experts(source, target):
    """The modules of the experts in a quantised copy, which must all be integers."""
    assert quantize(source, target, "--no-measure-loss") == 0
    tensors = quantised.all_tensors(target)
    modules = {name.rpartition(".")[0] for name in tensors if ".experts." in name}
    assert {tensors[f"{each}.weight"].dtype for each in modules} == {torch.int8}
    assert all(f"{each}.weight_scale" in tensors for each in modules)
    return modules


def test_mixtrals_experts_keep_their_own_names(tiny, tmp_path):
    stored = {name.removesuffix(".weight") for name in quantised.all_tensors(tiny("mixtral")) if ".experts." in name}
    assert {name.rpartition(".")[2] for name in stored} == {"w1", "w2", "w3"}
    assert written_experts(tiny("mixtral"), tmp_path) == stored
    assert Harness(tmp_path).generate(PROMPTS, **SHORT) == Harness(tiny("mixtral"), quantization="w8a8").generate(
        PROMPTS, **SHORT
    )


@pytest.mark.parametrize(("name", "layers", "experts"), [("qwen3-moe", (1, 3), 13), ("mixtral", (0, 1), 7)])
def test_fused_experts_are_written_one_by_one(tiny, tmp_path, name, layers, experts):
    def as_in_memory(tensors):
        tensors.clear()
        tensors.update({key: each.clone() for key, each in reference_model(tiny(name)).state_dict().items()})
        assert tensors["model.layers.1.mlp.experts.gate_up_proj"].dim() == 3

    fused = with_tensors(tiny(name), tmp_path / "fused", as_in_memory)
    assert written_experts(fused, tmp_path / "out") == {
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj"
        for layer, expert, part in itertools.product(layers, range(experts), ("gate", "up", "down"))
    }
    stored, loaded = Harness(tmp_path / "out"), Harness(tiny(name), quantization="w8a8")
    assert stored.generate(PROMPTS, **SHORT) == loaded.generate(PROMPTS, **SHORT)


def test_a_real_model_loses_little_and_transformers_runs_it(smol, tmp_path, capsys):
    assert quantize(smol, tmp_path) == 0
    report = capsys.readouterr().out
    assert float(re.search(r"which is (\S+) of", report)[1]) < 0.7
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", report).groups())
    assert 0 < abs(after - before) < 0.05

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    logprobs = reference_logprobs(tmp_path, tokenizer.encode("The capital city of France is called").ids)
    assert tokenizer.decode([logprobs[-1].argmax()]) == " Paris"


def test_a_failure_leaves_nothing_behind(even, tmp_path, capsys):
    name = "model.layers.1.mlp.up_proj.weight"
    broken = with_tensors(even("qwen2"), tmp_path / "broken", lambda tensors: tensors[name][0].fill_(torch.inf))
    assert quantize(broken, tmp_path / "out") != 0
    assert "up_proj has weights that are not finite" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [broken]


def test_mistakes_are_named(even, tmp_path, capsys):
    source, done = even("qwen2"), tmp_path / "done"
    assert quantize(source, done, "--no-measure-loss") == 0
    for arguments, message in [
        ((source, source), "already exists"),
        ((done, tmp_path / "twice"), "already quantised"),
        ((source, tmp_path / "new", "--scheme", "w2"), "w4a8, w8a8"),
        ((source, tmp_path / "new", "--sample-text", tmp_path / "none.txt"), "cannot read"),
    ]:
        assert quantize(*arguments) != 0
        assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [done]
