"""`ascend-ray doctor`: checks the host, a collective and every operator, in a form fit for a bug report."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ascend_ray import __version__
from ascend_ray.cli.flags import parse_settings
from ascend_ray.config.commands import DoctorSettings
from ascend_ray.config.engine import EngineSettings
from ascend_ray.host import npu_host
from ascend_ray.measure.findings import Finding, check_host, failure

_SUMMARY = (
    "Check this host, a collective and every operator, and exit with 1 if there is an error. Takes serve's engine "
    "flags. MODEL is optional: with it, the operators are checked at that model's shapes."
)
_PACKAGES = ("torch", "torch_npu", "ray", "transformers")
_RELEVANT_VARIABLE = re.compile(
    r"(ASCEND|ATB|HCCL|P2P_HCCL|GLOO|PYTORCH|TORCH|OMP|RAY_EXPERIMENTAL)_\w+"
    r"|TASK_QUEUE_ENABLE|CPU_AFFINITY_CONF|LD_LIBRARY_PATH|LD_PRELOAD"
)
_SECRET_VARIABLE = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASS|CREDENTIAL|AUTH|_[AS]K$", re.IGNORECASE)
_HIDDEN = "(hidden)"
_REPORT_IT = "put this output into a bug report"


class OperatorFinding(Finding, frozen=True):
    relative_error: float | None = None
    microseconds: float | None = None


class DoctorReport(msgspec.Struct, kw_only=True):
    format_version: int = 1
    ok: bool
    platform: str
    versions: dict[str, str | None]
    model: str | None
    requested_device: str
    device: str | None  # None if it was not opened
    emulated: bool
    variables: dict[str, str]
    findings: list[Finding]
    operators: list[OperatorFinding]


def run(argv: list[str]) -> int:
    settings = parse_settings(DoctorSettings, argv, "ascend-ray doctor", _SUMMARY)
    with _stdout_to_stderr():
        report = diagnose(settings)
    print(msgspec.json.format(msgspec.json.encode(report)).decode() if settings.json else describe(report))
    return 0 if report.ok else 1


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The vendor's libraries print to standard output, from Python and from C."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


def diagnose(settings: DoctorSettings) -> DoctorReport:
    variables = {  # taken first, so that they are the user's and not our defaults
        name: _HIDDEN if _SECRET_VARIABLE.search(name) else value
        for name, value in sorted(os.environ.items())
        if _RELEVANT_VARIABLE.fullmatch(name)
    }
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # or a broken CANN would break `import torch` itself
    folder = None
    if settings.model.name:
        from ascend_ray.checkpoint.source import ModelSource

        folder = ModelSource.from_settings(settings).fetch_config()

    findings = check_host(settings.device.kind, 1 if settings.parallel.ray_address else settings.total_ranks)
    device = None
    operators: list[OperatorFinding] = []
    if any(finding.check in ("torch", "visible devices") and finding.status == "error" for finding in findings):
        reason, fix = "the devices cannot be used", "mend the errors above, and run this again"
        findings += [Finding(check, "skipped", reason, fix) for check in ("collective", "operators")]
    else:
        findings.append(_check_collective(settings.for_engine()))
        device, summary, operators = _check_operators(settings.for_engine(), folder)
        findings.append(summary)
    report = DoctorReport(
        ok=all(finding.status != "error" for finding in findings),
        platform=platform.platform(),
        versions={"ascend-ray": __version__, "python": platform.python_version()}
        | {package: npu_host.installed_version(package) for package in _PACKAGES},
        model=settings.model.name or None,
        requested_device=settings.device.kind,
        device=device,
        emulated=settings.device.kind.startswith("emulated"),
        variables=variables,
        findings=findings,
        operators=operators,
    )
    return msgspec.convert(_without_secrets(msgspec.to_builtins(report)), DoctorReport)


def _check_collective(settings: EngineSettings) -> Finding:
    try:
        from ascend_ray.rank.startup.self_check import try_collective

        outcome = try_collective(settings)
    except Exception as error:  # whatever the vendor's code raises belongs in the report
        fix = f"check that the devices are idle and healthy with `npu-smi info`; if they are, {_REPORT_IT}"
        return failure("collective", error, fix)
    if outcome is None:
        return Finding("collective", "skipped", "there are fewer than two devices")
    return Finding("collective", "ok", outcome)


def _check_operators(
    settings: EngineSettings, folder: Path | None
) -> tuple[str | None, Finding, list[OperatorFinding]]:
    """The device's description, a finding that sums the operators up, and one for each."""
    try:
        from ascend_ray.rank.startup.self_check import check_device

        device, reports = check_device(settings, folder)
    except Exception as error:
        return None, failure("operators", error, f"mend any errors above; if there are none, {_REPORT_IT}"), []
    if not reports:
        return device, Finding("operators", "skipped", "this device has none to compare with the portable ones"), []
    fix = f"serving falls back to the slower portable form; {_REPORT_IT}"
    operators = [
        OperatorFinding(report.name, "ok", "agrees with the portable operator", None, report.error, report.microseconds)
        if report.problem is None
        else OperatorFinding(report.name, "warning", report.problem, fix, report.error, report.microseconds)
        for report in reports
    ]
    agreed = sum(operator.status == "ok" for operator in operators)
    shapes = "the model's" if folder else "built-in"
    found = f"{agreed} of {len(operators)} agree with the portable ones, at {shapes} shapes"
    if agreed < len(operators):
        return device, Finding("operators", "warning", found, fix), operators
    return device, Finding("operators", "ok", found), operators


def _without_secrets(value: Any) -> Any:
    """An error's text can quote a token or a URL's password, and can hold a terminal's escape codes."""
    if isinstance(value, dict):
        return {name: _without_secrets(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(secret) >= 8:  # shorter ones are switches, and match ordinary words
            value = value.replace(secret, _HIDDEN)
    value = re.sub(r"(?<=://)[^/\s]+(?=@)", _HIDDEN, value)
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in value)


def describe(report: DoctorReport) -> str:
    lines = [
        "Versions:  " + ", ".join(f"{name} {version or 'not installed'}" for name, version in report.versions.items()),
        f"Platform:  {report.platform}",
        f"Device:    {report.device or 'not opened'} (--device {report.requested_device})",
        f"Model:     {report.model or 'none named'}",
        "Variables: " + ("\n           ".join(map("=".join, report.variables.items())) or "none that matter are set"),
    ]
    if report.emulated:
        lines += ["", "This is emulation on the CPU. Nothing below ran on an NPU, and the times are not an NPU's."]
    tables: list[Sequence[Finding]] = [report.findings, report.operators]
    for findings in filter(None, tables):
        lines.append("")
        width = max(len(finding.check) for finding in findings) + 2
        for finding in findings:
            lines.append(f"{finding.status:<9}{finding.check:<{width}}{finding.found}{_measurements(finding)}")
            if finding.fix and finding.status != "skipped":
                lines.append(f"{'':<{9 + width}}Fix: {finding.fix}")
    counts = Counter(finding.status for finding in report.findings)
    lines += ["", "Checks:    " + ", ".join(f"{counts[name]} {name}" for name in ("ok", "warning", "error", "skipped"))]
    return "\n".join(lines)


def _measurements(finding: Finding) -> str:
    figures = []
    if isinstance(finding, OperatorFinding):
        if finding.relative_error is not None:
            figures.append(f"relative error {finding.relative_error:.1e}")
        if finding.microseconds is not None:
            figures.append(f"{finding.microseconds:,.0f} us")
    return f" ({', '.join(figures)})" if figures else ""
