import subprocess
import sys
from pathlib import Path

import pytest

from ascend_ray.cli import reference
from ascend_ray.cli.flags import parse_settings
from ascend_ray.config import options
from ascend_ray.config.engine import Speculation
from ascend_ray.config.frontend import LLMSettings
from ascend_ray.config.server import ServerSettings
from ascend_ray.console import log
from ascend_ray.errors import UserError


@pytest.fixture
def notices(monkeypatch):
    lines = []
    monkeypatch.setattr(log, "warning", lambda text, *args: lines.append(text % args))
    return lines


def parse(*words):
    return parse_settings(ServerSettings, [str(word) for word in words], "serve", "")


def test_a_vllm_command_line(notices):
    settings = parse(
        *("--disable-log-requests", "org/model", "--max_model_len=32K", "-tp", 1, "--dtype", "half", "--seed", -5),
        *("--no-enable-prefix-caching", "--served-model-name", "a", "b", "--swap-space", 4, "--enforce-eager"),
        *("--hf-overrides", '{"a": 1}', "--compilation-config.level", 3, "--kv-cache-dtype", "auto"),
        *("--no-enable-chunked-prefill", "--additional-config={}", "--no-enable-lora", "-pp", 1),
    )
    assert settings == ServerSettings.from_flat(
        model="org/model",
        max_model_len=32768,
        dtype="half",
        seed=-5,
        enable_prefix_caching=False,
        served_model_name=["a", "b"],
        enforce_eager=True,
        hf_overrides={"a": 1},
    )
    ignored = [
        "disable-log-requests",
        "swap-space",
        "compilation-config",
        "enable-chunked-prefill",
        "additional-config",
    ]
    assert [notice.split()[0] for notice in notices] == [f"--{name}" for name in [*ignored, "enforce-eager"]]


def test_vllms_spellings_of_speculation(notices):
    given = '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2, "enforce_eager": true}'
    assert parse("m", "--speculative_config", given).speculation == Speculation(method="mtp", num_speculative_tokens=2)
    assert ["enforce_eager is ignored" in notice for notice in notices] == [True]
    dotted = parse("m", "--speculative-config.model", "ngram", "--speculative-config.prompt_lookup_max", 1).speculation
    assert (dotted.method, dotted.prompt_lookup_min, dotted.prompt_lookup_max) == ("ngram", 1, 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--enable-lora"], "--enable-lora is not supported"),
        (["--kv-cache-dtype", "fp8"], "--kv-cache-dtype is not supported"),
        (["--max-model-length", 5], "did you mean --max-model-len"),
        (["--api-kye=secret"], "did you mean --api-key"),
        (["--api-kye", "secret", "secret"], "unexpected"),
        (["-tp", 2, "--enable-dbo"], "--enable-dbo needs --enable-expert-parallel"),
        (["--headless"], "run one command with --ray-address"),
        (["--port", "http"], "--port: Expected `int`"),
        (["--gpu-memory-utilization", 90], "--gpu-memory-utilization.* <= 1"),
        (["--dtype", "int8"], "use one of auto, bfloat16"),
        (["--hf-overrides", "{"], "--hf-overrides"),
        (["--api-key", ""], "--api-key is empty"),
        (["--ssl-keyfile", "key.pem"], "together"),
        (["--model", "other"], "twice"),
        (["-q", "awq"], "use one of .*w8a8"),
        (["--speculative-config", '{"method": "medusa"}'], "the methods are ngram, mtp and eagle3"),
        (["--speculative-config", '{"method": "eagle3"}'], "needs the `model`"),
        (["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 0}'], ">= 1"),
        (["--speculative-config", '{"method": "ngram", "depth": 2}'], "unknown field `depth`"),
        (["--speculative-config", '{"method": "mtp"}', "-pp", 2], "cannot be used in a pipeline"),
        (["--config", "missing.yaml"], "cannot read missing.yaml"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UserError, match=message) as caught:
        parse("model", *words)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_and_flags_that_win_over_it(tmp_path, encoding):
    lines = ["model: m", "", "port: 1", "max_num_seqs: 3", "api-key: 0123", "no-enable-prefix-caching: true"]
    lines += ["hf-overrides:", "  rope_scaling: {factor: 4}", "served-model-name: [1.10, b]", "seed:"]
    (tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    assert parse("--config", tmp_path / "c.yaml", "--port", 2) == ServerSettings.from_flat(
        model="m",
        port=2,
        max_num_seqs=3,
        api_key=["0123"],
        enable_prefix_caching=False,
        hf_overrides={"rope_scaling": {"factor": 4}},
        served_model_name=["1.10", "b"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api-key: *secret", "line 1"),
        ("port: 1\napi-key: secret: x", "line 2"),
        ("- a", "option: value"),
        ("port: 1\nport: 2", "twice"),
        ("api-key:", "--api-key is empty"),
    ],
)
def test_a_broken_config_file(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as caught:
        parse("m", "--config", tmp_path / "c.yaml")
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


def test_vllms_environment_variables(monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert parse("m") == ServerSettings.from_flat(model="m", use_modelscope=True, api_key=["key"])
    assert "key" not in repr(parse("m").for_engine())


def test_keyword_arguments_are_judged_like_flags(notices):
    given = {"model": Path("m"), "disable_custom_all_reduce": True, "distributed_executor_backend": "mp"}
    assert options.resolve(LLMSettings, given | {"quantization": None}) == LLMSettings.from_flat(model="m")
    assert len(notices) == 2
    with pytest.raises(UserError, match="did you mean max_model_len"):
        options.resolve(LLMSettings, {"model": "m", "max_modle_len": 1})
    with pytest.raises(UserError, match="only to `ascend-ray serve`"):
        options.resolve(LLMSettings, {"model": "m", "port": 2})


@pytest.mark.parametrize("words", [[], ["serve"], ["chat"], ["bench", "serve"]])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "ascend_ray.cli", *words, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage:" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "ascend_ray.console" in imported
    assert not imported & {"torch", "transformers", "ray", "fastapi", "numpy", "aiohttp"}


def test_the_options_page_is_current():
    assert (Path(__file__).parents[2] / "docs/options.md").read_text() == reference.render(), "run `make docs`"
