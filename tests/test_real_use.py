"""Cases from public bug reports, from ordinary use, and from awkward input."""

import pytest

from tests.cases import report_cases, stress_cases, usage_cases


@pytest.mark.parametrize("name", report_cases.BUGS)
def test_a_reported_bug_is_named(name):
    case = report_cases.BUGS[name]
    report = case["make"](True)
    assert case["right"](report), str(report)


@pytest.mark.parametrize("name", report_cases.BUGS)
def test_its_twin_passes(name):
    report = report_cases.BUGS[name]["make"](False)
    assert report.ok and not report.warnings, str(report)


@pytest.mark.parametrize("case", usage_cases.CASES, ids=lambda case: case.__name__)
def test_an_ordinary_use(case):
    assert case()


@pytest.mark.parametrize("case", stress_cases.CASES, ids=lambda case: case.__name__)
def test_an_awkward_input(case, monkeypatch):
    monkeypatch.setattr(stress_cases, "VERBOSE", True)
    assert case()
