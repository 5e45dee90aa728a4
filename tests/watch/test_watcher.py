"""The API of `watch`, and what it leaves of the run: its bits, its compiled code, its memory and torch itself."""

import ast
import copy
import gc
import inspect
import pickle
import warnings
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam

import gradproof as gp
from gradproof import _torch
from gradproof._torch.function_modes import DROPPED_ARGUMENTS
from gradproof._watch import history, samples
from gradproof._watch.laws import LAWS, GradientsAreCleared
from gradproof._watch.observer import NEEDED
from tests.cases.tools import Apply
from tests.cases.training_cases import left_in_eval_mode, zero_grad_missing
from tests.cases.watching import batches, final_bits, is_quiet, kinds, net, train, watched


def head_left_out(model=None):
    model = model or net()
    train(model, Adam(model.body.parameters()))


# What the user hears


def test_each_finding_is_a_warning_once_as_it_happens():
    with pytest.warns(RuntimeWarning) as caught, gp.watch() as watcher:
        zero_grad_missing(True)
        assert len(caught) == 1
        assert kinds(watcher.report.findings) == ["uncleared-gradient"]
    assert len(caught) == 1
    assert "gradproof found uncleared-gradient in step 1 at tests/cases/training_cases.py" in str(caught[0].message)


def test_warnings_as_errors_do_not_end_the_training(capsys):
    with warnings.catch_warnings(action="error"), gp.watch():
        zero_grad_missing(True)
    assert "uncleared-gradient" in capsys.readouterr().err


def test_raise_stops_the_loop_at_a_finding_and_not_at_a_warning():
    with pytest.raises(AssertionError, match="uncleared-gradient") as caught, gp.watch(on_finding="raise") as watcher:
        zero_grad_missing(True)
    assert isinstance(caught.value, gp.GradproofError)
    assert watcher.report.findings == [caught.value.finding]
    assert watcher.report.history[-1]["step"] < 5
    with pytest.warns(RuntimeWarning, match="warns of wrong-mode"), gp.watch(on_finding="raise"):
        left_in_eval_mode(True)


def test_a_function_gets_findings_and_warnings():
    heard = []
    with gp.watch(on_finding=heard.append) as watcher:
        zero_grad_missing(True)
        left_in_eval_mode(True)
    assert heard == watcher.report.findings + watcher.report.warnings
    assert [finding.evidence["certain"] for finding in heard] == [True, False]


@pytest.mark.parametrize(
    "allow", ["never-stepped", "never-*", "head", "head.*", "model.head", ["head.weight", "*.bias"]]
)
def test_allow_takes_kinds_and_globs(allow):
    report = watched(head_left_out, allow=allow)
    assert is_quiet(report)
    assert "Accepted by allow=: never-stepped at head.weight" in report.notes[0]
    assert "excluded" in [row["status"] for row in report.coverage]


def test_allow_leaves_what_it_does_not_name():
    report = watched(head_left_out, allow="head.bias")
    assert (report.findings[0].names, report.notes) == (
        ("head.weight",),
        ["Accepted by allow=: never-stepped at head.bias."],
    )
    assert "The closest: never-stepped" in watched(head_left_out, allow="never_stepped").notes[1]
    report = watched(head_left_out, allow=["body", "zero-rate"])
    assert kinds(report.findings) == ["never-stepped"]
    assert "matched no finding" in report.notes[0]


def test_only_what_is_given_is_judged():
    healthy, faulty = net(), net()
    optimizer = Adam(healthy.parameters())

    def both():
        train(healthy, optimizer)
        head_left_out(faulty)

    assert is_quiet(watched(both, model=healthy))
    assert is_quiet(watched(both, model=[healthy], optimizer=optimizer))
    assert "none for the model=" in watched(both, model=net()).summary
    assert watched(both, model=faulty).findings[0].evidence["model"] == "Sequential"


