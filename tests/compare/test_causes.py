"""Each kind of difference is named at its own site, and its benign twin passes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from tests.cases import decoder, sweeps
from tests.cases.awkward_cases import custom
from tests.cases.tools import Apply, mlp, only_finding, passes, randn, scaled, text_at

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
IDS = decoder.tokens(2, 12)


def small(dtype=torch.float32):
    reference = decoder.build()
    reference.layers = reference.layers[:3]
    return reference, copy.deepcopy(reference).to(dtype)


def swapped(ours, theirs, dtype=torch.float32, **options):
    """Compare two small networks that differ in the function at site "3"."""
    reference = mlp(torch.tanh, ours, torch.tanh)
    candidate = copy.deepcopy(reference)
    candidate[3] = theirs if isinstance(theirs, nn.Module) else Apply(theirs)
    return gp.compare(reference, candidate.to(dtype), randn(32, 16).detach(), **options)


def places(report):
    return [(finding.site, finding.phase) for finding in report.findings]


@pytest.mark.parametrize("dtype", sweeps.one_in(2, [torch.float32, torch.bfloat16]), ids=str)
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda w, layer: w.T, "is transposed"),
        (lambda w, layer: w * 0.5, "is scaled by 0.5"),
        (lambda w, layer: w + 1, "is shifted by +1"),
        (lambda w, layer: torch.randn_like(w) / 11, "never loaded"),
        (lambda w, layer: torch.zeros_like(w), "never loaded"),
        (lambda w, layer: w.flip(0), "in another order"),
        (lambda w, layer: layer.attn.o_proj.weight, "the reference's layers.1.attn.o_proj.weight"),
        (lambda w, layer: w.index_fill(0, torch.tensor([3]), 0), "differs in 128 of its 16,384 elements"),
    ],
)
def test_weights(damage, words, dtype):
    reference, candidate = small(dtype)
    weight = candidate.layers[1].attn.q_proj.weight
    weight.data = damage(weight.data, candidate.layers[1]).detach().clone(memory_format=torch.contiguous_format)
    finding = only_finding(gp.compare(reference, candidate, IDS), "different-weights")
    assert (finding.site, finding.names) == ("layers.1.attn.q_proj", ("layers.1.attn.q_proj.weight",))
    assert words in finding.message


def test_weights_that_went_through_bfloat16_are_one_finding():
    reference, candidate = small()
    finding = only_finding(gp.compare(reference, candidate.bfloat16().float(), IDS), "different-weights")
    assert finding.site == "embed" and "rounded to bfloat16" in finding.message


def test_a_row_that_the_inputs_never_use():
    reference = nn.Embedding(10, 4)
    candidate = copy.deepcopy(reference)
    candidate.weight.data[9] = 0
    assert only_finding(gp.compare(reference, candidate, torch.arange(5)), "different-weights").names == ("weight",)


@DTYPES
def test_independent_bugs_are_separate_findings(dtype):
    class Leaky(decoder.Block):
        def forward(self, x):
            return 1.001 * super().forward(x)

    reference, candidate = small(dtype)
    candidate.layers[0].mlp_norm.eps = 1e-6
    candidate.layers[0].__class__ = Leaky
    candidate.layers[2].mlp.up_proj.weight.data *= 2
    candidate.layers[1].mlp.act = Apply(lambda x: F.silu(scaled(1.01)(x)))
    assert places(gp.compare(reference, candidate, IDS)) == [
        ("layers.0.mlp_norm", "forward"),
        ("layers.0", "forward"),
        ("layers.2.mlp.up_proj", "forward"),
        ("layers.1.mlp.act", "backward"),
    ]


def test_a_bug_in_every_layer_lists_the_layers():
    reference, candidate = small()
    for layer in candidate.layers:
        layer.attn.rotary.base = 50_000.0
    finding = only_finding(gp.compare(reference, candidate, IDS), "different-code")
    assert finding.evidence["sites"] == [f"layers.{i}.attn.rotary" for i in range(3)]
    assert "base=50000.0" in finding.message


def test_low_precision_inside_a_low_precision_model():
    class Rounded(decoder.Rotary):
        def angles(self, x):
            return super().angles(x).to(x.dtype)

    reference, candidate = small(torch.bfloat16)
    candidate.layers[1].attn.rotary.__class__ = Rounded
    finding = only_finding(gp.compare(reference, candidate, decoder.tokens(1, 200)), "lost-precision")
    assert finding.site == "layers.1.attn.rotary"


def in_numpy(function, slope):
    def run(x):
        return function(torch.from_numpy(x.detach().float().numpy())).to(x.dtype)

    return custom(run, lambda x, g: g * slope(torch.from_numpy(x.detach().float().numpy())).to(g.dtype))


def typed_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978846 * (x + 0.044715 * x**3)))


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def noisy(x):
    return x + 0.1 * torch.randn_like(x)


BENIGN = {
    "written out": (F.silu, lambda x: x * x.sigmoid()),
    "constant of 7 digits": (tanh_gelu, typed_gelu),
    "constant in a tensor": (lambda x: x * 3**0.5, lambda x: x * torch.tensor(3**0.5, dtype=x.dtype)),
    "in place": (nn.ReLU(), nn.ReLU(inplace=True)),
    "identity": (nn.Identity(), torch.clone),
    "custom backward": (torch.sin, custom(torch.sin, lambda x, g: g * x.cos())),
    "custom identity": (nn.Identity(), scaled(1.0)),
    "opaque": (torch.sin, in_numpy(torch.sin, torch.cos)),
    "opaque reference": (in_numpy(torch.sin, torch.cos), torch.sin),
    "dropout": (nn.Dropout(0.3), nn.Dropout(0.3)),
    "noise": (noisy, noisy),
    "recomputed noise": (noisy, lambda x: checkpoint(lambda y: noisy(y).clone(), x, use_reentrant=False)),
    "reentrant checkpoint": (torch.sin, lambda x: checkpoint(torch.sin, x, use_reentrant=True)),
    "the same cast": (lambda x: x.bfloat16().to(x.dtype), lambda x: x.bfloat16().to(x.dtype)),
    "the same surrogate": (scaled(-1), scaled(-1)),
    "batch norm": (nn.BatchNorm1d(16), nn.BatchNorm1d(16)),
    "logged": (torch.sin, lambda x: x.sin() if x.sum().item() < 1e9 else x),
}

BUGS = {
    "scale": (torch.sin, lambda x: x.sin() * 1.00001, "different-code", "forward"),
    "dropout rate": (nn.Dropout(0.3), nn.Dropout(0.2), "different-code", "forward"),
    "eval mode": (nn.Dropout(0.3), nn.Dropout(0.3).eval(), "different-code", "forward"),
    "batch norm in eval": (nn.BatchNorm1d(16), nn.BatchNorm1d(16).eval(), "different-code", "forward"),
    "missing bias": (nn.Linear(16, 16), nn.Linear(16, 16, bias=False), "different-weights", "forward"),
    "opaque": (torch.sin, in_numpy(torch.tanh, torch.cos), "different-code", "forward"),
    "opaque backward": (torch.sin, in_numpy(torch.sin, lambda x: 1.1 * x.cos()), "different-gradient", "backward"),
    "backward": (torch.sin, custom(torch.sin, lambda x, g: 1.001 * g * x.cos()), "different-gradient", "backward"),
    "identity backward": (nn.Identity(), scaled(1.001), "different-gradient", "backward"),
    "other surrogate": (scaled(-1), scaled(-0.5), "different-gradient", "backward"),
    "detach": (torch.sin, lambda x: x.sin().detach(), "cut-gradient", "backward"),
    "identity detach": (nn.Identity(), lambda x: x.detach(), "cut-gradient", "backward"),
    "partial detach": (lambda x: x / x.norm(), lambda x: x / x.norm().detach(), "cut-gradient", "backward"),
    "no_grad": (torch.sin, torch.no_grad()(lambda x: x.sin()), "cut-gradient", "backward"),
    "missing detach": (lambda x: x / x.norm().detach(), lambda x: x / x.norm(), "different-gradient", "backward"),
    "NaN": (torch.abs, lambda x: x.log().exp(), "non-finite-value", "forward"),
    "NaN gradient": (torch.relu, lambda x: torch.where(x > 0, x.sqrt() ** 2, 0), "non-finite-gradient", "backward"),
}


@DTYPES
@pytest.mark.parametrize("name", sweeps.one_in(2, BENIGN))
def test_benign(name, dtype):
    for seed in range(3):
        passes(swapped(*copy.deepcopy(BENIGN[name]), dtype, seed=seed))


@DTYPES
@pytest.mark.parametrize("name", sweeps.one_in(2, BUGS))
def test_bug(name, dtype):
    ours, theirs, kind, phase = copy.deepcopy(BUGS[name])
    for seed in range(3):
        finding = only_finding(swapped(ours, copy.deepcopy(theirs), dtype, seed=seed), kind)
        assert (finding.site, finding.phase) == ("3", phase)


def test_source_is_the_line_that_differs():
    def ours(x):
        y = x.sin()
        return y * 2 + x

    def theirs(x):
        y = x.sin()
        y = y * 3
        return y + x

    assert "y * 3" in text_at(only_finding(swapped(ours, theirs), "different-code").source)


def test_backward_that_sums_in_half_precision():
    def repeat(wide):
        def backward(x, g):
            total = torch.zeros_like(x, dtype=torch.float32 if wide else x.dtype)
            for part in g:
                total += part
            return total.to(x.dtype)

        return custom(lambda x: x.expand(600, -1, -1).clone(), backward)

    def ours(x):
        return x.expand(600, -1, -1).clone()

    passes(swapped(ours, repeat(wide=True), torch.bfloat16))
    finding = only_finding(swapped(ours, repeat(wide=False), torch.bfloat16), "lost-precision")
    assert (finding.site, finding.phase) == ("3", "backward")


def test_a_cut_in_a_parents_own_code():
    class Cut(decoder.Block):
        def forward(self, x):
            x = x + self.attn(self.attn_norm(x).detach())
            return x + self.mlp(self.mlp_norm(x))

    reference, candidate = small()
    candidate.layers[1].__class__ = Cut
    finding = only_finding(gp.compare(reference, candidate, IDS), "cut-gradient")
    assert finding.site == "layers.1" and "detach" in text_at(finding.source)


def test_a_lost_tie():
    reference, candidate = small()
    candidate.head.weight = nn.Parameter(candidate.head.weight.detach().clone())
    finding = only_finding(gp.compare(reference, candidate, IDS), "different-gradient")
    assert "tied" in finding.message and "head.weight" in finding.names


def test_the_second_call_of_a_module():
    def model(bug):
        shared = Apply(lambda x: x.sin() * (1.01 if bug and x.shape[1] == 8 else 1))
        torch.manual_seed(0)
        return nn.Sequential(shared, nn.Linear(16, 8), shared)

    assert places(gp.compare(model(False), model(True), randn(4, 16))) == [("0#1", "forward")]


def test_another_shape():
    assert "shape [32, 1, 16]" in only_finding(swapped(torch.sin, lambda x: x[:, None]), "different-code").message
    assert places(swapped(torch.sin, lambda x: x[:, None])) == [("3", "forward")]


@DTYPES
def test_plain_functions(dtype):
    x = randn(16, 64, dtype=dtype)
    passes(gp.compare(lambda x: F.layer_norm(x, (64,)), lambda x: F.rms_norm(x - x.mean(1, True), (64,), eps=1e-5), x))
    report = gp.compare(lambda x: F.layer_norm(x, (64,)), lambda x: F.layer_norm(x, (64,), eps=1e-6), x)
    assert places(report) == [("", "forward")]


def test_allow_include_loss_and_forward_only():
    reference, candidate = small()
    candidate.layers[0].mlp.act = nn.GELU()
    passes(gp.compare(reference, candidate, IDS, allow=["layers.0.mlp.act"]))
    passes(gp.compare(reference, candidate, IDS, allow=["layers.0"]))
    passes(gp.compare(reference, candidate, IDS, include=["layers.[12]"]))
    candidate.layers[2].mlp.act = Apply(lambda x: F.silu(scaled(1.01)(x)))
    last = [("layers.2.mlp.act", "backward")]
    assert places(gp.compare(reference, candidate, IDS, allow="layers.0.*")) == last
    assert places(gp.compare(reference, candidate, IDS, include="layers.2")) == last
    assert (
        places(gp.compare(reference, candidate, IDS, allow="layers.0.*", loss=lambda y: y.logsumexp(-1).mean())) == last
    )
    passes(gp.compare(reference, candidate, IDS, allow="layers.0.*", backward=False))
    assert places(gp.compare(reference, candidate, IDS, backward=False)) == [("layers.0.mlp.act", "forward")]


@pytest.mark.parametrize(
    ("damage", "phase"), [(lambda y: y, None), (lambda y: y * 1.01, "forward"), (scaled(1.01), "backward")]
)
def test_compiled_candidate_is_judged_as_compiled(damage, phase):
    torch.compiler.reset()
    reference = mlp(mlp(torch.tanh), mlp(torch.sin))
    candidate = copy.deepcopy(reference)
    candidate[1] = torch.compile(candidate[1], backend="eager")
    candidate[3] = torch.compile(candidate[3], backend=lambda graph, _: lambda *args: [damage(y) for y in graph(*args)])
    assert places(gp.compare(reference, candidate, randn(8, 16))) == ([("3", phase)] if phase else [])


@pytest.mark.heavy
@DTYPES
def test_inductor(dtype):
    torch.compiler.reset()
    reference = mlp(nn.GELU(), nn.LayerNorm(16), nn.ReLU())
    passes(gp.compare(reference, torch.compile(copy.deepcopy(reference).to(dtype)), randn(64, 16)))


def test_both_models_are_left_as_they_were():
    reference = mlp(nn.BatchNorm1d(16), nn.Dropout(0.1))
    reference[0].weight.grad = torch.ones(16, 16)
    candidate, x = copy.deepcopy(reference).bfloat16(), randn(8, 16).detach()

    def state():
        tensors = [x, *(t for model in (reference, candidate) for t in model.state_dict(keep_vars=True).values())]
        return [
            (t.tolist(), t.dtype, t.requires_grad, id(t.grad), t.data_ptr()) for t in tensors
        ], torch.get_rng_state().tolist()

    before = state()
    passes(gp.compare(reference, candidate, x))
    assert state() == before


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gp.compare(torch.sin, "cos", randn(3)), "The candidate must be"),
        (lambda: gp.compare(torch.sin, lambda x: 1 / 0, randn(3)), "The candidate raised ZeroDivisionError"),
        (lambda: gp.compare(torch.sin, lambda x: None, randn(3)), "candidate returns no tensor"),
        (lambda: gp.compare(torch.sin, torch.sin, randn(3), names=["a"]), "must be a dict"),
        (lambda: gp.compare(torch.sin, torch.sin, randn(3), names={"a.*": "b"}), "same number of"),
    ],
)
def test_misuse(call, words):
    with pytest.raises(gp.GradproofError, match=words):
        call()


@pytest.mark.parametrize("side", [0, 1])
def test_code_after_the_last_child_is_not_blamed_on_that_childs_backward(side):
    models = small()
    models[side].layers[1].mlp.register_forward_hook(lambda module, args, output: 1.01 * output)
    assert places(gp.compare(*models, IDS)) == [("layers.1.mlp", "forward")]


def test_a_model_that_recasts_a_weight_as_it_runs():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.score = nn.Linear(16, 4)

        def forward(self, x):
            return self.score.float()(x.float())

    reference = Router()
    candidate = copy.deepcopy(reference).bfloat16()
    passes(gp.compare(reference, candidate, randn(8, 16)))
    assert candidate.score.weight.dtype == torch.bfloat16


class Experts(nn.Module):
    damage = staticmethod(lambda weights: weights)

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 4), nn.ModuleList(mlp(nn.Tanh()) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            out = out.index_add(0, rows, (expert(x[rows]) * self.damage(weights)[rows, slots, None]).to(x.dtype))
        return out


def test_experts_whose_routing_changes_with_rounding():
    reference, x = mlp(Experts()), randn(1024, 16)
    candidate = copy.deepcopy(reference).bfloat16()
    assert any("which experts" in note for note in passes(gp.compare(reference, candidate, x)).notes)
    assert candidate[0].weight.dtype == torch.bfloat16 and not torch.equal(reference[0].weight, candidate[0].weight)
    candidate[1].damage = lambda weights: weights.detach()
    assert places(gp.compare(reference, candidate, x)) == [("1", "backward")]
    del candidate[1].damage
    candidate[1].experts[2][0].weight.data *= 1.2
    assert places(gp.compare(reference, candidate, x)) == [("1.experts.2.0", "forward")]


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bfloat16, torch.float16),
        pytest.param((torch.bfloat16, torch.float32), marks=pytest.mark.heavy),
        pytest.param((torch.float16, torch.bfloat16), marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_any_two_casts_of_one_model(dtypes):
    reference, candidate = (small(dtype)[1] for dtype in dtypes)
    passes(gp.compare(reference, candidate, IDS))
    candidate.layers[1].mlp_norm.eps = 1e-6
    assert places(gp.compare(reference, candidate, IDS)) == [("layers.1.mlp_norm", "forward")]


def test_a_loss_without_a_gradient_is_inconclusive():
    assert swapped(torch.sin, torch.sin, loss=lambda out: out.sum() * 0).verdict == "inconclusive"


def test_forward_only_sees_inside_torchs_transformer_layer():
    reference = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    candidate = copy.deepcopy(reference)
    candidate.norm2.eps = 1e-6
    assert places(gp.compare(reference, candidate, randn(2, 4, 16), backward=False)) == [("norm2", "forward")]
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_setting_that_changes_nothing_now_is_a_note():
    norms = nn.BatchNorm1d(16).eval(), nn.BatchNorm1d(16, momentum=0.9).eval()
    assert "momentum=0.9" in passes(swapped(*norms)).notes[0]


def test_no_backward_is_claimed_without_a_gradient():
    table = nn.Embedding(5, 3)
    assert "forward and backward" in gp.compare(table, table, torch.arange(5)).summary
    assert "backward" not in gp.compare(table.requires_grad_(False), table, torch.arange(5)).summary


@DTYPES
@pytest.mark.parametrize("fault", ["lost tie", "hook"])
def test_a_weights_own_fault_shows_beside_an_allowed_difference(fault, dtype):
    reference, x = mlp(torch.tanh, torch.tanh), randn(32, 16).detach()
    reference[4].weight = reference[0].weight
    candidate = copy.deepcopy(reference).to(dtype)
    candidate[1] = Apply(torch.sin)
    passes(gp.compare(reference, candidate, x, allow=["1"]))
    if fault == "hook":
        candidate[0].weight.register_hook(lambda gradient: 1.01 * gradient)
    else:
        candidate[4].weight = copy.deepcopy(candidate[0].weight)
    assert "0.weight" in only_finding(gp.compare(reference, candidate, x, allow=["1"]), "different-gradient").names


class ZeroesInPlace(nn.Module):
    """The first layer's output is a view, so after the write its gradient goes past it, to the view's base."""

    def __init__(self):
        super().__init__()
        self.first, self.later = nn.Linear(8, 8), Apply(torch.tanh)

    def forward(self, x):
        x = self.first(x)
        x[:, -1] = 0
        return x + self.later(x)


@pytest.mark.parametrize(
    ("fault", "phase"), [(lambda x: 1.01 * x.tanh(), "forward"), (lambda x: scaled(1.01)(x).tanh(), "backward")]
)
def test_a_site_whose_output_is_changed_in_place_inherits_no_fault_and_keeps_its_own(fault, phase):
    reference, x = ZeroesInPlace(), randn(4, 5, 8)
    candidate = copy.deepcopy(reference)
    candidate.later = Apply(fault)
    assert places(gp.compare(reference, candidate, x)) == [("later", phase)]
    passes(gp.compare(reference, candidate, x, allow=["later"]))
    candidate = copy.deepcopy(reference)
    candidate.first.forward = lambda x: nn.Linear.forward(candidate.first, scaled(1.01)(x))
    assert places(gp.compare(reference, candidate, x)) == [("first", "backward")]
