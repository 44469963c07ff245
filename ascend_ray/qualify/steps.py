"""Runs a step, and records how it ended."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ascend_ray.console import log, printable
from ascend_ray.errors import EngineError, UserError
from ascend_ray.qualify.report import Check, Report, Section, Status


class StepFailedError(Exception):
    pass


class StepSkippedError(Exception):
    """It cannot run here, which says nothing about the server."""


@dataclass
class Outcome:
    detail: str = ""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise StepFailedError(problem)


@contextlib.contextmanager
def step(report: Report, section: Section, name: str) -> Iterator[Outcome]:
    """A step passes only by reaching its end. However it fails, the later ones still run."""
    outcome = Outcome()
    try:
        yield outcome
    except StepSkippedError as reason:
        record(report, section, name, "skipped", str(reason))
    except (StepFailedError, UserError, EngineError) as error:
        record(report, section, name, "failed", str(error))
    except Exception as error:  # such as a reply that lacks a field
        record(report, section, name, "failed", f"{type(error).__name__}: {error}")
    else:
        record(report, section, name, "passed", outcome.detail)


def record(report: Report, section: Section, name: str, status: Status, detail: str) -> None:
    check = Check(section, printable(name), status, printable(" ".join(detail.split()))[:1000])
    report.checks.append(check)
    log.info("%-7s %s: %s", status, check.name, check.detail)
