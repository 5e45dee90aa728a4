"""A torch in which one interception installs without an error and is never reached, as happened to `Function.apply`."""

import contextlib
import copy
import functools
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from gradproof import _torch
from gradproof._cli import app
from tests.cases import gradient_cases, sweeps
from tests.cases.awkward_cases import custom
from tests.cases.tools import ROOT, Apply, mlp, only_finding, passes, randn, scaled
from tests.cases.training import Regression, train
from tests.gradients.test_cuts import CUTS

INTERCEPTIONS = {name: value for name, value in vars(_torch).items() if isinstance(value, _torch.Interception)}
# No case here uses these. The tests of watch and of check_invariants take each away in turn.
TESTED_ELSEWHERE = {"SCALED_LOSSES", "UNSCALINGS", "CLEARINGS", "NORM_CLIPS", "VALUE_CLIPS", "SCHEDULER_STEPS"}
TESTED_ELSEWHERE |= {"SEEDINGS", "FUNCTION_CALLS", "COMPILED_CALLS", "DTYPES"}
TESTED_ELSEWHERE |= {"SCRIPT_CALLS"}  # without it a failing check has findings too many, but no verdict changes
RELEASE = f"in torch {torch.__version__}"


def disable(monkeypatch, name, probed=True):
    monkeypatch.setattr(INTERCEPTIONS[name], "install", lambda listener: contextlib.nullcontext())
    monkeypatch.setattr(INTERCEPTIONS[name], "proven", not probed)


# Each case takes whether it is faulty and a folder, and returns a report.


def public_bug(case, faulty, _):
    return gp.check_gradients(*case["make"](faulty), order=case["order"])


def cut_gradient(cut, faulty, _):
    return gp.check(mlp(cut if faulty else torch.sin), randn(4, 16))


def in_numpy(faulty, _):
    square = custom(lambda x: torch.from_numpy(x.detach().numpy() ** 2), lambda x, g: (2 + faulty) * x * g)
    return gp.check_gradients(square, randn(8, 8))


def under_a_reentrant_checkpoint(faulty, _):
    return gp.check_gradients(lambda x: checkpoint(scaled(1 + faulty), x.sin(), use_reentrant=True), randn(8))


def in_a_branch(faulty, _):
    layer, op = nn.Linear(8, 8), scaled(1 + faulty)
    branches = (lambda x: op(layer(x))), torch.cos
    return gp.check_gradients(lambda x: torch.cond(x.abs().sum() > 0, *branches, (x,)), randn(4, 8))


def port(damage, faulty, _):
    reference = mlp(nn.LayerNorm(16), torch.tanh)
    candidate = copy.deepcopy(reference)
    if faulty:
        damage(candidate)
    return gp.compare(reference, candidate, randn(4, 16))


def under_autocast(x):
    """The fault lies far below the rounding of the region."""
    with torch.autocast("cpu", torch.bfloat16):
        return (1.0001 * x @ torch.eye(16)).to(x).tanh()


PORTS = {
    "eps": lambda model: setattr(model[1], "eps", 1e-3),
    "backward": lambda model: setattr(model[3], "function", lambda x: scaled(1.01)(x.tanh())),
    "autocast": lambda model: setattr(model[3], "function", under_autocast),
}


def kernel(faulty, _):
    wrong = scaled(1 + faulty)
    return gp.check_op(torch.exp, lambda x: wrong(x.exp()), samples=[randn(1)], dtypes=["float32"])


def run(change, faulty, folder, live=False):
    torch.manual_seed(0)
    model = Regression.model()
    reference = model if live else train(Regression, model, folder / "a", length=2, overwrite=True)
    options = change if faulty else {}
    return gp.diff(reference, train(Regression, model, folder / "b", length=2, overwrite=True, **options))


def hooked(hook):
    return {"each": lambda model, step: step or model[1].register_forward_hook(lambda module, args, y: hook(y))}


