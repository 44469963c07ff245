"""An owner writes a report, and we replay it."""

import json

import pytest

from ascend_ray.backends import emulator
from ascend_ray.cli import doctor
from ascend_ray.errors import UserError
from tests.backends.ascend.test_self_check import reversed_result

FLAGS = ["--device", "emulated-a2", "--max-model-len", "300", "--max-num-seqs", "5", "--max-num-batched-tokens", "40"]


def test_a_report_replays_with_its_shapes_and_seed(model, tmp_path, monkeypatch, capfd):
    path, torch_npu = tmp_path / "report.json", emulator.install("a2")
    monkeypatch.setattr("ascend_ray.rank.startup.doctor.try_collective", lambda settings: None)

    def replay(*flags):
        capfd.readouterr()
        return doctor.run(["--replay", str(path), *flags]), capfd.readouterr().out

    with monkeypatch.context() as card:
        card.setattr(torch_npu, "npu_swiglu", reversed_result(torch_npu.npu_swiglu))
        assert doctor.run([str(model("qwen3")), *FLAGS, "--strict-operators", "--report", str(path)]) == 1
        status, text = replay("--json")
    saved, checks = json.loads(path.read_text()), json.loads(text)["checks"]
    assert saved["self_check"]["plan"]["reach"].items() >= {"context": 300, "sequences": 5, "tokens": 40}.items()
    [failed] = [result["check"] for result in saved["self_check"]["results"] if result["problem"]]
    assert (failed["calls"], failed["spec"]) == (["npu_swiglu"], {"kind": "Mlp", "hidden_size": 256, "width": 128})
    assert status == 1 and len(checks) > 10
    assert [each["emulated"]["error"] for each in checks] == [each["reported"]["error"] for each in checks]

    status, text = replay()
    assert status == 0 and "swiglu, in the case 'mlp'" in text and "1 failed there, and 0 on the emulator" in text

    for old, new, problem in [('"case": "mlp"', '"case": "new"', "no case 'new'"), ('"seed": 0', '"seed": -1', "seed")]:
        path.write_text(json.dumps(saved).replace(old, new))
        with pytest.raises(UserError, match=problem):
            replay()
