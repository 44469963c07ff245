"""What a qualification found, in the form of report.json."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from ascend_ray.errors import UserError

FORMAT_VERSION = 1
FILE_NAME = "report.json"

Section = Literal["environment", "function", "accuracy", "performance"]
Status = Literal["passed", "failed", "skipped"]


class Check(Struct, frozen=True):
    section: Section
    name: str
    status: Status
    detail: str


class Figure(Struct, frozen=True, kw_only=True):
    """A number that later runs are compared with, if they have the same `method`."""

    section: Section
    name: str
    method: str
    value: float
    standard_error: Annotated[float, msgspec.Meta(ge=0)]
    higher_is_better: bool


class Load(Struct, frozen=True):
    """One load's figures, in the format of `ascend-ray bench serve`. The checklist's has no `concurrency`."""

    method: str
    concurrency: int | None
    summary: dict[str, Any]


class Difference(Struct, frozen=True):
    name: str
    baseline: str | None
    current: str | None


class Change(Struct, frozen=True):
    name: str
    baseline: float
    current: float
    noise: float
    verdict: Literal["regressed", "improved", "within noise"]


class Comparison(Struct, kw_only=True):
    versions: list[Difference]  # first, because a changed tool explains many a changed figure
    settings: list[Difference]
    regressions: list[str]
    changes: list[Change]
    not_compared: list[str]
    baseline_created: str


class Report(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    passed: bool = False
    model: str
    created: str
    quick: bool
    emulated: bool = False
    comparison: Comparison | None = None
    versions: dict[str, str | None] = {}
    settings: dict[str, str] = {}
    checks: list[Check] = []
    figures: list[Figure] = []
    loads: list[Load] = []
    doctor: dict[str, Any] | None = None  # in the format of `ascend-ray doctor --json`

    def count(self, status: Status) -> int:
        return sum(check.status == status for check in self.checks)


def read_report(given: str) -> Report:
    """`given` is the file, or its folder."""
    path = Path(given).expanduser()
    try:
        fields = json.loads((path := path / FILE_NAME if path.is_dir() else path).read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"its format_version is {version!r:.20}, and this release reads {FORMAT_VERSION}")
        return msgspec.convert(fields, Report)
    except OSError as error:
        raise UserError(f"cannot read the baseline {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a report of `ascend-ray qualify`: {error}") from None
