"""The re-created bugs and their benign twins, from traces alone and against a live reference."""

import pytest

import gradproof as gp
from tests.cases import sweeps
from tests.cases.divergence_cases import BENIGN, BUGS
from tests.cases.tools import passes
from tests.cases.training import record_once

BELOW_ROUNDING = "bf16_norm_eps"


def reports(make, tmp_path):
    reference, candidate, args = make()
    a, b = (
        {detail: record_once(model, args, tmp_path / f"{name}-{detail}", detail) for detail in ("full", "sketch")}
        for name, model in (("a", reference), ("b", candidate))
    )
    found = {f"{x} against {y}": gp.diff(a[x], b[y]) for x in a for y in b}
    return found | {"live": gp.diff(reference, b["full"])}


@pytest.mark.parametrize("name", sweeps.one_in(4, BUGS, start=1))
def test_bug_is_named(name, tmp_path):
    for way, report in reports(BUGS[name]["make"], tmp_path).items():
        if name == BELOW_ROUNDING and way != "live":
            assert "eps=1e-06" in " ".join(passes(report).notes)
        else:
            expected = [(0, BUGS[name]["culprit"], BUGS[name]["phase"])]
            assert [(f.step, f.site, f.phase) for f in report.findings] == expected, f"{way}: {report}"


@pytest.mark.parametrize("name", sweeps.one_in(3, BENIGN))
def test_benign_pair_passes(name, tmp_path):
    for report in reports(BENIGN[name], tmp_path).values():
        passes(report)
