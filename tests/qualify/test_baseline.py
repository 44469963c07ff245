import json

import msgspec
import pytest

from ascend_ray.errors import UserError
from ascend_ray.qualify import page
from ascend_ray.qualify.baseline import compare
from ascend_ray.qualify.report import Check, Figure, Report, read_report

RATE = {"section": "performance", "name": "4 at once: output tokens/s", "higher_is_better": True}
DELAY = {"section": "performance", "name": "4 at once: median TPOT (ms)", "higher_is_better": False}
SCORE = {"section": "accuracy", "name": "gsm8k exact_match", "higher_is_better": True}


def report(kind=RATE, value=1.0, error=0.0, method="m", **fields):
    figure = Figure(**kind, method=method, value=value, standard_error=error)
    return Report(model="m", created="today", quick=False, figures=[figure], **fields)


@pytest.mark.parametrize(
    ("kind", "before", "now", "error", "verdict"),
    [
        (RATE, 100, 92, 0, "within noise"),
        (RATE, 100, 85, 0, "regressed"),
        (RATE, 100, 85, 6, "within noise"),
        (RATE, 100, 130, 0, "improved"),
        (DELAY, 10, 13, 0, "regressed"),
        (DELAY, 10, 7, 0, "improved"),
        (SCORE, 0.83, 0.81, 0.01, "within noise"),
        (SCORE, 0.83, 0.78, 0.01, "regressed"),
    ],
)
def test_a_change(kind, before, now, error, verdict):
    found = compare(report(kind, before, error), report(kind, now, error))
    assert ([each.verdict for each in found.changes], bool(found.regressions)) == ([verdict], verdict == "regressed")


def test_what_cannot_be_compared_is_listed():
    def checks(*statuses):
        return [Check("function", name, status, "") for name, status in zip("ab", statuses, strict=True)]

    before = report(value=100, checks=checks("passed", "passed"))
    found = compare(before, report(method="another", checks=checks("skipped", "failed")))
    assert [each.partition(":")[0] for each in found.not_compared] == ["4 at once", "a"]
    assert found.regressions == ["b: failed, but passed in the baseline"]


def test_the_page_has_versions_before_regressions_and_keeps_text_as_text():
    before = report(value=100, versions={"lm_eval": "0.4.8", "ray": "2"})
    now = report(versions={"lm_eval": "<script>", "ray": "2"}, checks=[Check("function", "a", "failed", "<img>")])
    now.comparison = compare(before, now)
    assert [each.name for each in now.comparison.versions] == ["lm_eval"]
    html = page.render(now, before)
    assert html.index("0.4.8") < html.index("Regressions")
    assert html.count("<polyline") == 2
    assert not any(each in html for each in ("<script", "<img", "src=", "href="))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_of_version_1_opens(tmp_path, encoding):
    stored = {"format_version": 1, "passed": True, "model": "m", "created": "today", "quick": False, "later": 1}
    stored["figures"] = [RATE | {"method": "m", "value": 1, "standard_error": 0}]
    (tmp_path / "report.json").write_text(json.dumps(stored, indent=1), encoding, newline="\r\n")
    assert read_report(str(tmp_path)) == msgspec.structs.replace(report(), passed=True)


@pytest.mark.parametrize(
    ("text", "cause"), [("", "not a report"), ('{"format_version": 2}', "is 2"), ('{"format_version": 1}', "model")]
)
def test_another_file_is_refused(tmp_path, text, cause):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_report(str(tmp_path / "report.json"))
