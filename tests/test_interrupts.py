"""Ctrl-C at random points of each check. The model, hooks, generators and torch's settings stay as they were."""

import contextlib
import copy
import gc
import inspect
import os
import random
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import gradproof as gp
from tests.cases.tools import Apply, scaled

pytestmark = pytest.mark.usefixtures("quick_collections")

OURS = os.path.dirname(gp.__file__)
PATCHED = ("__call__", "__dlpack__", "__enter__", "__getattribute__", "__init__", "__new__")


def make_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), Apply(scaled(1.0)), nn.Linear(4, 4))
    model[4].weight = model[0].weight
    model[0].register_forward_hook(lambda *_: None)
    model[0].bias.grad = torch.ones(4)
    return model


def recorded(model, x, path):
    with gp.record(model, path, overwrite=True), torch.no_grad(), torch.random.fork_rng([]):
        model[0](x)


CHECKS = {
    "check": lambda model, x, _: gp.check(model, x),
    "check_gradients": lambda model, x, _: gp.check_gradients(model, x, include=["3", "4"], order=2),
    "check_invariants": lambda model, x, _: gp.check_invariants(model, x, expect=["checkpointing", "reload"]),
    "compare": lambda model, x, path: gp.compare(model, path.twin, x),
    "compare with an export": lambda model, x, path: gp.compare(model[:2], path.program, x),
    "check_op": lambda model, x, _: gp.check_op(model[:2], model[:2], samples=[x.detach()], dtypes=["float32"]),
    "check_ties": lambda model, x, _: gp.check_ties(model, args=x),
    "explain": lambda model, x, _: gp.explain(model, x.detach(), target=0),
    "record": lambda model, x, path: recorded(model, x, path.scratch),
    "diff": lambda model, x, path: gp.diff(model, path.trace),
}


def world(*models):
    import torch._dynamo

    tables = [
        nn.Module,
        torch.Tensor,
        torch.autograd,
        type(torch.autograd.Function),
        torch._ops.HigherOrderOperator,
        torch.autocast,
        nn.Parameter,
        torch.optim.Optimizer,
        torch.amp.GradScaler,
    ]
    parts = [part for model in models for part in model.modules()]
    return {
        "values": [
            (name, id(t), t.dtype, t.tolist(), t.requires_grad)
            for m in models
            for name, t in [*m.named_parameters(), *m.named_buffers()]
        ],
        "gradients": [p.grad is not None and p.grad.tolist() for m in models for p in m.parameters()],
        "attributes": [(part.training, sorted(vars(part))) for part in parts],
        "hooks": [len(table) for part in parts for key, table in vars(part).items() if "_hooks" in key],
        "tensor hooks": [len(p._backward_hooks or ()) for m in models for p in m.parameters()],
        "optimizer hooks": (len(optimizers._global_optimizer_pre_hooks), len(optimizers._global_optimizer_post_hooks)),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "patches": [
            {key: id(value) for key, value in vars(table).items() if not key.startswith("__") or key in PATCHED}
            for table in tables
        ],
        "modes": (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            len(_get_current_dispatch_mode_stack()),
            id(torch._C._set_grad_enabled),
        ),
        "dispatch": (
            repr(torch._C._dispatch_tls_local_exclude_set()),
            torch._C._is_torch_function_enabled(),
            torch._C._is_multithreading_enabled(),
        ),
        "backends": (
            torch.backends.mkldnn.enabled,
            torch.backends.cudnn.enabled,
            torch.backends.cuda.flash_sdp_enabled(),
            torch.backends.mha.get_fastpath_enabled(),
        ),
        "compiler": torch._dynamo.eval_frame._stance.stance,
        "warnings": list(warnings.filters),
    }


