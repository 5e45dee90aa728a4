"""Each known fault is named at its site, with its cause, and its healthy twin passes."""

import pytest

import gradproof as gp
from tests.cases import port_cases

EXPECTED = {
    "onnx_traced_branch": ("different-code", "off by 28%"),
    "onnx_half_mask": ("non-finite-value", "is infinite"),
    "export_training_dropout": ("different-code", "Call .eval() on the model, and export it again"),
    "quant_dropped_zero_point": ("wrong-quantisation", "zero point is lost"),
    "quant_stale_calibration": ("wrong-quantisation", "activations are clipped"),
}
HEAVY = {
    "onnx_resize_coordinates": ("different-code", "coordinate_transformation_mode='asymmetric'"),
    "onnx_norm_eps": ("different-code", "epsilon=1e-05, and the reference eps=1e-12"),
    "export_wrong_decomposition": ("different-code", "off by 1.1%"),
    "quant_scale_axis": ("wrong-quantisation", "scaled on the wrong axis"),
    "flax_tanh_gelu": ("different-code", "tanh approximation"),
    "flax_square_kernel": ("different-weights", "is transposed"),
    "flax_flatten_order": ("different-code", "computed differently in the Flax module"),
}
NAMES = [*EXPECTED, *(pytest.param(name, marks=pytest.mark.heavy) for name in HEAVY)]


def report_of(name, buggy):
    case = port_cases.BUGS[name]["make"](buggy)
    return gp.compare(case["reference"], case["candidate"], case["args"])


def test_every_case_is_listed():
    assert {*EXPECTED, *HEAVY} == set(port_cases.BUGS)


@pytest.mark.parametrize("name", NAMES)
def test_the_bug_is_one_finding_at_its_site(name):
    (finding,) = report_of(name, buggy=True).findings
    kind, words = (EXPECTED | HEAVY)[name]
    assert (finding.site, finding.kind) == (port_cases.BUGS[name]["site"], kind)
    assert words in finding.message
    assert finding.evidence["candidate"]


@pytest.mark.parametrize("name", NAMES)
def test_the_twin_passes(name):
    report = report_of(name, buggy=False)
    assert report.verdict == "pass", report
    assert report.warnings == []
