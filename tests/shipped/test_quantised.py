"""Quantised copies: a healthy one passes and is ranked, and a layer that loses more than its format must is named."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.cases import flax_ports, port_cases, shipping
from tests.cases.sweeps import seeds

IDS = port_cases._ids()
SITE = "blocks.1.mlp.up"
pytestmark = pytest.mark.filterwarnings("ignore")


def int4(weight, bias, swapped=False):
    groups = weight.detach().unflatten(1, (-1, 16))
    scale = groups.abs().amax(-1, keepdim=True) / 7
    codes = ((groups / scale).round() + 8).flatten(1).to(torch.uint8)
    low, high = (codes[:, 1::2], codes[:, ::2]) if swapped else (codes[:, ::2], codes[:, 1::2])
    return port_cases._Int4Linear(low | high << 4, scale, bias.detach().clone())


def in_int4(model, site=None, fault=None):
    def make(name, linear):
        is_bad = name == site
        weight = shipping.badly_prepared(linear.weight, fault) if is_bad and fault != "reordered" else linear.weight
        return int4(weight, linear.bias, swapped=is_bad and fault == "reordered")

    return port_cases._with_linears(model, make)


def static_int8(model, headroom, site=None):
    """Each range is `headroom` times what these inputs need, or only that of `site` is."""
    largest, twin = {}, copy.deepcopy(model)
    for name, linear in port_cases._linears(twin).items():
        linear.register_forward_pre_hook(lambda _, x, name=name: largest.update({name: x[0].detach().abs().max()}))
    twin(IDS)
    factors = {name: headroom if site in (None, name) else 1.0 for name in largest}
    return port_cases._with_linears(
        model, lambda name, each: port_cases._StaticInt8Linear(each, factors[name] * largest[name])
    )


def only_finding(model, candidate, args=IDS):
    (finding,) = gp.compare(model, candidate, args).findings
    return finding


@seeds(1, 25)
def test_healthy_copies_pass(seeds):
    for model in map(port_cases._decoder, seeds):
        for candidate in (
            in_int4(model),
            static_int8(model, 4.0),
            static_int8(model, 0.95),
            shipping.quantised(model, "torch.ao"),
        ):
            report = gp.compare(model, candidate, IDS)
            assert report.ok, report


@pytest.mark.parametrize("fault", ["clipped", "offset", "reordered", "scaled"])
def test_a_bad_int4_layer_is_named_with_how(fault):
    model = port_cases._decoder(0)
    finding = only_finding(model, in_int4(model, "blocks.1.mlp.down", fault))
    assert (finding.site, finding.kind) == ("blocks.1.mlp.down", "wrong-quantisation")
    assert (finding.evidence["how"], finding.evidence["format"]) == (fault, "int4 in groups of 16")


def test_the_same_slip_in_every_layer_is_one_finding():
    model = port_cases._decoder(0)
    candidate = port_cases._with_linears(model, lambda _, each: int4(each.weight, each.bias, swapped=True))
    finding = only_finding(model, candidate)
    assert (finding.evidence["sites"], finding.evidence["how"]) == (list(port_cases._linears(model)), "reordered")


def test_an_int8_layer_is_held_to_far_less_than_int4_may_lose():
    model = port_cases._decoder(0)
    candidate = static_int8(model, 1.0)
    candidate.get_submodule(SITE).weight_scale *= 1.03
    assert only_finding(model, candidate).site == SITE


@pytest.mark.parametrize(("headroom", "how"), [(0.5, "clipped"), (40.0, "too coarse")])
def test_a_bad_range_is_named(headroom, how):
    model = port_cases._decoder(0)
    finding = only_finding(model, static_int8(model, headroom, SITE))
    assert (finding.site, finding.evidence["how"]) == (SITE, how)


class Opaque(nn.Module):
    """Float weights, a little noise, and a table of integers that it happens to hold."""

    def __init__(self, linear, noise):
        super().__init__()
        self.weight, self.bias, self.noise = linear.weight, linear.bias, noise
        self.register_buffer("table", torch.arange(linear.weight.numel()).to(torch.int8).view_as(linear.weight))

    def forward(self, x):
        result = x.numpy() @ self.weight.detach().numpy().T + self.bias.detach().numpy()
        return torch.from_numpy(result * (1 + self.noise * (result > 0)).astype("float32"))


@pytest.mark.parametrize("noise", [0.0, 0.003])
def test_an_opaque_layer_that_is_inaccurate_is_not_excused(noise):
    model = port_cases._decoder(0)
    candidate = in_int4(model)
    candidate.set_submodule(SITE, Opaque(model.get_submodule(SITE), noise))
    findings = gp.compare(model, candidate, IDS).findings
    assert [(each.site, each.kind) for each in findings] == ([(SITE, "different-code")] if noise else [])


def test_a_float_layer_of_a_quantised_model_is_held_to_float32():
    model = port_cases._decoder(0)
    candidate = in_int4(model)
    candidate.blocks[0].norm2.eps = 1e-4
    finding = only_finding(model, candidate)
    assert finding.site == "blocks.0.norm2" and "eps=0.0001" in finding.message


def test_weights_that_were_moved_to_lower_the_outputs_error_pass():
    """As GPTQ does: each column's rounding error is made up for by the later columns."""
    x = torch.randn(512, 8) @ torch.randn(8, 32) + 0.1 * torch.randn(512, 32)
    model = nn.Sequential(nn.Linear(32, 64)).eval()
    weight, upper = model[0].weight.detach().clone(), torch.linalg.cholesky(torch.linalg.inv(x.T @ x), upper=True)
    scale = weight.abs().amax(1) / 5
    for column in range(32):
        error = (weight[:, column] - (weight[:, column] / scale).round().clamp(-7, 7) * scale) / upper[column, column]
        weight[:, column:] -= error[:, None] * upper[column, column:]
    codes = ((weight / scale[:, None]).round() + 8).to(torch.uint8)
    scales = scale[:, None, None].repeat(1, 2, 1)
    layer = port_cases._Int4Linear(codes[:, ::2] | codes[:, 1::2] << 4, scales, model[0].bias.detach())
    assert (weight - model[0].weight).norm() > 0.12 * model[0].weight.norm()
    assert gp.compare(model, nn.Sequential(layer), x)