RUNS = {
    "forward": hooked(lambda y: 1.01 * y),
    "backward": hooked(scaled(1.01)),
    "update": {"optimizer": lambda model: torch.optim.AdamW(model.parameters(), lr=2e-3)},
}


def skipped_step(faulty, folder):
    for name, scale in (("a", 1.0), ("b", 2.0**127 if faulty else 1.0)):
        torch.manual_seed(0)
        model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", init_scale=scale)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with gp.record(model, folder / name, optimizer=optimizer, overwrite=True):
            scaler.scale(model(randn(2, 4).detach()).sum() * 4).backward()
            scaler.step(optimizer)
    return gp.diff(folder / "a", folder / "b")


def lost_tie(faulty, _):
    model = mlp(torch.tanh)
    model[2].weight = nn.Parameter(model[0].weight.data) if faulty else model[0].weight
    return gp.check_ties(model, args=randn(4, 16))


def family(case, variants):
    return {f"{case.__name__}: {name}": functools.partial(case, value) for name, value in variants.items()}


CASES = {
    **family(public_bug, {name: case for name, case in gradient_cases.BUGS.items() if "bfloat16" not in name}),
    **family(cut_gradient, {cut.__name__: cut for cut in CUTS}),
    **family(port, PORTS),
    **family(run, RUNS),
    "live reference": functools.partial(run, RUNS["forward"], live=True),
    **{case.__name__: case for case in (in_numpy, under_a_reentrant_checkpoint, in_a_branch)},
    **{case.__name__: case for case in (kernel, skipped_step, lost_tie)},
}


