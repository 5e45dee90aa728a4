"""What `check_invariants` refuses, what it does not count as tested, what it leaves behind, and its command."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from gradproof import _torch
from tests.cases.tools import Apply, Net, passes
from tests.cli.test_traces import run


def leaky():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Apply(lambda x: x + F.pad(x, (0, 0, -1, 1)))).eval(), (torch.randn(2, 5, 8),)


def healthy():
    return nn.Sequential(nn.Linear(8, 8), Apply(lambda x: x.cumsum(1))).eval(), (torch.randn(2, 5, 8),)


def by_position(model, x):
    return torch.cat([model(piece) for piece in x.split(1, 1)], 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"expect": "casual"}, "The closest: causal"),
        ({"expect": []}, "expect= is empty"),
        ({"batch_dim": 3}, r"batch_dim=3 is no dim of args\[0\]"),
        ({"batch_dim": 1}, "are both dim 1"),
        ({"batch_dim": 2}, "does not seem to be the rows"),
        ({"sequence_dim": -1, "expect": "causal"}, "seems to be the features"),
        ({"sequence_dim": "1"}, "the number of a dim"),
        ({"mask": torch.ones(2, 5)}, "name of a keyword"),
        ({"mask": "padding", "expect": "padding"}, "takes no 'padding'"),
        ({"decode": 3}, "must be a function"),
        ({"decode": lambda model, x: model(x)[:, -1]}, r"must return the whole output.*\[2, 8\]"),
        ({"decode": lambda model, x: None}, "must return the whole output"),
        ({"decode": lambda model, x: 1 / 0}, "ZeroDivisionError"),
        ({"accumulate": lambda model: None}, "TypeError"),
        ({"make_model": lambda: nn.Linear(2, 2)}, "Missing key"),
        ({"loss": lambda output: output}, "scalar"),
        ({"args": torch.randn(2, 5, 7)}, "The model raised RuntimeError"),
        ({"args": torch.randn(0, 5, 8)}, "is empty"),
        ({"args": (3,)}, "no tensor with a batch"),
        ({"model": torch.sin}, "instance of nn.Module"),
    ],
)
def test_bad_arguments(options, words):
    model, args = healthy()
    with pytest.raises(gp.GradproofError, match=words):
        gp.check_invariants(**{"model": model, "args": args} | options)


class Deaf(nn.Linear):
    def forward(self, x, attention_mask=None, position_ids=None):
        return super().forward(x)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"expect": "padding"}, "never reads kwargs['attention_mask']"),
        ({"expect": "packing"}, "never reads kwargs['position_ids']"),
        ({"expect": "cache"}, "needs decode="),
        ({"expect": "cache", "decode": lambda model, x: model(x)}, "no cache was used"),
        ({"expect": "accumulation", "accumulate": lambda model, batches: None}, "gradients are zero"),
        ({"expect": "checkpointing", "model": Deaf(8, 8).requires_grad_(False)}, "No weight requires a gradient"),
        ({"expect": "causal", "args": torch.randn(2, 1, 8)}, "fewer than 2 real positions"),
        ({"expect": "batch", "model": Apply(torch.sum)}, "No output has an entry for each row"),
        ({"expect": "batch", "model": Apply(lambda x: x * torch.nan)}, "not finite"),
    ],
)
def test_a_variation_that_never_reaches_the_model_proves_nothing(options, words):
    report = gp.check_invariants(**{"model": Deaf(8, 8), "args": torch.randn(2, 5, 8)} | options)
    assert (report.verdict, words in report.summary) == ("inconclusive", True), str(report)


def test_what_is_not_promised_is_left_out_with_a_reason():
    report = passes(gp.check_invariants(*leaky()))
    rows = {row["name"]: row["status"] for row in report.coverage}
    assert [name for name, status in rows.items() if status == "verified"] == [
        "repeat",
        "batch",
        "checkpointing",
        "reload",
    ]
    assert "Left out causal: nothing says that the model is causal." in report.notes


def test_one_fault_is_one_finding():
    (finding,) = gp.check_invariants(*leaky(), decode=by_position).findings
    assert (finding.evidence["property"], finding.evidence["also_breaks"]) == ("causal", ["cache"])


@pytest.mark.parametrize(("allow", "verdict"), [("1", "pass"), ("causal", "pass"), ("0", "fail")])
def test_allow(allow, verdict):
    assert gp.check_invariants(*leaky(), expect="causal", allow=allow).verdict == verdict


@pytest.mark.parametrize(("window", "has_note"), [(16, True), (3, False)])
def test_an_input_within_a_window_gets_a_note(window, has_note):
    model, args = healthy()
    model[1].sliding_window = window
    assert (
        any("sliding window of 16" in note for note in gp.check_invariants(model, args, expect="causal").notes)
        == has_note
    )


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(
        Net(lambda self, x: self.log.append(1) or self.norm(x), norm=nn.BatchNorm1d(5), log=[]), nn.Dropout()
    )
    model.append(nn.Linear(8, 8).eval()).bfloat16()
    model[2].weight.grad = gradient = torch.ones(8, 8).bfloat16()
    x = torch.randn(2, 5, 8).bfloat16()

    def world():
        tensors = [(each.data_ptr(), each.dtype, each.tolist()) for each in [x, *model.state_dict().values()]]
        attributes = [(module.training, sorted(vars(module))) for module in model.modules()]
        return tensors, attributes, list(model[0].log), torch.get_rng_state().tolist(), dict(vars(torch.Tensor))

    before = world()
    gp.check_invariants(model, x, accumulate=lambda m, parts: [m(*each).sum().backward() for each in parts])
    assert world() == before
    assert (model[2].weight.grad is gradient, model[2].bias.grad) == (True, None)


def test_a_graph_that_waits_for_its_backward_and_a_hook_that_steps_notice_nothing():
    (model, (x,)), heard = healthy(), []
    model[0].weight.register_post_accumulate_grad_hook(heard.append)
    loss = model(x.requires_grad_()).sum()
    passes(gp.check_invariants(model, x))
    assert heard == []
    loss.backward()
    assert (len(heard), model[0].weight.grad.dtype) == (1, torch.float32)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [torch.compile, lambda model: torch.jit.trace(model, torch.randn(2, 5, 8))])
def test_a_compiled_or_traced_model(wrap):
    (model, args), (other, _) = leaky(), healthy()
    assert gp.check_invariants(wrap(model), args, expect="causal").verdict == "fail"
    passes(gp.check_invariants(wrap(other), args))


@pytest.mark.parametrize("name", ["DTYPES", "OPERATORS", "MODULE_CALLS"])
def test_a_release_that_hides_something_is_named(name, monkeypatch):
    monkeypatch.setattr(getattr(_torch, name), "works", lambda: False)
    report = gp.check_invariants(*leaky(), expect="causal")
    assert (report.verdict, f"in torch {torch.__version__}" in report.summary) == ("inconclusive", True)


def test_the_command_and_its_picture(tmp_path):
    files = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    result = run("invariants", f"{__file__}:leaky", "--expect", "batch,causal", *files)
    assert (result.exit_code, "property   causal" in result.stdout) == (1, True)
    grid = json.loads((tmp_path / "r.json").read_text())["findings"][0]["evidence"]["dependence"]
    assert grid["leaks"] == [[0, 1], [1, 2], [2, 3], [3, 4]]
    page = (tmp_path / "r.html").read_text()
    assert (page.count('class="leak"'), page.count('class="depends"'), "A script that reproduces it" in page) == (
        4,
        5,
        True,
    )

    assert run("invariants", f"{__file__}:healthy", "--expect", "causal", "--dtype", "bfloat16").exit_code == 0
    assert run("invariants", f"{__file__}:healthy", "--decode", f"{__file__}:by_position").exit_code == 1
    assert run("invariants", f"{__file__}:healthy", "--make-model", f"{__file__}:healthy").exit_code == 0
    assert run("invariants", f"{__file__}:healthy", "--expect", "cache").exit_code == 3
    unknown = run("invariants", f"{__file__}:healthy", "--expect", "cash")
    assert (unknown.exit_code, "Traceback" in unknown.stderr) == (2, False)


def test_checkpointing_is_not_verified_by_gradients_that_are_all_zero():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(3, 4)
    passes(gp.check_invariants(model, x, expect=["checkpointing"], loss=lambda out: 1 + out.sum()))
    report = gp.check_invariants(model, x, expect=["checkpointing"], loss=lambda out: 1 + 0 * out.sum())
    assert report.verdict == "inconclusive" and "Every gradient is zero" in report.summary
