"""`compare` and a diff of two full traces share their matcher and their diagnosis, so they must give one answer."""

import copy
import math
import tempfile
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import gradproof as gp
from tests.cases.tools import only_finding, passes, scaled

WIDTH = 8


def diff_of(reference, candidate, x, live=False, detail="full"):
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "reference"), Path(folder, "candidate")
        for model, path in zip((reference, candidate), paths, strict=True):
            torch.manual_seed(0)
            with gp.record(model, path, detail=detail):
                model(x).square().mean().backward()
            model.zero_grad()
        return gp.diff(reference if live else paths[0], paths[1])


def both_reports(reference, candidate, x):
    return gp.compare(reference, candidate, x), diff_of(reference, candidate, x)


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


class Dense(nn.Module):
    """A linear layer as other frameworks store it: transposed, and under other names."""

    def __init__(self, linear, factor=1.0):
        super().__init__()
        self.kernel = nn.Parameter(linear.weight.detach().T.contiguous() * factor)
        self.offset = nn.Parameter(linear.bias.detach().clone())

    def forward(self, x):
        return x @ self.kernel + self.offset


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.out((q @ k.mT / WIDTH**0.5 + mask).softmax(-1) @ v)


class CausalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.scores = -math.inf, Scores()

    def forward(self, x):
        return x + self.scores(x, torch.full((x.shape[1],) * 2, self.hidden).triu(1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 12), nn.GELU(), nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Norm(nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH)
        nn.init.normal_(self.weight, 1, 0.2)
        nn.init.normal_(self.bias, 0, 0.2)

    def forward(self, x):
        return x + super().forward(x)  # a bare norm would undo a shift or a scaling before it


LAYERS = [lambda: nn.Linear(WIDTH, WIDTH), Norm, nn.Tanh, nn.SiLU, Residual, CausalAttention]


def random_model(kinds):
    """Between two linear layers, so that every site gets a gradient and sends one back."""
    layers = [nn.Linear(5, WIDTH), *(LAYERS[kind]() for kind in kinds), nn.Linear(WIDTH, 3)]
    return named(**{f"layer{letter}": layer for letter, layer in zip("abcdefgh", layers, strict=False)})


def ported(model, rename, transpose):
    """A healthy copy with other conventions."""
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        if isinstance(module, CausalAttention):
            module.hidden = -1e4
        for name, child in module.named_children():
            if transpose and isinstance(child, nn.Linear):
                setattr(module, name, Dense(child))
    return named(**{f"{name}_port": layer for name, layer in model.named_children()}) if rename else model


def changing_output(change):
    def plant(module):
        forward = module.forward
        module.forward = lambda *args: change(forward(*args))

    return plant


def scaling_weight(module):
    next(module.parameters()).data *= 1.02


def shifting_weight(module):
    list(module.parameters())[-1].data += 0.3


FAULTS = {
    "scaled output": ("different-code", changing_output(lambda y: 1.01 * y)),
    "shifted output": ("different-code", changing_output(lambda y: y + 0.02)),
    "rolled output": ("different-code", changing_output(lambda y: y.roll(1, -1))),
    "scaled weight": ("different-weights", scaling_weight),
    "shifted weight": ("different-weights", shifting_weight),
    "stray cast": ("lost-precision", changing_output(lambda y: y.bfloat16().float())),
    "wrong backward": ("different-gradient", changing_output(scaled(1.05))),
    "detached": ("cut-gradient", changing_output(lambda y: y.detach())),
    "half detached": ("cut-gradient", changing_output(lambda y: (y + y.detach()) / 2)),
}


def sites_for(model, kind):
    """A weight's fault needs a weight of its own. The last layer is left whole, so that there is a backward."""
    modules = dict(list(model.named_modules())[1:-1])
    if kind == "different-weights":
        return [site for site, module in modules.items() if list(module.parameters(recurse=False))]
    return list(modules)


def check_agreement(fault, kinds, rename, transpose, place, seed):
    torch.manual_seed(seed)
    reference, x = random_model(kinds), torch.randn(3, 6, 5)
    candidate = ported(reference, rename, transpose)
    for report in both_reports(reference, candidate, x):
        passes(report)

    kind, plant = FAULTS[fault]
    sites = sites_for(candidate, kind)
    site = sites[place % len(sites)]
    plant(candidate.get_submodule(site))
    for report in both_reports(reference, candidate, x):
        assert only_finding(report, kind).site == site, str(report)


CASES = {
    "kinds": st.lists(st.integers(0, len(LAYERS) - 1), min_size=1, max_size=4),
    "rename": st.booleans(),
    "transpose": st.booleans(),
    "place": st.integers(0, 30),
    "seed": st.integers(0, 10_000),
}
SEEDED = settings(
    derandomize=True, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("fault", FAULTS)
@settings(SEEDED, max_examples=3)
@given(case=st.fixed_dictionaries(CASES))
def test_same_kind_and_site(fault, case):
    check_agreement(fault, **case)


@pytest.mark.heavy
@pytest.mark.parametrize("fault", FAULTS)
@settings(SEEDED, max_examples=30)
@given(case=st.fixed_dictionaries(CASES))
def test_same_kind_and_site_on_many_models(fault, case):
    check_agreement(fault, **case)


@pytest.mark.parametrize("hidden", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_any_large_mask_is_as_good_as_infinity_and_hides_no_later_fault(hidden):
    reference, x = named(attn=CausalAttention(), act=nn.GELU(), head=nn.Linear(WIDTH, 4)), torch.randn(2, 6, WIDTH)
    port = copy.deepcopy(reference)
    port.attn.hidden = hidden
    for report in both_reports(reference, port, x):
        passes(report)
    port.act = nn.ReLU()
    for report in both_reports(reference, port, x):
        assert only_finding(report, "different-code").site == "act"


def test_a_mask_that_is_too_mild_is_a_fault():
    reference, x = named(attn=CausalAttention(), head=nn.Linear(WIDTH, 4)), torch.randn(2, 6, WIDTH)
    port = copy.deepcopy(reference)
    port.attn.hidden = -5.0
    for report in both_reports(reference, port, x):
        assert only_finding(report, "different-code").site == "attn"


def test_a_transposed_port_with_one_weight_off_names_that_weight():
    a, b, c, x = nn.Linear(6, 16), nn.Linear(16, 12), nn.Linear(12, 3), torch.randn(8, 6)
    reference = named(fc1=a, act1=nn.Tanh(), fc2=b, act2=nn.Tanh(), fc3=c)
    port = named(d0=Dense(a), t0=nn.Tanh(), d1=Dense(b), t1=nn.Tanh(), d2=Dense(c))
    for report in both_reports(reference, port, x):
        passes(report)
    port.d1 = Dense(b, 1.01)
    for report in both_reports(reference, port, x):
        found = only_finding(report, "different-weights")
        assert (found.site, found.names) == ("d1", ("d1.kernel",)) and "scaled by 1.01" in found.message


class OwnLinear(nn.Linear):
    pass


def test_a_square_matrix_that_was_transposed_by_mistake_is_named_in_another_class_too():
    reference, x = random_model([0]), torch.randn(3, 6, 5)
    port = copy.deepcopy(reference)
    port.layerb = OwnLinear(WIDTH, WIDTH)
    port.layerb.load_state_dict({"weight": reference.layerb.weight.T, "bias": reference.layerb.bias})
    for report in both_reports(reference, port, x):
        assert only_finding(report, "different-weights").message.startswith("layerb.weight is transposed. Check")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_norm_that_rounds_its_result_loses_precision(dtype):
    reference, x = named(up=nn.Linear(5, WIDTH), norm=Norm(), down=nn.Linear(WIDTH, 4)), torch.randn(10, 5)
    port = copy.deepcopy(reference)
    changing_output(lambda y: y.to(dtype).float())(port.norm)
    for report in both_reports(reference, port, x):
        found = only_finding(report, "lost-precision")
        assert found.site == "norm" and str(dtype).removeprefix("torch.") in found.message


class NormAroundOne(nn.Module):
    """Stores its scale minus one, under the usual name."""

    def __init__(self, norm, offset=1.0):
        super().__init__()
        self.weight, self.offset = nn.Parameter(norm.weight.detach() - 1), offset

    def forward(self, x):
        return nn.functional.rms_norm(x, (WIDTH,), eps=1e-6) * (self.offset + self.weight)


def test_a_weight_in_another_convention_is_blamed_only_if_its_site_is_wrong():
    reference, x = named(up=nn.Linear(5, WIDTH), norm=nn.RMSNorm(WIDTH, eps=1e-6)), torch.randn(10, 5)
    port = named(up=copy.deepcopy(reference.up), norm=NormAroundOne(reference.norm))
    for report in both_reports(reference, port, x):
        passes(report)
    port.norm.offset = 0.0
    for report in both_reports(reference, port, x):
        assert only_finding(report, "different-weights").names == ("norm.weight",)


@pytest.mark.parametrize("site", ["layerb.act", "layerb"])
def test_a_gradient_that_only_the_reference_cuts_is_no_cut_of_the_candidate(site):
    reference, x = random_model([4]), torch.randn(3, 6, 5)
    port, block = copy.deepcopy(reference), reference.layerb
    if site == "layerb":
        block.forward = lambda x: x + block.down(block.act(block.up(x)).detach())
    else:
        changing_output(torch.Tensor.detach)(block.act)
    for report in both_reports(reference, port, x):
        found = only_finding(report, "different-gradient")
        assert found.site == site and "Only the reference" in found.message


def test_the_first_site_with_another_shape_is_named():
    reference, x = named(up=nn.Linear(5, WIDTH), head=nn.Linear(WIDTH, 4), act=nn.Tanh()), torch.randn(10, 5)
    port = copy.deepcopy(reference)
    port.head = nn.Linear(WIDTH, 3)
    for report in both_reports(reference, port, x):
        assert only_finding(report, "different-code").site == "head"


@pytest.mark.parametrize("fault", ["stray cast", "wrong backward", "half detached", "scaled output"])
def test_a_live_reference_agrees_too(fault):
    reference, x = random_model([4, 1]), torch.randn(3, 6, 5)
    port, (kind, plant) = ported(reference, rename=True, transpose=True), FAULTS[fault]
    passes(diff_of(reference, port, x, live=True))
    plant(port.layerb_port.act)
    assert only_finding(diff_of(reference, port, x, live=True), kind).site == "layerb_port.act"


def test_a_square_matrix_that_was_not_transposed_in_loading_gets_a_hint():
    reference, x = random_model([0]), torch.randn(3, 6, 5)
    port = ported(reference, rename=False, transpose=True)
    port.layerb.kernel.data = reference.layerb.weight.detach().clone()
    for report in both_reports(reference, port, x):
        assert "layerb.kernel is not: transpose it" in only_finding(report, "different-code").message


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(40, 24), nn.Linear(40, 24)

    def forward(self, x):
        return torch.cat([self.left(x), self.right(x)], -1)


def split_and_fused():
    """The bias comes before a norm, so its gradient is all noise."""
    reference = named(first=Halves(), norm=nn.BatchNorm1d(48), act=nn.Tanh(), head=nn.Linear(48, 4))
    port = copy.deepcopy(reference)
    port.first = nn.Linear(40, 48)
    for name, weight in port.first.named_parameters():
        weight.data = torch.cat([getattr(half, name).detach() for half in reference.first.children()])
    return reference, port


@pytest.mark.parametrize("factor", [1.01, 2.0, 0.0, -1.0])
def test_the_gradient_of_a_fused_weight_is_compared(factor):
    (reference, port), x = split_and_fused(), torch.randn(32, 40)
    for report in both_reports(reference, port, x):
        passes(report)
    port.first.weight.register_hook(lambda gradient: factor * gradient)
    reports = [gp.compare(reference, port, x)]
    if factor != -1:  # a trace has only the norm
        reports += [diff_of(reference, port, x, detail=detail) for detail in ("full", "sketch")]
    for report in reports:
        found = only_finding(report, "different-gradient")
        assert found.site == "first" and "first.weight" in found.names


@pytest.mark.parametrize("seed", range(3))
def test_a_fused_bias_may_drift_on_noise_but_hides_no_larger_fault(seed, tmp_path):
    def train(model, path, factor=1.0):
        model, batches = copy.deepcopy(model), torch.randn(4, 32, 40, generator=torch.Generator().manual_seed(seed))
        optimizer = torch.optim.AdamW(model.parameters())
        with gp.record(model, tmp_path / path, optimizer=optimizer):
            for step, x in enumerate(batches):
                if step == 1:
                    changing_output(lambda y: factor * y)(model.first)
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return tmp_path / path

    torch.manual_seed(seed)
    reference, port = split_and_fused()
    before = train(reference, "reference")
    passes(gp.diff(before, train(port, "healthy")))
    found = only_finding(gp.diff(before, train(port, "faulty", 1.03)), "different-code")
    assert (found.step, found.site) == (1, "first")


@pytest.mark.parametrize("factor", [0.99, 1.01, 2.0])
def test_a_constant_factor_on_zeros_is_a_wrong_gradient_and_no_cut(factor):
    reference, x = random_model([4]), torch.randn(3, 6, 5)
    for weight in reference.layerb.down.parameters():
        weight.data.zero_()
    port = copy.deepcopy(reference)
    changing_output(lambda y: factor * y)(port.layerb.down)
    compared, diffed = both_reports(reference, port, x)
    assert only_finding(diffed, "different-gradient").site == "layerb.down"
    assert only_finding(compared, "different-code").site == "layerb.down"  # it also tries weights that are not zero
