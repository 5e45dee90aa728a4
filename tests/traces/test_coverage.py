"""What a diff has verified, and the passes that it must not give."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Laplace, Normal

import gradproof as gp
from gradproof._traces.overview import overview
from tests.cases.tools import only_finding, passes
from tests.cases.training import Regression, reordered, train


def statuses(report):
    return {(row["part"], row["name"], row["phase"]): row["status"] for row in report.coverage}


class Returning(nn.Module):
    def __init__(self, result):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.result = nn.Linear(6, 4), result

    def forward(self, x):
        return self.result(self.layer(x))


def called(model, path, rows=5):
    with gp.record(model, path):
        model(torch.randn(rows, 6, generator=torch.Generator().manual_seed(1)))
    return path


def test_each_thing_is_accounted_for(tmp_path):
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    model[0].requires_grad_(False)
    a = train(Regression, model, tmp_path / "a", length=3, exclude="2")
    report = passes(gp.diff(a, train(Regression, reordered(model), tmp_path / "b", length=2, exclude="2")))
    expected = {
        ("step", "step 1", None): "verified",
        ("step", "step 2", None): "not applicable",
        ("output", "output", "forward"): "verified",
        ("site", "3", "backward"): "verified",
        ("site", "2", "forward"): "excluded",
        ("weight", "0.weight", "forward"): "verified",
        ("weight", "0.weight", "backward"): "not applicable",
        ("weight", "3.weight", "update"): "verified",
        ("buffer", "1.running_var", "forward"): "verified",
    }
    assert expected.items() <= statuses(report).items()
    assert report.resolution == max(row["resolution"] or 0 for row in report.coverage) < 1e-2
    assert statuses(passes(overview(str(a), None)))["weight", "3.weight", "update"] == "verified"
    live = passes(gp.diff(model, a))
    assert "(forward and backward)" in live.summary and statuses(live)["weight", "3.weight", "backward"] == "verified"


def test_a_forward_alone_claims_no_backward(tmp_path):
    a = called(Returning(torch.tanh), tmp_path)
    assert all("(forward only)" in passes(gp.diff(side, a)).summary for side in (a, Returning(torch.tanh)))


def test_what_lies_behind_a_zero_weight_is_said(tmp_path):
    model = Regression.model()
    nn.init.zeros_(model[2].weight)
    one, two = (train(Regression, model, tmp_path / str(length), length=length) for length in (1, 2))
    assert "the gradient of 0.weight" in " ".join(passes(gp.diff(one, one)).notes)
    assert statuses(passes(gp.diff(two, two)))["weight", "0.weight", "backward"] == "verified"


@pytest.mark.parametrize("runs", ["copy", "model", "nothing"])
def test_a_model_that_is_not_the_one_in_training(runs, tmp_path):
    model = Regression.model()
    other = copy.deepcopy(model)
    optimizer = torch.optim.SGD((model if runs == "nothing" else other).parameters())
    with gp.record(model, tmp_path, optimizer=optimizer):
        if runs != "nothing":
            (other if runs == "copy" else model)(torch.ones(2, 8)).sum().backward()
        optimizer.step()
    for report in (gp.diff(tmp_path, tmp_path), gp.diff(model, tmp_path), overview(str(tmp_path), None)):
        assert report.verdict == "inconclusive", str(report)
        assert ("holds none" if runs == "model" else "never called") in report.summary


@pytest.mark.parametrize(("result", "rows"), [(torch.tanh, 0), (lambda y: y * torch.nan, 5), (lambda y: object(), 5)])
def test_a_result_that_shows_nothing(result, rows, tmp_path):
    called(Returning(result), tmp_path, rows)
    for reference in (tmp_path, Returning(result)):
        assert gp.diff(reference, tmp_path).verdict == "inconclusive"


RESULTS = {
    "number": lambda y, k: {"y": y, "loss": k * y.sum().item()},
    "lone number": lambda y, k: k * y.sum().item(),
    "count": lambda y, k: (y, int((y > 0).sum()) + k),
    "flag": lambda y, k: (y, k == 1),
    "list": lambda y, k: (y, (k * y[0]).tolist()),
    "array": lambda y, k: (y, k * y.detach().numpy()),
    "lone array": lambda y, k: k * y.detach().numpy(),
    "array scalar": lambda y, k: (y, k * y.detach().numpy().sum()),
    "sparse": lambda y, k: (k * y.relu()).to_sparse(),
    "normal": lambda y, k: Independent(Normal(y, float(k)), 1),
    "categorical": lambda y, k: (y, Categorical(logits=k * y)),
    "class": lambda y, k: (Normal if k == 1 else Laplace)(y, 1.0),
    "object": lambda y, k: types.SimpleNamespace(logits=k * y),
    "indices": lambda y, k: y.argmax(1) if k == 1 else y.argmin(1),
    "one boolean": lambda y, k: (y > 0) ^ (torch.arange(20).view(5, 4) < k),
    "shape": lambda y, k: (y, torch.arange(k)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_that_are_no_plain_tensors(name, tmp_path):
    right, wrong = (Returning(lambda y, k=k: RESULTS[name](y, k)) for k in (1, 2))
    a, b, c = called(right, tmp_path / "a"), called(reordered(right), tmp_path / "b"), called(wrong, tmp_path / "c")
    for reference in (a, right):
        assert not any("Not compared" in note for note in passes(gp.diff(reference, b)).notes)
        assert only_finding(gp.diff(reference, c), "different-code").site == ""


def test_an_object_beside_other_results_is_said_to_be_left_out(tmp_path):
    called(Returning(lambda y: (y, types.SimpleNamespace(keys=y))), tmp_path)
    assert "Not compared: output[1]. It is an object" in " ".join(passes(gp.diff(tmp_path, tmp_path)).notes)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_tensors(layout, tmp_path):
    for name, activation in (("a", nn.ReLU()), ("b", nn.ReLU()), ("c", nn.GELU())):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), activation)
        x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(5, 4)], layout=layout)
        with gp.record(model, tmp_path / name):
            model(x).values().sum().backward()
    passes(gp.diff(tmp_path / "a", tmp_path / "b"))
    assert only_finding(gp.diff(tmp_path / "a", tmp_path / "c"), "different-code").site == "1"
    with pytest.raises(gp.GradproofError, match="nested tensor"):
        gp.diff(model, tmp_path / "c")


@pytest.mark.parametrize("size", [5, 100_000])
def test_sparse_buffers(size, tmp_path):
    def build(value):
        model = Returning(lambda y: torch.sparse.mm(model.edges, y.repeat(size // 5, 1))[:5])
        indices = torch.arange(5).expand(2, 5)
        edges = torch.sparse_coo_tensor(indices, torch.full((5,), value), (size, size), check_invariants=True)
        model.register_buffer("edges", edges)
        return model

    a, b = (called(build(value), tmp_path / str(value)) for value in (1.0, 2.0))
    assert ("Not compared: edges" in " ".join(passes(gp.diff(a, a)).notes)) == (size > 5)
    assert gp.diff(a, b).findings[0].site == ""


def test_lazy_modules(tmp_path):
    for name in "ab":
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        called(model, tmp_path / name)
    passes(gp.diff(tmp_path / "a", tmp_path / "b"))
    with pytest.raises(gp.GradproofError, match="lazy modules"):
        gp.diff(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), tmp_path / "a")


@pytest.mark.parametrize("where", ["value", "gradient"])
def test_the_worst_weight_is_not_hidden_behind_the_first(where, tmp_path):
    def spoil(model, step):
        first, worst = (model[0], model[2]) if where == "value" else (model[2], model[0])
        for weight, factor in ((first.weight, 1.01), (worst.weight, 3.0)):
            if where == "value":
                weight.data.mul_(factor)
            else:
                weight.register_hook(lambda gradient, factor=factor: factor * gradient)

    model = Regression.model()
    a = train(Regression, model, tmp_path / "a", length=1)
    (finding,) = gp.diff(a, train(Regression, model, tmp_path / "b", length=1, each=spoil)).findings
    assert finding.site == ("2" if where == "value" else "0")