def test_the_ranking_is_by_the_effect_on_the_output():
    model = port_cases._decoder(0)
    candidate = in_int4(model)
    report = gp.compare(model, candidate, IDS)
    costs = {row["site"]: row["cost"] for row in report.sites if "cost" in row}
    for site, cost in costs.items():
        alone = copy.deepcopy(model)
        alone.set_submodule(site, candidate.get_submodule(site))
        with torch.no_grad():
            assert 0.4 < cost / float((alone(IDS) - model(IDS)).norm() / model(IDS).norm()) < 2.5
    assert len(costs) == 13
    assert [row["site"] for row in report.sites if row.get("keep_in_float")] == ["head"]


def test_a_model_that_is_far_off_in_all_gets_a_warning():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=True) for _ in range(24))).eval()
    for layer in model:
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    report = gp.compare(model, in_int4(model), torch.randn(16, 32))
    assert report.ok and [each.kind for each in report.warnings] == ["lost-precision"]


def statically_quantised(model, x):
    """With torch.ao's eager mode, which fuses the norms and activations into the convolutions."""
    ao = torch.ao.quantization
    wrapped = nn.Sequential(
        ao.QuantStub(), ao.fuse_modules(model, [["0", "1", "2"], ["3", "4"]]), ao.DeQuantStub()
    ).eval()
    wrapped.qconfig = ao.get_default_qconfig(torch.backends.quantized.engine)
    prepared = ao.prepare(wrapped)
    prepared(x)
    return ao.convert(prepared)


def test_static_int8_with_fused_layers_passes_and_a_wrong_fold_is_named():
    source, x = flax_ports.build("resnet")
    model = nn.Sequential(*source[:3], *source[3].branch[:2], nn.Conv2d(8, 4, 1)).eval()
    assert gp.compare(model, statically_quantised(model, x), x)
    twin = copy.deepcopy(model)
    twin[4].running_mean += 0.5
    finding = only_finding(model, statically_quantised(twin, x), x)
    assert (finding.evidence["sites"], finding.evidence["reference_site"]) == (["1.3", "1.4"], "3")
    assert gp.compare(model, statically_quantised(twin, x), x, allow=["1.3"])


@pytest.mark.parametrize(
    "layer", [nn.AdaptiveAvgPool2d(1), nn.Sigmoid(), nn.Tanh(), nn.Upsample(scale_factor=2, mode="bilinear")]
)
def test_a_quantised_step_without_weights_may_round(layer):
    source, x = flax_ports.build("resnet")
    model = nn.Sequential(*source[:3], *source[3].branch[:2], layer).eval()
    candidate = statically_quantised(model, x)
    assert gp.compare(model, candidate, x)
    candidate[1][5] = nn.Sequential(layer, nn.Hardtanh(-0.01, 0.01))
    assert only_finding(model, candidate, x).site.startswith("1.5")


