"""`ascend-ray qualify`, as a user runs it."""

import json
import signal

import pytest

from ascend_ray.cli.flags import parse_settings
from ascend_ray.cli.main import main
from ascend_ray.config.server import ServerSettings
from ascend_ray.qualify.launch import as_flags, changed_settings
from tests.support.checkpoints import copy_with


@pytest.fixture
def qualify(tmp_path):
    def run(*flags, output="out"):
        handler = signal.getsignal(signal.SIGTERM)
        status = main(["qualify", *map(str, flags), "--quick", "--output", str(tmp_path / output)])
        signal.signal(signal.SIGTERM, handler)
        report = json.loads((tmp_path / output / "report.json").read_text())
        assert (report["format_version"], report["passed"]) == (1, status == 0)
        return report, {check["name"]: check["status"] for check in report["checks"]}

    return run


@pytest.mark.slow
def test_it_serves_a_model_and_every_step_that_can_run_passes(qualify, tiny, tmp_path):
    flags = "--max-model-len", 8192, "--max-num-seqs", 16, "--cpu-threads", 1, "--api-key", "sk-hidden"
    report, statuses = qualify(tiny("chat"), *flags)
    assert report["passed"]
    skipped = [each["name"] for each in report["checks"] if each["status"] == "skipped"]
    assert [name for name in skipped if name not in json.dumps(report["doctor"])] == [
        "lm-eval gsm8k",
        "lm-eval ceval-valid",
    ]
    assert {statuses[name] for name in ("operators", "captured against eager", "parity with transformers")} == {
        "passed"
    }
    assert [load["concurrency"] for load in report["loads"]] == [None, 1, 4, 16]
    assert (tmp_path / "out/report.html").read_text().count("<svg") == 3
    assert not any("sk-hidden" in file.read_text() for file in (tmp_path / "out").iterdir())


def test_a_running_server_against_another_checkpoint_and_a_better_baseline(qualify, server, tiny, tmp_path, capsys):
    other = copy_with(tiny("chat"), tmp_path / "model", config=lambda config: config.update(rms_norm_eps=1.0))
    name, method = "4 at once: output tokens/s", "3 rounds, 48 tokens in and 32 out"
    figure = {"section": "performance", "name": name, "method": method, "value": 1e9, "standard_error": 0}
    stored = {"format_version": 1, "model": "m", "created": "then", "quick": True, "versions": {"lm_eval": "0.4.8"}}
    (tmp_path / "report.json").write_text(json.dumps(stored | {"figures": [figure | {"higher_is_better": True}]}))
    report, statuses = qualify(other, "--url", server.url, "--api-key", server.key, "--baseline", tmp_path)
    assert [name for name, status in statuses.items() if status == "failed"] == ["parity with transformers"]
    assert [statuses[each] for each in ("doctor", "captured against eager", "API key")] == ["skipped"] * 2 + ["passed"]
    assert [each.startswith(name) for each in report["comparison"]["regressions"]] == [True]
    printed = capsys.readouterr().out
    assert printed.startswith("Versions that differ") and printed.index("lm_eval: 0.4.8") < printed.index(name)
    assert server.key not in json.dumps(report)


@pytest.mark.parametrize("wrong", ["--api-key", "--served-model-name"])
def test_without_the_model_it_fails_and_the_rest_is_skipped(qualify, server, wrong):
    report, statuses = qualify(
        "--url", server.url, *(f"{k}={v}" for k, v in {"--api-key": server.key, wrong: "x"}.items())
    )
    assert not report["passed"]
    assert statuses == {"model and version": "failed"} | dict.fromkeys(("doctor", "accuracy", "performance"), "skipped")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output o", "name a model"),
        ("m", "--output"),
        ("--url 127.0.0.1:1 -tp 2 --output o", "--tensor-parallel-size cannot be used with --url"),
        ("m --output o --baseline o", "overwrite"),
        ("m --output o --baseline nowhere", "cannot read the baseline"),
        ("./nowhere --output o", "does not exist"),
    ],
)
def test_it_refuses_before_it_writes(flags, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["qualify", *flags.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


def test_the_server_gets_the_flags_that_were_given():
    flags = ["m", "-tp=2", "--no-enable-prefix-caching", "--served-model-name", "a", "b c", "--chat-template=-{{ 1 }}"]
    flags += ['--hf-overrides={"eps": 1e-06}', "--hf-overrides.rope.factor", "2", "--gpu-memory-utilization=0.5"]
    settings = parse_settings(ServerSettings, flags, "", "")
    assert settings.model.hf_overrides == {"eps": 1e-6, "rope": {"factor": 2}}
    assert parse_settings(ServerSettings, [*as_flags(changed_settings(settings, ServerSettings))], "", "") == settings
