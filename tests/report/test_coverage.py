"""The verdict, the summary and the resolution follow from the coverage."""

import json

import pytest

import gradproof as gp
from gradproof._report import Item, Part, ReportBuilder
from gradproof._report.report import from_dict, to_html, to_json

WEIGHT, BIAS = Item(Part.WEIGHT, "fc.weight", "backward"), Item(Part.WEIGHT, "fc.bias", "backward")
WARNING = gp.Finding(kind="cut-gradient", message="Perhaps <b>meant</b>.", site="fc", names=("fc.bias",))


@pytest.fixture
def builder():
    builder = ReportBuilder()
    builder.coverage.expect([WEIGHT, BIAS])
    builder.coverage.verify([WEIGHT], 1e-8)
    return builder


def statuses(report):
    return [row["status"] for row in report.coverage]


def test_what_no_stage_reached_is_no_pass(builder):
    report = builder.finish("title", "All is well")
    assert (report.verdict, report.resolution) == ("inconclusive", None)
    assert report.summary == "Not checked: the gradient of fc.bias. No part of the check reached it."
    assert "  coverage: 1 weight verified; 1 weight not checked" in str(report).splitlines()


@pytest.mark.parametrize(("mark", "status"), [("exclude", "excluded"), ("skip", "not applicable")])
def test_what_is_excluded_or_does_not_apply_leaves_a_pass(builder, mark, status):
    getattr(builder.coverage, mark)([BIAS], "A reason.")
    report = builder.finish("title", "All is well")
    assert (report.verdict, report.resolution, statuses(report)) == ("pass", 1e-8, ["verified", status])


def test_a_check_of_which_all_is_excluded_is_no_pass():
    builder = ReportBuilder()
    builder.coverage.exclude([WEIGHT], "A reason.")
    assert builder.finish("title", "All is well").verdict == "inconclusive"


def test_the_coarsest_comparison_of_an_item_counts(builder):
    builder.coverage.verify([WEIGHT, BIAS], 1e-3)
    builder.coverage.verify([WEIGHT, BIAS], 1e-6)
    assert [row["resolution"] for row in builder.finish("title", "All is well").coverage] == [1e-3, 1e-3]


def test_a_gap_is_not_closed_by_another_stage(builder):
    builder.coverage.miss([BIAS], "Half of it is hidden.")
    builder.coverage.verify([BIAS], 1e-8)
    assert builder.finish("title", "All is well").summary.endswith("fc.bias. Half of it is hidden.")


@pytest.mark.parametrize(("resolution", "verdict"), [(0.9, "pass"), (1.0, "inconclusive")])
def test_a_comparison_that_would_miss_a_zero_verifies_nothing(builder, resolution, verdict):
    builder.coverage.verify([BIAS], resolution)
    assert builder.finish("title", "All is well").verdict == verdict


def test_a_doubt_is_in_the_coverage(builder):
    builder.doubt("First.")
    builder.doubt("Second.")
    report = builder.finish("title", "All is well")
    assert [(row["name"], row["reason"]) for row in report.coverage[1:]] == [("fc.bias", "First."), ("", "Second.")]
    assert (report.summary, report.notes) == ("First.", ["Second."])


def test_what_a_finding_names_has_failed(builder):
    builder.findings.append(gp.Finding(kind="wrong-gradient", message="", names=("fc.weight",), phase="backward"))
    assert statuses(builder.finish("title", "")) == ["failed", "not checked"]


def test_a_warning_leaves_the_verdict_alone_and_is_in_every_view(builder):
    builder.coverage.verify([BIAS], 1e-8)
    builder.warn(WARNING)
    report = builder.finish("title", "All is well")
    assert report.ok and report.warnings == [WARNING] and not report.findings
    assert "  warning: cut-gradient\n     Perhaps <b>meant</b>." in str(report)
    assert "Perhaps &lt;b&gt;meant" in to_html(report) and ">fc.weight, fc.bias<" in to_html(report)
    assert from_dict(json.loads(to_json(report))) == report
