"""`ascend-ray qualify`: the release checklist, with a report."""

import signal
from pathlib import Path

import msgspec

from ascend_ray.cli.flags import parse_settings
from ascend_ray.config.commands import QualifySettings
from ascend_ray.config.options import spell
from ascend_ray.config.server import ServerSettings
from ascend_ray.config.topology import served_models
from ascend_ray.console import printable
from ascend_ray.errors import UserError
from ascend_ray.host import system
from ascend_ray.measure.client import Client
from ascend_ray.qualify import page
from ascend_ray.qualify.baseline import compare
from ascend_ray.qualify.checklist import Checklist
from ascend_ray.qualify.launch import changed_settings
from ascend_ray.qualify.report import FILE_NAME, Report, read_report

_SUMMARY = (
    "Check a model's environment, function, accuracy and performance, and write a report. Takes serve's flags, or "
    "--url. Exits with 1 if a check fails or a figure has regressed."
)
# They say where the checkpoint is and how to ask for it, and so still mean something with --url.
_DESCRIBING = {
    *("model", "tokenizer", "revision", "download_dir", "use_modelscope", "trust_remote_code", "load_format"),
    *("hf_overrides", "served_model_name", "log_format"),
}


def run(argv: list[str]) -> int:
    settings = parse_settings(QualifySettings, argv, "ascend-ray qualify", _SUMMARY)
    folder = _check(settings)
    baseline = read_report(settings.baseline) if settings.baseline else None
    checklist, files = Checklist(settings, folder), (folder / FILE_NAME, folder / "report.html")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:  # an interrupted run must not leave an earlier one's verdict
            file.touch()
            file.unlink()
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = checklist.run()
    report.comparison = compare(baseline, report) if baseline else None
    report.passed = not report.count("failed") and not (report.comparison and report.comparison.regressions)
    files[0].write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    files[1].write_text(page.render(report, baseline), encoding="utf-8")
    print(printable("\n".join([*_describe(report), f"Report: {files[1]}"])))
    return 0 if report.passed else 1


def _check(settings: QualifySettings) -> Path:
    """Returns the output folder."""
    if not (settings.model.name or settings.url):
        raise UserError("name a model to serve, or a running server with --url")
    if not settings.output:
        raise UserError("name a folder for the report with --output")
    if settings.url:
        Client(settings.url)
        implied = {"ray_address"} if system.is_in_ray_job() else set()
        for name in sorted(changed_settings(settings, ServerSettings).keys() - _DESCRIBING - implied):
            raise UserError(f"{spell(name)} cannot be used with --url, since that server is already running")
    elif settings.ssl_certfile:
        raise UserError("to qualify a server with TLS, start it and give its --url")
    else:
        served_models(settings)
    folder = Path(settings.output).expanduser()
    if settings.baseline and Path(settings.baseline).expanduser().resolve() in (
        folder.resolve(),
        folder.resolve() / FILE_NAME,
    ):
        raise UserError("--output would overwrite --baseline; name another folder")
    return folder


def _describe(report: Report) -> list[str]:
    lines = []
    if against := report.comparison:
        for title, differences in (("Versions", against.versions), ("Settings", against.settings)):
            lines.append(f"{title} that differ from the baseline:{'' if differences else ' none'}")
            lines += [f"  {each.name}: {each.baseline or '-'} -> {each.current or '-'}" for each in differences]
        lines.append(f"Regressions:{'' if against.regressions else ' none'}")
        lines += [f"  {each}" for each in against.regressions]
        lines += [f"Not compared: {each}" for each in against.not_compared]
    lines += [f"Failed: {check.name}: {check.detail}" for check in report.checks if check.status == "failed"]
    if skipped := [check.name for check in report.checks if check.status == "skipped"]:
        lines.append(f"Skipped: {', '.join(skipped)}")
    counts = f"{report.count('passed')} passed, {report.count('failed')} failed, {report.count('skipped')} skipped"
    return [*lines, f"{'PASSED' if report.passed else 'FAILED'}: {counts}"]