def test_an_optimizer_from_before_the_watch_that_steps_late_is_found():
    first, second = net(8), net()
    optimizers = [Adam(first.parameters()), Adam(second.parameters())]
    heard = []
    with gp.watch(on_finding=heard.append):
        for step, (x, y) in enumerate(batches(16)):
            F.cross_entropy(second(first(x)), y).backward()
            for optimizer in optimizers[: 2 if step % 8 == 7 else 1]:
                optimizer.step()
                optimizer.zero_grad()
    assert heard == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": nn.Linear}, "the class Linear"),
        ({"optimizer": 3}, "must be a torch optimizer"),
        ({"allow": [3]}, "allow="),
        ({"on_finding": "log"}, '"warn", "raise", "quiet" or a function'),
        ({"every": 0}, "whole number"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(gp.GradproofError, match=words):
        gp.watch(**options)


# The report


@pytest.mark.parametrize(
    ("loop", "words"),
    [(lambda: None, "No training step"), (lambda: net()(torch.ones(8)).sum().backward(), "No optimizer stepped")],
)
def test_a_run_without_a_step_is_inconclusive(loop, words):
    report = watched(loop)
    assert report.verdict == "inconclusive"
    assert words in report.summary


def test_a_run_that_ends_while_a_law_is_in_doubt_is_inconclusive():
    model = net()
    report = watched(lambda: train(model, steps=2, between=lambda step: model.zero_grad()))
    assert report.verdict == "inconclusive"
    assert "too short" in report.summary
    rows = {row["name"]: row["status"] for row in watched(lambda: train(steps=1)).coverage}
    assert rows["gradients are cleared between steps"] == rows["batches do not repeat in order"] == "not applicable"


def test_a_healthy_run_that_crashes_is_no_pass():
    with pytest.raises(ZeroDivisionError), gp.watch() as watcher:
        train(before=lambda step: 1 / (12 - step))
    assert (watcher.report.verdict, watcher.report.summary[:32]) == ("inconclusive", "The run ended with ZeroDivisionE")


def test_coverage_says_which_laws_were_tested():
    rows = {row["name"]: row for row in watched(train).coverage}
    assert list(rows) == [law.title for law in LAWS]
    assert rows["gradients are cleared between steps"]["status"] == "verified"
    assert rows["the loss scale is taken out once"]["reason"] == "No loss was scaled."
    rows = {row["name"]: row["status"] for row in watched(zero_grad_missing, True).coverage}
    assert rows["gradients are cleared between steps"] == "failed"


def test_the_history_has_the_runs_own_numbers(tmp_path):
    model, seen = nn.Sequential(nn.Linear(8, 4, bias=False)), []

    def loss(out, y):
        seen.append({"loss": F.cross_entropy(out, y).item(), "size": model[0].weight.norm().item()})
        return F.cross_entropy(out, y)

    def between(step):
        seen[step]["norm"] = model[0].weight.grad.norm().item()

    report = watched(
        lambda: train(model, torch.optim.SGD(model.parameters(), 0.5), steps=20, loss=loss, between=between)
    )
    assert [point["loss"] for point in report.history] == [each["loss"] for each in seen]
    assert {point["rate"] for point in report.history} == {0.5}
    assert report.history[3]["gradient_norm"] == pytest.approx(seen[3]["norm"])
    assert report.history[3]["updates"] == {"0": pytest.approx(0.5 * seen[3]["norm"] / seen[3]["size"], rel=1e-4)}
    report.save(tmp_path / "run.html")
    assert "gradient_norm" in (tmp_path / "run.html").read_text()


def test_the_history_of_a_long_run_is_bounded_and_spans_it():
    curve = history._Curve(64)
    for step in range(100_000):
        curve.at(step)["loss"] = 1.0
    assert 32 <= len(curve.points) <= 64
    assert (min(curve.points), max(curve.points) > 95_000) == (0, True)


# Failures


def patches():
    owners = (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, torch.autograd, torch.nn.utils, torch.cuda)
    modes = torch.overrides._get_current_function_mode_stack()
    return [dict(vars(owner)) for owner in owners], modes, _torch.ThreadState.now()


def test_an_error_in_the_watcher_stops_the_watching_and_not_the_training(monkeypatch):
    expected = final_bits(train, watch=False)
    for event in ("after_forward", "on_op", "before_backward", "before_update", "after_update", "end_step"):
        with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="training goes on.*ZeroDivisionError"):
            patch.setattr(GradientsAreCleared, event, lambda *_: 1 / 0)
            assert final_bits(train, watch=True) == expected
            with gp.watch() as watcher:
                train()
        assert watcher.report.verdict == "inconclusive"


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("step", [0, 2, 8])
def test_a_loop_that_raises_gets_its_report_and_torch_is_as_it_was(error, step):
    watched(train)
    before, calls = patches(), iter(range(99))

    def loss(out, y):
        if next(calls) == step:
            raise error
        return F.cross_entropy(out, y)

    model = net()
    with pytest.raises(error), gp.watch(on_finding="quiet") as watcher:
        train(model, Adam(model.body.parameters()), loss=loss)
    assert patches() == before
    assert watcher.report.verdict == ("fail" if step == 8 else "inconclusive")
    assert f"The run ended with {error.__name__} in step {step}." in [watcher.report.summary, *watcher.report.notes]


