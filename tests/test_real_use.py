"""Cases from public bug reports, from ordinary use, and from awkward input."""

import pytest

from tests.cases import report_cases, stress_cases, usage_cases

START_A_PROCESS = ("weights_that_did_not_load", "csv_value_is_not_a_header", "csv_long_cell_in_another_column")


def params(cases):
    """Those that import transformers in a process of their own take ten seconds each."""
    marks = {name: [pytest.mark.heavy] for name in START_A_PROCESS}
    return [pytest.param(case, id=case.__name__, marks=marks.get(case.__name__, [])) for case in cases]


@pytest.mark.parametrize("name", report_cases.BUGS)
def test_a_reported_bug_is_named(name):
    case = report_cases.BUGS[name]
    report = case["make"](True)
    assert case["right"](report), str(report)


@pytest.mark.parametrize("name", report_cases.BUGS)
def test_its_twin_passes(name):
    report = report_cases.BUGS[name]["make"](False)
    assert report.ok and not report.warnings, str(report)


@pytest.mark.parametrize("case", params(usage_cases.CASES))
def test_an_ordinary_use(case):
    assert case()


@pytest.mark.parametrize("case", params(stress_cases.CASES))
def test_an_awkward_input(case, monkeypatch, quick_collections):
    monkeypatch.setattr(stress_cases, "VERBOSE", True)
    assert case()