def verdicts(faulty, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gradproof record")
        return {name: case(faulty, folder) for name, case in CASES.items()}


def names_the_release(report):
    return report.verdict == "inconclusive" and RELEASE in " ".join([report.summary, *report.notes])


@pytest.mark.parametrize("name", INTERCEPTIONS)
def test_each_works_in_this_release(name, monkeypatch):
    import torch.distributed.tensor  # its method is patched only once the user has imported it

    monkeypatch.setattr(INTERCEPTIONS[name], "proven", False)
    state = torch.get_rng_state()
    assert INTERCEPTIONS[name].works()
    assert torch.equal(state, torch.get_rng_state())
    disable(monkeypatch, name)
    assert not INTERCEPTIONS[name].works()


@pytest.mark.parametrize(("faulty", "verdict"), [(True, "fail"), (False, "pass")])
def test_with_all_of_them_each_case_is_told_from_its_twin(faulty, verdict, tmp_path):
    assert {name: str(report) for name, report in verdicts(faulty, tmp_path).items() if report.verdict != verdict} == {}


@pytest.mark.parametrize(("faulty", "verdict"), [(True, "fail"), pytest.param(False, "pass", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", sweeps.one_in(3, [name for name in INTERCEPTIONS if name not in TESTED_ELSEWHERE]))
def test_without_one_a_verdict_is_right_or_names_the_release(name, faulty, verdict, monkeypatch, tmp_path):
    disable(monkeypatch, name)
    reports = verdicts(faulty, tmp_path)
    assert {case: str(r) for case, r in reports.items() if r.verdict != verdict and not names_the_release(r)} == {}


@pytest.mark.parametrize(
    ("name", "case"),
    [("EXITS", "cut_gradient: by_numpy"), ("MODULE_CALLS", "run: forward"), ("OPTIMIZER_STEPS", "skipped_step")],
)
def test_without_the_probe_a_faulty_case_would_pass(name, case, monkeypatch, tmp_path):
    disable(monkeypatch, name, probed=False)
    passes(CASES[case](True, tmp_path))


def test_checks_that_do_not_need_the_missing_one_still_work(monkeypatch, tmp_path):
    disable(monkeypatch, "FUNCTIONS")
    assert names_the_release(gp.check_gradients(scaled(1.0), randn(4)))
    for name in ("cut_gradient: by_detach", "port: eps", "run: update", "lost_tie"):
        assert [CASES[name](faulty, tmp_path).verdict for faulty in (True, False)] == ["fail", "pass"]


def test_an_explanation_needs_the_calls_of_modules_only_for_layers(monkeypatch):
    disable(monkeypatch, "MODULE_CALLS")
    model, x = mlp(Apply(torch.tanh)), randn(2, 16).detach()
    assert gp.explain(model, x).converged
    with pytest.raises(gp.GradproofError, match="cannot see calls of modules in torch"):
        gp.explain(model, x, layers="1")


def test_a_trace_remembers_what_its_recorder_could_not_see(monkeypatch, tmp_path):
    model = Regression.model()
    with monkeypatch.context() as patch, pytest.warns(match="records too little"):
        disable(patch, "BACKWARDS")
        blind = train(Regression, model, tmp_path / "blind", length=2)
    seeing = train(Regression, model, tmp_path / "seeing", length=2)
    for pair in ((blind, seeing), (seeing, blind), (blind, blind), (model, blind)):
        assert names_the_release(gp.diff(*pair))
    passes(gp.diff(seeing, seeing))


@pytest.mark.parametrize("name", ["MODULE_CALLS", "NEW_OPTIMIZERS", "OPTIMIZER_STEPS"])
def test_an_unedited_script_runs_to_its_end_and_its_trace_does_not_pass(name, monkeypatch, tmp_path, capsys):
    from typer.testing import CliRunner

    disable(monkeypatch, name)
    with pytest.warns(match=f"records too little.*{torch.__version__.partition('+')[0]}"):
        CliRunner().invoke(app, ["record", "--out", str(tmp_path / "a"), str(ROOT / "examples/train.py")])
    assert CliRunner().invoke(app, ["diff", str(tmp_path / "a"), str(tmp_path / "a")]).exit_code not in (0, 1)


BOUND_BEFORE_THE_IMPORT = """
import torch

def doubling(slope):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.from_numpy(2 * x.detach().numpy()))
        backward = staticmethod(lambda ctx, g: slope * g)
    return Double.apply

def attributes():
    function = torch.autograd.Function
    owners = [torch, torch._C, torch.autograd, torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.autocast]
    owners += [*function.__mro__, type(function), torch.optim.Optimizer, torch.amp.GradScaler]
    owners += [torch._ops.HigherOrderOperator]
    return {(id(owner), name): value for owner in owners for name, value in vars(owner).items()}

right, wrong, before = doubling(2), doubling(2.1), attributes()

import sys
import gradproof as gp

for name in gp.__all__:
    getattr(gp, name)
assert "torch._dynamo" not in sys.modules
after = attributes()
assert [key for key in before if before[key] is not after[key]] == []
assert [key for key in after if key not in before and not isinstance(after[key], type(sys))] == []

x = torch.randn(8, requires_grad=True)
assert [gp.check_gradients(op, x).verdict for op in (right, wrong)] == ["pass", "fail"]
"""


def test_importing_patches_nothing_and_an_older_alias_is_seen():
    done = subprocess.run([sys.executable, "-c", BOUND_BEFORE_THE_IMPORT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_check_leaves_compiled_code_in_one_graph_and_does_not_recompile_it():
    graphs = []
    op = scaled(1.0)
    model, x = mlp(lambda x: op(x), nn.LayerNorm(16)), randn(4, 16)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    compiled(x)
    passes(gp.check(compiled, x))
    compiled(x)
    assert len(graphs) == 1


@pytest.mark.parametrize("slope", [1.0, 1.01])
def test_a_function_that_writes_into_a_view(slope):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(3)

        @staticmethod
        def backward(ctx, g):
            return 3 * slope * g

    def function(x):
        y = x.sin()
        Triple.apply(y[1:3])
        return y

    report = gp.check_gradients(function, randn(4, 4))
    passes(report) if slope == 1 else only_finding(report)
