"""The models of `invariance_cases`, by the rules at its top."""

import pytest

import gradproof as gp
from tests.cases import invariance_cases as cases
from tests.cases.sweeps import one_in
from tests.cases.tools import passes


def run_script(finding, case):
    exec(finding.evidence["script"], dict(case))


@pytest.mark.parametrize("name", one_in(4, cases.BUGS, start=2))
def test_a_bug_is_named_and_its_twin_passes(name):
    bug = cases.BUGS[name]
    faulty, twin = bug["make"](True), bug["make"](False)
    (finding,) = gp.check_invariants(**faulty).findings
    assert (finding.kind, finding.evidence["property"], finding.site) == (
        "broken-invariant",
        bug["property"],
        bug["site"],
    )
    assert passes(gp.check_invariants(**twin)).warnings == []
    assert "gradproof" not in finding.evidence["script"]
    with pytest.raises(AssertionError, match="the two runs differ"):
        run_script(finding, faulty)
    run_script(finding, twin)


@pytest.mark.heavy
@pytest.mark.parametrize("name", cases.BUGS)
def test_with_nothing_expected_the_bug_is_still_told(name):
    bug = cases.BUGS[name]
    report = gp.check_invariants(**bug["make"](True) | {"expect": None})
    told = [(each.evidence["property"], each.site) for each in report.findings + report.warnings]
    if bug["property"] != "causal":  # nothing there says that the model is meant to be causal
        assert (bug["property"], bug["site"]) in told, str(report)


@pytest.mark.parametrize("name", one_in(7, cases.HEALTHY, start=4))
def test_a_healthy_model_has_all_that_is_expected(name):
    case = cases.HEALTHY[name]()
    report = passes(gp.check_invariants(**case))
    assert sorted(row["name"] for row in report.coverage if row["status"] == "verified") == sorted(case["expect"])
    assert (report.warnings, report.resolution) == ([], 1e-10)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(1, 20))
def test_routing_that_rounding_flips_is_never_blamed(seed):
    case = cases.experts_without_capacity()
    ids = (case["args"][0] * (2 * seed + 1) + seed) % 96
    passes(gp.check_invariants(**case | {"args": (ids,), "expect": ["batch", "causal", "padding", "cache"]}, seed=seed))


@pytest.mark.parametrize(
    ("name", "words"),
    one_in(
        5,
        [
            ("window_replaces_causal_mask", "Position 0 depends on position 1."),
            ("convolution_bias_fills_left_padding", "only with left padding. It depends on the amount of padding"),
            ("chunk_mask_aligned_top_left", "only for chunks of two or more"),
            ("bf16_state_reset_by_finite_gate", "which is in another sequence"),
            ("bf16_activation_scale_per_tensor", "Row 0 depends on row 1."),
        ],
    ),
)
def test_the_message_says_what_the_answer_depends_on(name, words):
    assert words in gp.check_invariants(**cases.BUGS[name]["make"](True)).findings[0].message