@pytest.mark.parametrize("interception", NEEDED, ids=lambda each: each.subject)
def test_a_release_that_hides_something_is_named(interception, monkeypatch):
    monkeypatch.setattr(interception, "works", lambda: False)
    with pytest.warns(RuntimeWarning, match="cannot see"):
        report = watched(train)
    assert report.verdict == "inconclusive"
    assert f"in torch {torch.__version__}" in report.summary


# The run's world

CALLS = []


def test_reruns_leave_no_trace():
    def loop():
        seen, count, source = [], 0, torch.Generator().manual_seed(0)

        class Restless(nn.Module):
            def __init__(self):
                super().__init__()
                self.calls, self.log = 0, []
                self.register_buffer("total", torch.zeros(16))

            def forward(self, x):
                nonlocal count
                count, self.calls = count + 1, self.calls + 1
                self.log.append(len(CALLS))
                CALLS.append(count)
                self.total += x.detach().mean(0)
                return x + torch.rand(16, generator=source) + self.calls + count + len(seen) + sum(self.log) % 3

        CALLS.clear()
        model = net(norm=nn.BatchNorm1d(16), restless=Restless(), drop=nn.Dropout())
        model.head.register_forward_hook(lambda *_: seen.append(1))
        return train(model, before=lambda step: step == 4 and torch.no_grad()(model.eval())(torch.ones(2, 8)) is None)

    assert final_bits(loop, watch=True) == final_bits(loop, watch=False)


def test_a_frozen_transformer_keeps_its_fused_path():
    def loop():
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        encoder, model = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False), net()
        train(model, steps=4, forward=lambda x: model(encoder(x[None])[0]))

    assert final_bits(loop, watch=True) == final_bits(loop, watch=False)


def test_the_users_own_modes_come_and_go_as_they_please():
    model = net()

    def forward(x):
        with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode() as mode:
            out = model(x)
            assert torch.overrides._get_current_function_mode_stack()[-1] is mode
        return out

    assert is_quiet(watched(lambda: train(model, forward=forward)))
    assert torch.overrides._get_current_function_mode_stack() == []


def test_the_default_device_is_set_and_unset_within_the_run():
    try:
        assert is_quiet(watched(lambda: train(before=lambda step: torch.set_default_device([None, "cpu"][step < 2]))))
    finally:
        torch.set_default_device(None)


def test_an_argument_that_torch_drops_for_a_mode_is_put_back():
    def loop():
        train(steps=3, loss=lambda out, y: F.l1_loss(out[:, 0], y.float(), weight=torch.arange(6.0)))

    assert final_bits(loop, watch=True) == final_bits(loop, watch=False)


def test_torch_drops_no_other_argument():
    dropped = set()
    for module in (F, torch.functional, torch.nn.init):
        for function in (
            each for each in ast.parse(inspect.getsource(module)).body if isinstance(each, ast.FunctionDef)
        ):
            for call in (each for each in ast.walk(function) if isinstance(each, ast.Call)):
                if ast.unparse(call.func).endswith("handle_torch_function"):
                    passed = {
                        name.id
                        for part in call.args[2:] + call.keywords
                        for name in ast.walk(part)
                        if isinstance(name, ast.Name)
                    }
                    dropped |= {(function.name, each.arg) for each in function.args.args if each.arg not in passed}
    assert dropped <= DROPPED_ARGUMENTS.items()


def test_models_copy_pickle_and_die_as_ever():
    with gp.watch(on_finding="quiet") as watcher:
        model = train(steps=3)
        assert pickle.dumps(copy.deepcopy(model))
        torch.utils.swap_tensors(model.head.bias, nn.Parameter(torch.ones(4)))
        weight = weakref.ref(model.body.weight)
        del model
        gc.collect()
        assert weight() is None
    assert is_quiet(watcher.report)


