"""`Report` and its views."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradproof as gp
from gradproof._report import Item, Kind, Part, ReportBuilder
from gradproof._report.report import from_dict
from tests.cases.tools import ROOT


def report(findings=(), doubts=(), resolutions=()):
    builder = ReportBuilder(findings=list(findings), doubts=list(doubts))
    for number, resolution in enumerate(resolutions):
        builder.coverage.verify([Item(Part.OUTPUT, f"output[{number}]", "forward")], resolution)
    return builder.finish("title", "All is well")


FINDING = gp.Finding(kind=Kind.WRONG_GRADIENT, message="Wrong.", site="", evidence={"got": math.nan, "expected": 1j})


def test_fail_beats_inconclusive_beats_pass():
    assert report([FINDING], ["unsure"], [1e-7]).verdict == "fail"
    assert report([], ["unsure"], [1e-7]).verdict == "inconclusive"
    assert report([], [], [1e-7, 1e-5]).summary == "All is well, at a resolution of 1e-05."


def test_a_check_that_compared_nothing_does_not_pass():
    assert report().verdict == "inconclusive"


def test_only_a_pass_is_true():
    report(resolutions=[1e-7]).raise_if_failed()
    for other in (report([FINDING]), report()):
        assert not other and not other.ok
        with pytest.raises(AssertionError, match=other.verdict.upper()):
            other.raise_if_failed()


def test_json_is_strict_and_versioned(tmp_path):
    report([FINDING]).save(tmp_path / "out.json")
    data = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
    assert data["version"] == 1
    assert data["findings"][0]["evidence"] == {"got": "nan", "expected": {"real": 0.0, "imag": 1.0}}


def test_the_history_reaches_the_report_and_its_json():
    history = [{"step": 0, "loss": -1.5, "rate": 0.0}, {"step": 7, "loss": math.inf, "updates": {"fc": math.nan}}]
    finished = ReportBuilder(history=history).finish("title", "All is well")
    assert finished.history == history
    data = finished.to_dict()
    assert data["version"] == 1
    assert data["history"] == [history[0], {"step": 7, "loss": "inf", "updates": {"fc": "nan"}}]
    assert from_dict(data).to_dict() == data


def test_a_report_stored_without_a_history_loads():
    data = report([FINDING]).to_dict()
    del data["history"]
    assert from_dict(data).history == []


@pytest.mark.parametrize(("phase", "step"), [(None, "12"), ("update", "12 (update)")])
def test_the_facts_of_a_finding_in_a_training_run(phase, step):
    finding = gp.Finding(kind="kind", message="Wrong.", site="fc", step=12, phase=phase, evidence={"model": "critic"})
    facts = [line.split(maxsplit=1) for line in str(report([finding])).splitlines()[-3:]]
    assert facts == [["step", step], ["model", "critic"], ["site", "fc"]]


@pytest.mark.parametrize("name", ["out.txt", "missing/out.json"])
def test_a_path_that_cannot_be_saved(tmp_path, name):
    with pytest.raises(gp.GradproofError, match="Cannot"):
        report().save(tmp_path / name)


@settings(derandomize=True, max_examples=50, database=None, deadline=None)
@given(st.text(st.characters(max_codepoint=0x2FFF)))
def test_users_text_stays_text(text):
    finding = gp.Finding(kind="wrong-gradient", message=text, site=text, names=(text,), source=text)
    assert str(report([finding])).replace("\n", "").isprintable()


@pytest.mark.parametrize("kind", Kind)
def test_each_kind_has_a_paragraph_in_the_docs(kind):
    assert f"## `{kind}`" in (ROOT / "docs" / "findings.md").read_text()


@pytest.mark.parametrize("evidence", [{}, {"script": "assert False"}])
def test_the_terminal_says_where_a_script_is(evidence):
    finding = gp.Finding(kind="wrong-value", message="Wrong.", evidence=evidence)
    text = str(gp.Report(title="t", verdict="fail", summary="1 finding.", findings=[finding]))
    assert ('evidence["script"]' in text) == bool(evidence)