def test_a_clipped_result_of_a_fold_is_told_as_clipped():
    source, x = flax_ports.build("resnet")
    model = nn.Sequential(*source[:3], *source[3].branch[:2]).eval()
    candidate = statically_quantised(model, x)
    candidate[1][3].scale /= 3
    finding = only_finding(model, candidate, x)
    assert (finding.site, finding.evidence["how"]) == ("1.3", "clipped") and "attribute" not in finding.evidence


def test_a_dropped_adapter_is_named():
    model = port_cases._decoder(0)
    candidate = shipping.quantised(model, "torch.ao")
    model.set_submodule(SITE, port_cases._LowRankLinear(model.get_submodule(SITE), 2.0).eval())
    finding = only_finding(model, candidate)
    assert finding.site == SITE and "is missing" in finding.message


def test_simulated_quantisation_passes():
    class Simulated(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.quantiser(self.weight), self.bias)

    def make(_, linear):
        layer = Simulated(linear.in_features, linear.out_features)
        layer.load_state_dict(linear.state_dict())
        layer.quantiser = torch.ao.quantization.default_weight_fake_quant()
        return layer

    model = port_cases._decoder(0)
    assert gp.compare(model, port_cases._with_linears(model, make), IDS)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_a_dynamic_lstm_passes(dtype):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(16, 32, 2, batch_first=True), nn.Linear(32, 12)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    model, x = Tagger().eval(), torch.randn(4, 10, 16)
    assert gp.compare(model, torch.ao.quantization.quantize_dynamic(model, dtype=dtype), x)
    twin = copy.deepcopy(model)
    twin.lstm.weight_hh_l1.data *= 3
    assert only_finding(model, torch.ao.quantization.quantize_dynamic(twin, dtype=dtype), x).site == "lstm"


def test_two_models_with_the_same_codes_are_still_compared_exactly():
    model = in_int4(port_cases._decoder(0))
    twin = copy.deepcopy(model)
    twin.norm.eps = 1.1e-5
    assert "exact arithmetic" in only_finding(model, twin).message


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["int8", "int8 activations", "int4", "float8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchao(kind, dtype):
    model = port_cases._decoder(0)
    assert gp.compare(model, shipping.quantised(copy.deepcopy(model).to(dtype), kind), IDS)
    twin = copy.deepcopy(model)
    twin.get_submodule(SITE).weight.data = shipping.badly_prepared(model.get_submodule(SITE).weight.data, "clipped")
    finding = only_finding(model, shipping.quantised(twin.to(dtype), kind))
    assert (finding.site, finding.evidence["how"]) == (SITE, "clipped")


@pytest.mark.heavy
def test_the_nan_of_torchaos_float8_for_a_row_of_zeros_is_named():
    model = port_cases._decoder(0)
    model.head.weight.data[0] = 0
    finding = only_finding(model, shipping.quantised(model, "float8"))
    assert (finding.site, finding.kind) == ("head", "non-finite-value") and "scale of 0" in finding.message


def test_a_float_model_with_a_table_of_bytes_is_still_compared_backward():
    model = port_cases._decoder(0)
    twin = copy.deepcopy(model)
    twin.blocks[0].attn.register_buffer("mask", torch.ones(32, 32, dtype=torch.uint8).tril())
    assert "forward and backward" in gp.compare(model, twin, IDS).summary


def test_functions_around_both_models_change_nothing():
    model = port_cases._decoder(0)
    healthy, bad = in_int4(model), in_int4(model, SITE, "clipped")
    assert gp.compare(lambda ids: model(ids), lambda ids: healthy(ids), IDS)
    assert only_finding(lambda ids: model(ids), lambda ids: bad(ids)).site == SITE


def test_a_reference_whose_backward_raises_is_still_ranked():
    class InPlace(nn.Module):
        def forward(self, x):
            return x.sigmoid().mul_(2)

    model = nn.Sequential(nn.Linear(32, 32), InPlace(), nn.Linear(32, 32)).eval()
    report = gp.compare(model, in_int4(model), torch.randn(16, 32))
    assert report.ok and [row["site"] for row in report.sites if row.get("cost")] == ["0", "2"]


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_tied_weight_may_be_quantised_for_one_of_its_readers(is_exported):
    model = port_cases._decoder(0)
    model.head.weight = model.embed.weight
    candidate = copy.deepcopy(model)
    candidate.head = int4(model.head.weight, model.head.bias)
    report = gp.compare(model, torch.export.export(candidate, (IDS,)) if is_exported else candidate, IDS)
    assert report.ok and [row["site"] for row in report.sites if "cost" in row] == ["head"]
