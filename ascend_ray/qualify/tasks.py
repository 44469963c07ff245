"""lm-eval's tasks, through the endpoint, by its own command."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ascend_ray.checkpoint.source import ModelSource
from ascend_ray.config.commands import QualifySettings
from ascend_ray.host.system import end_with_parent
from ascend_ray.qualify.baseline import format_figure
from ascend_ray.qualify.endpoint import ServerClient
from ascend_ray.qualify.launch import last_line
from ascend_ray.qualify.report import Figure, Report
from ascend_ray.qualify.steps import StepSkippedError, require

DEFAULT_TASKS = ["gsm8k", "ceval-valid"]
_CONCURRENCY, _MOST_CONTEXT, _REQUEST_TIMEOUT_S = 32, 8192, 3600


def run_task(report: Report, settings: QualifySettings, server: ServerClient, task: str, folder: Path) -> str:
    """`folder` gets lm-eval's own results, every question with its answer, and its log."""
    if settings.quick and not settings.tasks:
        raise StepSkippedError("--quick runs only the tasks named with --tasks")
    if not find_spec("lm_eval"):
        raise StepSkippedError('lm-eval is not installed; run `pip install ".[qualify]"`')
    if not (settings.model.name or settings.frontend.tokenizer):
        raise StepSkippedError("lm-eval needs a tokenizer; name the server's checkpoint as MODEL")
    command = _command(settings, server, task, folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with (log := folder / "lm-eval.log").open("wb") as output:
        variables = os.environ | {"OPENAI_API_KEY": server.client.api_key}
        ended = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output, preexec_fn=end_with_parent
        )
    if server.client.api_key:  # it quotes its headers when a request fails
        log.write_bytes(log.read_bytes().replace(server.client.api_key.encode(), b"[API key]"))
    problem = f"{last_line(log):.300} (see {log.relative_to(folder.parents[1])})"
    if ended.returncode and lacks_data(log.read_text(errors="replace")):
        raise StepSkippedError(f"its data set cannot be loaded: {problem}")
    results = [*folder.rglob("results*.json")]
    require(results and not ended.returncode, problem)
    return _record(report, json.loads(results[0].read_bytes()), settings.apply_chat_template)


def lacks_data(log: str) -> bool:
    """Whether lm-eval ended while it loaded a data set, and so before it asked the server anything."""
    return "in load_dataset\n" in log.rpartition("Traceback (most recent call last)")[2]


def _command(settings: QualifySettings, server: ServerClient, task: str, folder: Path) -> list[str]:
    source = ModelSource.from_settings(
        settings, None if settings.frontend.tokenizer == settings.model.name else settings.frontend.tokenizer
    )
    arguments = {
        "model": server.model,
        "base_url": f"{server.client.url}/completions",
        "tokenizer": str(source.fetch_tokenizer(remote_code=settings.frontend.trust_remote_code)),
        "tokenizer_backend": "huggingface",
        "trust_remote_code": settings.frontend.trust_remote_code,
        "max_length": min(server.context, _MOST_CONTEXT),
        "num_concurrent": _CONCURRENCY,
        "timeout": _REQUEST_TIMEOUT_S,
    }
    flags = {"model": "local-completions", "model_args": json.dumps(arguments), "tasks": task, "output_path": folder}
    flags |= {"include_path": settings.include_path, "limit": settings.limit}
    switches = ["--log_samples", *["--apply_chat_template"] * settings.apply_chat_template]
    return [sys.executable, "-P", "-m", "lm_eval", "run", *(f"--{k}={v}" for k, v in flags.items() if v), *switches]


def _record(report: Report, found: dict[str, Any], is_chat: bool) -> str:
    """A group, such as ceval's 52 subjects, counts by its totals. How a task asks is part of its version."""
    totalled = {member for group in found.get("groups", ()) for member in found["group_subtasks"].get(group, ())}
    questions = sum(each["effective"] for each in found["n-samples"].values())
    figures = []
    for name, scores in found["results"].items():
        if name not in totalled and any("," in key for key in scores):
            shots = found["n-shot"].get(name, max(found["n-shot"].values(), default=0))
            report.versions[f"task {name}"] = f"{found['versions'].get(name)}, {shots}-shot" + ", chat" * is_chat
            figures += _figures(name, scores, found["higher_is_better"].get(name, {}), f"{questions} questions")
    require(figures, "lm-eval reported no score")
    report.figures += figures
    return "; ".join(f"{each.name} {format_figure(each.value)} ± {each.standard_error:.2g}" for each in figures)


def _figures(task: str, scores: dict[str, Any], directions: dict[str, bool], method: str) -> list[Figure]:
    figures = []
    for key, value in scores.items():
        metric, _, extraction = key.partition(",")
        if extraction and not metric.endswith("_stderr") and isinstance(value, int | float):
            error = scores.get(f"{metric}_stderr,{extraction}")
            figure = Figure(
                section="accuracy",
                name=f"{task} {metric}" + f" ({extraction})" * (extraction != "none"),
                method=method,
                value=value,
                standard_error=error if isinstance(error, float) else abs(value) / 200,  # perplexities come without one
                higher_is_better=directions.get(metric) is not False,
            )
            figures.append(figure)
    return figures