def test_a_watch_and_a_recording_go_together(tmp_path):
    model = net()
    optimizer = Adam(model.body.parameters())
    with gp.watch(on_finding="quiet") as watcher, gp.record(model, tmp_path / "run", optimizer=optimizer, steps=[0, 9]):
        train(model, optimizer)
    assert kinds(watcher.report.findings) == ["never-stepped"]
    assert gp.open_trace(tmp_path / "run").steps == [0, 9]


def test_steps_between_looks_never_wait_for_the_device(monkeypatch):
    waits, step = Counter(), [0]

    def counted(original):
        return lambda *args, **kwargs: waits.update(step) or original(*args, **kwargs)

    for name in ("item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__", "nonzero"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
    # An accelerator has no memory to peek into.
    monkeypatch.setattr(samples, "is_on_cpu", lambda tensor: False)
    model = net(drop=nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options = {"before": lambda number: step.__setitem__(0, number)}
    options["between"] = lambda _: nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert is_quiet(watched(lambda: train(model, optimizer, steps=60, **options)))
    assert set(waits) - {59} == {*range(16), 32, 33}  # the last step's are those of the report


def test_on_an_accelerator_nan_between_looks_is_found_afterwards(monkeypatch):
    monkeypatch.setattr(samples, "is_on_cpu", lambda tensor: False)

    def loop():
        calls = iter(range(99))
        train(
            net(layer=Apply(lambda x: x)),
            steps=34,
            loss=lambda out, y: F.cross_entropy(out.log() if next(calls) == 21 else out, y),
        )

    (finding,) = watched(loop).findings
    assert (finding.step, "every=1" in finding.message) == (21, True)
    assert "in the loss" in watched(loop, every=1).findings[0].message


# torch.compile


def compiled_loop(what, graphs, buggy=False):
    def backend(graph, inputs):
        graphs.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return graph

    torch._dynamo.reset()
    model = net(drop=nn.Dropout(0.1), cut=Apply(lambda x: x.detach() if buggy else x.sin()))
    optimizer = Adam(model.parameters())
    parts = {"model": model, "loss": F.cross_entropy, "update": optimizer.step}

    def whole_step(x, y):
        optimizer.zero_grad()
        parts["loss"](parts["model"](x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        parts["update"]()

    parts["step"] = whole_step
    if what == "in place":
        model.compile(backend=backend, fullgraph=True)
    elif what == "a block":
        model.cut = torch.compile(model.cut, backend=backend, fullgraph=True)
    elif what == "a function around it":
        parts["model"] = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)
    else:
        parts[what] = torch.compile(parts[what], backend=backend, fullgraph=what in ("model", "loss"))
    return lambda: [parts["step"](x, y) for x, y in batches(12)]


COMPILED = ["model", "in place", "a block", "a function around it", "loss", "update", "step"]


@pytest.mark.parametrize("warm", [False, pytest.param(True, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("what", [COMPILED[0], *(pytest.param(each, marks=pytest.mark.heavy) for each in COMPILED[1:])])
def test_compiled_code_gets_no_further_graph(what, warm):
    def graphs_of(watch):
        graphs = []
        torch.manual_seed(0)
        loop = compiled_loop(what, graphs)
        if warm:
            loop()
        return final_bits(loop, watch), graphs

    assert graphs_of(watch=True) == graphs_of(watch=False)
    assert is_quiet(watched(compiled_loop(what, [])))


@pytest.mark.parametrize(
    "what", [COMPILED[0], *(pytest.param(each, marks=pytest.mark.heavy) for each in COMPILED[1:3])]
)
def test_a_cut_within_compiled_code_is_named(what):
    (finding,) = watched(compiled_loop(what, [], buggy=True)).findings
    assert (finding.kind, finding.names) == ("cut-gradient", ("body.weight", "body.bias"))


@pytest.mark.heavy
def test_a_cut_within_a_compiled_function_is_not_taken_for_a_pass():
    report = watched(compiled_loop("step", [], buggy=True))
    assert report.verdict == "inconclusive"
    assert "body.weight gets none" in report.summary
