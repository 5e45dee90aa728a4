"""Each check on a device without float64, both ways. `test_no_float64.py` runs this file in a process of its own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.cases import decoder, gradient_cases, sweeps
from tests.cases.awkward_cases import custom
from tests.cases.tools import Apply, mlp, only_finding, passes, randn, scaled
from tests.cases.training import Classifier, Language, Mixture, record_once, reordered, train
from tests.devices import stand_in
from tests.devices.stand_in import DEVICE
from tests.gradients.test_cuts import CUTS


def values(*shape, **options):
    return randn(*shape, **options).detach().to(DEVICE).requires_grad_()


def tied_on_the_device(model):
    """Torch makes new parameters when it moves a module to a plug-in's device, which loses the decoder's tie."""
    model = copy.deepcopy(model).to(DEVICE)
    model.head.weight = model.embed.weight
    return model


def ran_on_the_cpu(report, why="which has no float64"):
    return f"The float64 shadow ran on the CPU and not on {DEVICE}, {why}." in report.notes


def test_the_stand_in_refuses_float64_and_cpu_tensors():
    with pytest.raises(TypeError, match="does not support float64"):
        values(2).double()
    with pytest.raises(RuntimeError, match="all tensors"):
        values(2) + torch.ones(2)


MODELS = {
    "attention": lambda: nn.TransformerEncoderLayer(16, 4, 32, dropout=0.0),
    "dropout": lambda: nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2)),
    "convolution": lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.MaxPool2d(2)),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "new tensors": lambda: Apply(lambda x: x * torch.arange(16, device=x.device) + torch.randn_like(x).tril()),
    "round trip": lambda: Apply(lambda x: x.cpu().double().sin().to(x.dtype).to(x.device)),
    "indexing": lambda: Apply(lambda x: x[torch.tensor([0, 0, 2])][..., x[0, 0] > 0]),
}


@pytest.mark.parametrize("dtype", sweeps.one_in(2, [torch.bfloat16, torch.float32]), ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_gradients(name, dtype):
    model, x, wrong = MODELS[name]().to(DEVICE, dtype), values(4, 8, 16, dtype=dtype), scaled(1.01)
    assert ran_on_the_cpu(passes(gp.check(model, x)))
    assert only_finding(gp.check_gradients(lambda x: model(wrong(x)), x)).names == ("args[0]",)
    assert all(tensor.device == DEVICE for tensor in model.state_dict().values())


@pytest.mark.parametrize("name", sweeps.one_in(5, gradient_cases.BUGS, start=1))
def test_public_bugs(name):
    case = gradient_cases.BUGS[name]
    for faulty, verdict in ((True, "fail"), (False, "pass")):
        function, args = case["make"](faulty)
        function = function.to(DEVICE) if isinstance(function, nn.Module) else function
        args = tuple(arg.detach().to(DEVICE).requires_grad_(arg.requires_grad) for arg in args)
        with DEVICE:
            report = gp.check_gradients(function, args, order=case["order"])
        assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("options", [{"order": 2}, {"forward_mode": True}, {"exhaustive": True}], ids=str)
def test_options(options):
    args = values(2, 4), values(4, 4)
    passes(gp.check_gradients(lambda x, w: (x @ w).tanh(), args, **options))
    assert gp.check_gradients(lambda x, w: (x @ w) * x.detach(), args, **options).verdict == "fail"


@pytest.mark.parametrize("cut", [cut for cut in CUTS if "numpy" not in cut.__name__], ids=lambda cut: cut.__name__)
def test_cuts(cut):
    assert only_finding(gp.check(mlp(cut).to(DEVICE), values(4, 16)), "cut-gradient").site == "1"


def square(slope, offset=0.0):
    """A kernel that runs outside torch."""
    return custom(
        lambda x: torch.from_numpy(x.detach().cpu().numpy() ** 2 + offset).to(x.device), lambda x, g: slope * x * g
    )


def test_an_opaque_kernel():
    passes(gp.check(mlp(square(2)).to(DEVICE), values(4, 16)))
    assert only_finding(gp.check(mlp(square(2.2)).to(DEVICE), values(4, 16))).site == "1"


def test_a_nan_is_named():
    report = gp.check(mlp(lambda x: (x * 0).sqrt()).to(DEVICE), values(4, 16))
    assert only_finding(report, "non-finite-gradient").site == "1"


def test_the_generator_is_kept():
    model, x = MODELS["dropout"]().to(DEVICE), values(4, 16)
    torch.rand(3, device=DEVICE)
    state = torch.standin.get_rng_state()
    passes(gp.check(model, x))
    passes(gp.compare(model, reordered(model), x))
    assert torch.equal(state, torch.standin.get_rng_state())
    model(x)
    assert not torch.equal(state, torch.standin.get_rng_state())


DAMAGE = {
    "different-code": lambda model: setattr(model[1], "eps", 1e-4),
    "different-weights": lambda model: model[1].weight.data.mul_(1.1),
    "lost-precision": lambda model: model[1].register_forward_hook(lambda module, args, y: y.bfloat16().to(y)),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("home", ["cpu", DEVICE], ids=str)
def test_compare(home, kind):
    reference = mlp(nn.LayerNorm(16), torch.tanh).to(home)
    candidate, x = reordered(reference).to(DEVICE), randn(4, 16).detach().to(home).requires_grad_()
    assert ran_on_the_cpu(passes(gp.compare(reference, candidate, x)))
    DAMAGE[kind](candidate)
    finding = only_finding(gp.compare(reference, candidate, x), kind)
    assert finding.site == "1" or finding.names == ("1.weight",)


@pytest.mark.parametrize("order", [1, -1])
def test_compare_with_float64_on_the_cpu(order):
    model = mlp(nn.LayerNorm(16), torch.tanh)
    pair = (copy.deepcopy(model).double(), model.to(DEVICE))[::order]
    x = randn(4, 16).detach().to(pair[0][0].weight)
    passes(gp.compare(*pair, x))
    model[1].eps = 1e-4
    assert only_finding(gp.compare(*pair, x), "different-code").site == "1"


@pytest.mark.parametrize("opaque", [False, True])
def test_compare_with_an_opaque_kernel(opaque):
    reference, x = mlp(square(2) if opaque else torch.square).to(DEVICE), values(4, 16)
    candidate = copy.deepcopy(reference)
    candidate[1].function = square(2)
    passes(gp.compare(reference, candidate, x))
    for faulty in (square(2, offset=0.01), square(2.2)):
        candidate[1].function = faulty
        assert [finding.site for finding in gp.compare(reference, candidate, x).findings] == ["1"]


@pytest.mark.parametrize(("home", "dtype"), [(DEVICE, torch.float32), ("cpu", torch.float64)], ids=str)
def test_compare_where_rounding_picks_other_experts(home, dtype):
    model, x = Mixture.model(), randn(512, 32).detach()
    candidate = copy.deepcopy(model).to(DEVICE, torch.bfloat16)
    report = passes(gp.compare(model.to(home, dtype), candidate, x.to(home, dtype)))
    assert "formulas were compared in float32" in " ".join(report.notes), report


@pytest.mark.heavy
def test_compare_across_dtypes():
    reference, ids = decoder.build().to(DEVICE), decoder.tokens().to(DEVICE)
    candidate = copy.deepcopy(reference).bfloat16()
    passes(gp.compare(reference, candidate, ids))
    candidate.layers[1].mlp.act.register_forward_hook(lambda module, args, y: scaled(1.01)(y))
    assert [finding.site for finding in gp.compare(reference, candidate, ids).findings] == ["layers.1.mlp.act"]


@pytest.mark.heavy
def test_a_kernel_from_the_catalogue():
    options = {"devices": [DEVICE], "dtypes": ["float32"]}
    passes(gp.check_op("softmax", torch.softmax, **options))
    assert gp.check_op("softmax", lambda x, dim: x.exp() / x.exp().sum(dim, keepdim=True), **options).verdict == "fail"


def test_a_kernel_on_samples():
    wrong, options = scaled(1.01), {"samples": [values(4)], "dtypes": ["float32", "float64"]}
    passes(gp.check_op(F.silu, lambda x: x * x.sigmoid(), **options))
    assert gp.check_op(F.silu, lambda x: wrong(F.silu(x)), **options).verdict == "fail"


@pytest.mark.parametrize("detail", sweeps.one_in(2, ["full", "sketch"]))
def test_recording(detail, tmp_path):
    def each(model, step):
        if step == 1:
            model.layers[0].mlp.act.register_forward_hook(lambda module, args, y: scaled(1.01)(y))

    model, options = Language.model(), {"detail": detail, "length": 2}
    cpu, moved = train(Language, model, tmp_path / "cpu", **options), tied_on_the_device(model)
    passes(gp.diff(cpu, train(Language, moved, tmp_path / "healthy", **options)))
    broken = train(Language, moved, tmp_path / "broken", each=each, **options)
    for reference in (cpu, moved) if detail == "full" else (cpu,):
        assert [(f.step, f.site) for f in gp.diff(reference, broken).findings] == [(1, "layers.0.mlp.act")]


def test_a_recorded_dropout_is_drawn_again(tmp_path):
    model = Classifier.model().to(DEVICE)
    passes(gp.diff(model, train(Classifier, reordered(model), tmp_path / "a", length=2)))


@pytest.mark.parametrize("order", [1, -1])
def test_a_live_reference_on_the_other_device(order, tmp_path):
    model = mlp(nn.LayerNorm(16), torch.tanh)
    reference, recorded = (copy.deepcopy(model).double(), model.to(DEVICE))[::order]
    trace = record_once(recorded, [randn(4, 16).detach().to(recorded[0].weight)], tmp_path)
    passes(gp.diff(reference, trace))
    reference[1].eps = 1e-3
    assert only_finding(gp.diff(reference, trace), "different-code").site == "1"


def test_ties():
    model, ids = tied_on_the_device(decoder.build()), decoder.tokens().to(DEVICE)
    passes(gp.check_ties(model, expected=decoder.build(), checkpoint=decoder.build().state_dict(), args=ids))
    model.load_state_dict(model.state_dict(), assign=True)
    assert gp.check_ties(model).findings[0].kind == "half-tie"


def test_explain():
    model, ids = nn.Sequential(nn.Embedding(30, 16), mlp(torch.tanh), nn.Flatten()), torch.randint(30, (5, 7))
    cpu, moved = gp.explain(model, ids), gp.explain(copy.deepcopy(model).to(DEVICE), ids.to(DEVICE))
    assert moved.converged and str(moved)
    assert torch.allclose(moved.attributions["0"].cpu(), cpu.attributions["0"], atol=1e-4)


def test_a_device_with_float64_is_spared_on_request():
    model, broken, x = mlp(torch.tanh).to(DEVICE), mlp(scaled(1.01)).to(DEVICE), values(4, 16)
    with stand_in.with_float64() as widened:
        for check in (gp.check, lambda model, x, **options: gp.compare(model, reordered(model), x, **options)):
            assert ran_on_the_cpu(passes(check(model, x, shadow_device="cpu")), "as was asked")
        assert only_finding(gp.check(broken, x, shadow_device="cpu")).site == "1"
        assert widened == []
        assert "on the CPU" not in str(passes(gp.check(model, x)))
        assert widened
