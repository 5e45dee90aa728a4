"""Programs of torch.export."""

import copy

import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases import flax_ports, port_cases, shipping

IDS = port_cases._ids()


def exported(model, *args, **options):
    return torch.export.export(copy.deepcopy(model), args, **options)


@pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_an_eps_far_below_rounding_is_named(decomposed):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 8)).eval(), 20 * torch.randn(8, 16)
    program = exported(model, x).run_decompositions() if decomposed else exported(model, x)
    assert gp.compare(model, program, x)
    model[1].eps = 1e-6
    (finding,) = gp.compare(model, program, x).findings
    assert (finding.site, finding.evidence["attribute"]["name"]) == ("1", "eps")
    assert finding.evidence["error"] < 1e-7


def test_a_batch_norm_in_train_mode_gets_the_advice_and_keeps_its_statistics():
    model, x = flax_ports.build("resnet")
    program = exported(copy.deepcopy(model).train(), x)
    before = copy.deepcopy(program.state_dict)
    (finding,) = gp.compare(model, program, x).findings
    assert finding.site == "1" and "export it again" in finding.message
    torch.testing.assert_close(program.state_dict, before, rtol=0, atol=0)


def test_an_unstable_formula_is_lost_precision():
    class Naive(nn.LayerNorm):
        def forward(self, x):
            mean = x.mean(-1, keepdim=True)
            return (x - mean) * (x.square().mean(-1, keepdim=True) - mean.square() + self.eps).rsqrt()

    x = 300 + torch.randn(8, 32)
    model, twin = (
        nn.Sequential(norm(32, elementwise_affine=False), nn.Tanh()).eval() for norm in (nn.LayerNorm, Naive)
    )
    (finding,) = gp.compare(model, exported(twin, x), x).findings
    assert (finding.site, finding.kind) == ("0", "lost-precision")


def test_other_sizes_are_tried_within_the_declared_range():
    class Cached(nn.Module):
        """Right for short inputs only, when it is exported."""

        def forward(self, x):
            place = torch.arange(x.shape[1])
            return x + (place % 16 if torch.compiler.is_exporting() else place)[:, None]

    model = nn.Sequential(nn.Embedding(50, 8), Cached(), nn.Linear(8, 8)).eval()
    short, long = (exported(model, IDS, dynamic_shapes=({1: torch.export.Dim("n", max=most)},)) for most in (16, 64))
    assert "dim 1 of args[0] = 7 and 13" in " ".join(gp.compare(model, short, IDS).notes)
    (finding,) = gp.compare(model, long, IDS).findings
    assert (finding.site, finding.evidence["size"]) == ("1", 25)


def test_inputs_that_do_not_fit_are_told():
    model = port_cases._decoder(0)
    program = exported(model, IDS, kwargs={"keep": torch.ones_like(IDS)})
    assert gp.compare(model, program, IDS, {"keep": torch.ones_like(IDS)})
    with pytest.raises(gp.GradproofError, match=r"exported with 1 positional arguments and the keywords \['keep'\]"):
        gp.compare(model, program, IDS)
    with pytest.raises(gp.GradproofError, match="dynamic_shapes="):
        gp.compare(model, program, IDS[:, :5], {"keep": torch.ones(2, 5, dtype=torch.int64)})


def test_a_program_can_be_the_reference_of_an_onnx_file(export):
    model = port_cases._decoder(0)
    twin = copy.deepcopy(model)
    twin.blocks[1].norm2.eps = 1e-3
    assert gp.compare(exported(model, IDS), export(model, IDS), IDS)
    assert [each.site for each in gp.compare(exported(model, IDS), export(twin, IDS), IDS).findings] == [
        "blocks.1.norm2"
    ]


@pytest.mark.heavy
def test_a_quantised_program_passes():
    model = port_cases._decoder(0)
    report = gp.compare(model, torch.export.export(shipping.quantised(model, "int8"), (IDS,)), IDS)
    assert report.ok and sum("format" in row for row in report.sites) == 13
