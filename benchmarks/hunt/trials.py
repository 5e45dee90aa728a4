"""Runs each check that applies to a subject: on the subject as it is, and if that passes, with a planted fault."""

import contextlib
import copy
import random
import time
import traceback
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import gradproof as gp
from benchmarks.hunt.subjects import ROWS, flat, floats, plain_run, require_usable
from benchmarks.planting import site_name, sites, with_fault
from gradproof._run.tree import replace

LEAST_EFFECT = 1e-5
"""A planted fault must move the result by this share in plain torch. A scale before a norm does not."""

SITES_TRIED = 8
STEPS = 20


def outcome(check):
    """The verdict of a check as plain data. A warning counts as a verdict of its own."""
    start = time.process_time()
    try:
        report = check()
    except Exception as error:
        verdict = "refused" if isinstance(error, gp.GradproofError) else "crash"
        return {"verdict": verdict, "text": "".join(traceback.format_exception(error, limit=-6))}
    return {
        "verdict": "warning" if report.ok and report.warnings else report.verdict,
        "sites": [finding.site for finding in report.findings],
        "places": [site for each in report.findings for site in each.evidence.get("sites", [each.site])],
        "text": str(report),
        "seconds": time.process_time() - start,
    }


def of_module(subject):
    model, args = subject.build()
    checks = {
        "check": (in_training(model, args), partial(gp.check, args=args), "backward"),
        "compare": (model, partial(against_copy, model, args=args), "forward"),
    }
    if subject.kind == "rows" and has_rows(model, args):
        checks["invariants"] = (model, partial(gp.check_invariants, args=args), "rows")
    for name, (healthy, check, fault) in checks.items():
        result = outcome(partial(check, healthy))
        if result["verdict"] == "pass" and (planted := plant(healthy, args, fault, random.Random(subject.name + name))):
            faulty, site = planted
            result["planted"] = outcome(partial(check, faulty)) | {"site": site}
        if result["verdict"] == "fail":
            result["allowed"] = outcome(partial(check, healthy, allow=result["places"]))
        yield name, result


def against_copy(model, other, args, **options):
    return gp.compare(model, narrowed(other, args), args, **options)


def in_training(model, args):
    """A copy in train mode, if plain torch runs it so."""
    try:
        require_usable(copy.deepcopy(model).train(), args)
    except Exception:
        return model
    return copy.deepcopy(model).train()


def narrowed(model, args):
    """A copy, in bfloat16 if it has weights and plain torch runs it so."""
    if not list(model.parameters()):
        return copy.deepcopy(model)
    narrow = copy.deepcopy(model).bfloat16()
    try:
        require_usable(narrow, replace(args, lambda each: each.bfloat16() if each.is_floating_point() else each))
    except Exception:
        return copy.deepcopy(model)
    return narrow


def has_rows(model, args):
    return all(each.shape[:1] == (ROWS,) for each in [args[0], *floats(model(*args))[:1]] if torch.is_tensor(each))


def plant(model, args, fault, draw):
    """A copy with a fault at a random call site where it has an effect, and that site."""
    places = sites(model, lambda twin: plain_run(twin, args))
    for path, call in draw.sample(places, min(len(places), SITES_TRIED)):
        faulty = with_fault(model, path, call, fault)
        with contextlib.suppress(NotImplementedError):  # a nested tensor cannot be rolled
            if effect(model, faulty, args, fault) > LEAST_EFFECT:
                return faulty, site_name(path, call)
    return None


def effect(model, faulty, args, fault):
    if fault == "rows":
        expected, got = (first_row(faulty, each) for each in (args, replace(args, with_other_rows)))
    else:
        expected, got = (plain_run(copy.deepcopy(each), args)[fault == "backward"] for each in (model, faulty))
    return (got - expected).norm() / expected.norm()


def with_other_rows(tensor):
    return tensor[[0] * ROWS] if tensor.shape[:1] == (ROWS,) else tensor


def first_row(model, args):
    torch.manual_seed(0)
    return flat([floats(model(*args))[0][0]])


def train(make_optimizer, mistake=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = make_optimizer(model.parameters())
    if mistake == "new head":
        model[2] = nn.Linear(16, 4)
    losses = []
    for _ in range(STEPS):
        if mistake != "no zero_grad":
            optimizer.zero_grad()
        x = torch.randn(16, 8)
        loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def watched(make_optimizer, mistake=None):
    with gp.watch(on_finding="quiet") as watcher:
        train(make_optimizer, mistake)
    return watcher.report


def changes_the_run(make_optimizer, mistake):
    """In silence. Some optimizers clear the gradients themselves, and some raise when those pile up."""
    try:
        return not torch.equal(train(make_optimizer, mistake), train(make_optimizer))
    except RuntimeError:
        return False


def of_optimizer(subject):
    make_optimizer = subject.build()
    result = outcome(partial(watched, make_optimizer))
    if result["verdict"] == "pass":
        mistake = random.Random(subject.name).choice(["no zero_grad", "new head"])
        if not changes_the_run(make_optimizer, mistake):
            mistake = "new head"
        result["planted"] = outcome(partial(watched, make_optimizer, mistake)) | {"mistake": mistake}
    yield "watch", result


def run(subject):
    """The result of each check, by its name."""
    torch.manual_seed(0)
    return dict(of_optimizer(subject) if subject.kind == "optimizer" else of_module(subject))