def interrupted(work, at):
    """Raise KeyboardInterrupt as the `at`-th call of one of our functions begins. Returns how many began."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        # A generator's frame "begins" each time that it resumes, also in a `finally` or in the collector.
        # And no Python code can guard the instant at which an `__exit__` is entered.
        code = frame.f_code
        if (
            code.co_filename.startswith(OURS)
            and not code.co_flags & inspect.CO_GENERATOR
            and code.co_name != "__exit__"
        ):
            count += 1
            if count == at:
                raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        pass
    except gp.GradproofError as error:
        # Where torch's C++ code reads an attribute of a Function, it puts an error of its own in place of any other.
        assert count >= at and "autograd.Function is missing" in str(error)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("points", [12, pytest.param(200, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", CHECKS)
def test_the_world_is_as_before(name, points, tmp_path):
    model, x = make_model(), torch.randn(6, 4, requires_grad=True)

    class Given:
        twin, trace, scratch = copy.deepcopy(model), tmp_path / "trace", tmp_path / "scratch"
        program = torch.export.export(copy.deepcopy(model[:2]), (x,)) if "export" in name else None

    with gp.record(other := copy.deepcopy(model), Given.trace):
        other(x.detach()).sum().backward()

    def work():
        CHECKS[name](model, x, Given)

    work()  # whatever it imports on first use is then in place
    gc.freeze()
    before, total, draw = world(model, Given.twin), min(interrupted(work, 0), 30_000), random.Random(points)
    chosen, fired = draw.sample(range(1, total + 1), min(points, total)), 0
    for at in chosen:
        fired += interrupted(work, at) >= at
        gc.collect(1)
        after = world(model, Given.twin)
        assert [key for key in before if before[key] != after[key]] == [], f"at call {at} of {total}"
    # Caches, and what an interrupt left on disk, make a run shorter by a few calls, so the last points may not come.
    assert fired >= 0.9 * len(chosen)
    assert x.grad is None


@pytest.mark.parametrize("name", [name for name in CHECKS if name != "record"])
def test_an_interrupt_that_lands_in_a_finalizer_still_stops_the_check(name, tmp_path):
    class Interrupted:
        def __del__(self):
            if armed:
                armed.clear()
                raise KeyboardInterrupt

    model, x, armed = make_model(), torch.randn(6, 4, requires_grad=True), []
    given = types.SimpleNamespace(twin=copy.deepcopy(model), trace=tmp_path / "trace")
    given.program = torch.export.export(copy.deepcopy(model[:2]), (x,)) if "export" in name else None
    with gp.record(other := copy.deepcopy(model), given.trace):
        other(x.detach()).sum().backward()
    model[0].register_forward_hook(lambda *_: Interrupted() and None)
    hook = sys.unraisablehook
    armed.append(True)
    with pytest.raises(KeyboardInterrupt):
        CHECKS[name](model, x, given)
    assert sys.unraisablehook is hook


@pytest.mark.parametrize("owner", ["TorchDispatchMode", "set_stance", "set_grad_enabled", "_GeneratorContextManager"])
def test_an_interrupt_at_the_start_of_a_clean_up_is_made_good(owner):
    model, x = make_model(), torch.randn(6, 4, requires_grad=True)
    twin = copy.deepcopy(model)
    gp.compare(model, twin, x)
    before = world(model, twin)

    def trace(frame, event, _):
        if frame.f_code.co_qualname == f"{owner}.__exit__":
            raise KeyboardInterrupt

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        with pytest.raises(KeyboardInterrupt):
            gp.compare(model, twin, x, backward=False)
    finally:
        sys.settrace(tracer)
    assert world(model, twin) == before


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    model(x).sum().backward()
    optimizer.step()


def watched(model, x, _):
    with gp.watch(model):
        train(model, x)


def traced(model, x, path):
    with gp.record(model, path, overwrite=True):
        train(model, x)


@pytest.mark.parametrize("work", [lambda model, x, _: gp.compare(model, copy.deepcopy(model), x), watched, traced])
def test_a_context_that_is_never_left_does_no_harm_when_it_is_freed(work, tmp_path):
    """One within another leaves torch as it should be at first, and switches dispatch off once it is collected."""
    model, x = nn.Linear(4, 4), torch.randn(6, 4)

    def interrupt_exit(at):
        """Returns how many of our contexts were left."""
        count = 0

        def trace(frame, event, _):
            nonlocal count
            if frame.f_code.co_qualname == "_GeneratorContextManager.__exit__":
                count += frame.f_locals["self"].gen.__name__ in ("paused", "invisible")
                if count == at:
                    raise KeyboardInterrupt

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                work(model, x, tmp_path / "trace")
        finally:
            sys.settrace(tracer)
        return count

    total = interrupt_exit(-1)
    before = world()
    gc.freeze()
    assert total > 0
    for at in range(1, min(total, 40) + 1):
        assert interrupt_exit(at) == at, "the interrupt did not fire"
        gc.collect()
        after = world()
        assert [key for key in ("modes", "dispatch") if before[key] != after[key]] == [], f"at exit {at} of {total}"


def test_an_interrupt_says_where_the_model_was():
    def stuck(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        gp.check(stuck, torch.ones(2, requires_grad=True))
    assert caught.value.__notes__[0].endswith(f"test_interrupts.py:{stuck.__code__.co_firstlineno + 1}.")


def test_checks_in_several_threads_take_turns():
    models = [make_model() for _ in range(3)]
    twins, x = copy.deepcopy(models), torch.randn(6, 4)
    gp.compare(models[0], twins[0], x)
    before = world(*models)
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(gp.compare, models, twins, [x] * 3))
    assert all(reports) and world(*models) == before
