"""A check leaves the user's world as it found it."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof._run.guard import Guard
from tests.cases import awkward_cases
from tests.cases.tools import mlp, passes, randn, scaled


class Stateful(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.body = mlp(nn.BatchNorm1d(16), nn.Dropout(0.1), scaled(factor))
        self.embed = nn.Embedding(4, 16, max_norm=0.5)
        self.generator = torch.Generator().manual_seed(1)
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.last = x
        noise = torch.rand(16, generator=self.generator) * random.random() * np.random.rand()
        return self.body(x + noise + self.embed(torch.arange(4))) * self.calls


def world(model, x):
    tensors = [x, *model.parameters(), *model.buffers()]
    return {
        "values": [t.tolist() for t in tensors],
        "grads": [(id(t.grad), None if t.grad is None else t.grad.tolist(), t.requires_grad) for t in tensors],
        "modules": [
            (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._backward_hooks)) for m in model.modules()
        ],
        "attributes": (model.calls, list(model.history), model.generator.get_state().tolist()),
        "random": (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        ),
        "torch": (
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.autograd.is_multithreading_enabled(),
            torch._C._len_torch_dispatch_stack(),
            str(torch._C._dispatch_tls_local_exclude_set()),
            nn.Module._call_impl,
            torch._C._set_grad_enabled,
            sorted(vars(torch.Tensor)),
            sorted(vars(torch.autograd.function._SingleLevelFunction)),
        ),
    }


@pytest.mark.parametrize("factor", [1.0, 1.01])
@pytest.mark.parametrize("options", [{}, {"order": 2}, {"forward_mode": True}, {"include": ["body"]}], ids=str)
def test_after_a_check(factor, options):
    model, x = Stateful(factor), randn(4, 16)
    model.body[0].weight.grad = torch.ones(16, 16)
    before = world(model, x)
    assert bool(gp.check_gradients(model, x, **options).findings) == (factor != 1)
    assert world(model, x) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("call", range(1, 9))
def test_after_an_exception_in_any_run(error, call, quick_collections):
    model, x, count = Stateful(1.0), randn(4, 16), iter(range(1, 100))

    def maybe_raise(*_):
        if next(count) == call:
            raise error

    model.body[4].register_forward_hook(maybe_raise)
    model.body[2].weight.register_hook(maybe_raise)
    before = world(model, x)
    try:
        outcome = gp.check_gradients(model, x).notes
    except (KeyboardInterrupt, gp.GradproofError) as caught:
        outcome = caught
    # From the seventh on, the calls are those of a combined trial, whose parts are tried singly if it raises.
    is_retried = error is ValueError and 7 <= call < next(count)
    assert isinstance(outcome, BaseException) or "refuses" in outcome[0] or is_retried
    assert world(model, x) == before


def test_after_ctrl_c_in_our_own_code(quick_collections):
    model, x = Stateful(1.01), randn(4, 16)
    gp.check_gradients(model, x)
    before = world(model, x)
    for point in range(50, 6000, 211):
        left = iter(range(point, -1, -1))

        def interrupt(frame, event, arg, left=left):
            if "gradproof" in frame.f_code.co_filename and frame.f_code.co_name != "__exit__" and not next(left):
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                gp.check_gradients(model, x)
        finally:
            sys.settrace(None)
        assert world(model, x) == before


@pytest.mark.parametrize("name", awkward_cases.AWKWARD)
def test_captured_tensors_and_generators(name):
    def after(check):
        np.random.seed(5)
        fn, args = awkward_cases.AWKWARD[name]()
        if check:
            passes(gp.check_gradients(fn, args))
        return fn(*args).tolist()

    assert after(check=True) == after(check=False)


def test_a_tensor_that_only_a_deep_call_reaches():
    class Hidden:
        work = torch.zeros(4)

    passes(gp.check_gradients(lambda x: x * Hidden.work.add_(1), randn(4)))
    assert not Hidden.work.any()


def test_the_users_own_graph_survives():
    w = randn(4)
    given, captured = w.exp(), w.sin()
    passes(gp.check_gradients(lambda x: x * captured, given))
    assert w.grad is None
    (given + captured).sum().backward()
    assert torch.allclose(w.grad, w.exp() + w.cos())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_under_the_callers_modes(context):
    healthy, broken, x = mlp(torch.tanh), mlp(scaled(1.01)), randn(4, 16)
    with context():
        assert gp.check_gradients(healthy, x).ok
        assert gp.check_gradients(broken, x).findings[0].site == "1"


def test_an_argument_that_starts_empty():
    class Cache:
        keys = None

    def fn(x, cache):
        cache.keys = x.sin() if cache.keys is None else torch.cat([cache.keys, x.sin()])
        return cache.keys

    cache = Cache()
    passes(gp.check_gradients(fn, (randn(2), cache)))
    assert cache.keys is None


@pytest.mark.parametrize("check", [gp.check, lambda model, x: gp.compare(model, copy.deepcopy(model), x)])
def test_a_lazy_module_that_was_loaded_stays_whole(check):
    model, x = nn.LazyLinear(3), torch.randn(2, 4)
    model.load_state_dict(nn.Linear(4, 3).state_dict())
    assert check(model, x).ok
    assert model(x).shape == (2, 3)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.parametrize("write", [lambda table: table.mul_(0.5), torch.Tensor.zero_])
def test_a_sparse_buffer_is_put_back(sparse, write):
    model = nn.Module()
    model.register_buffer("table", sparse(torch.eye(3)))
    with Guard(0) as guard:
        guard.keep(model)
        write(model.table)
    assert torch.equal(model.table.to_dense(), torch.eye(3))


class Reseeds(nn.Linear):
    def forward(self, x):
        torch.manual_seed(7)
        return super().forward(x)


SEEDING_CHECKS = {
    "gradients": lambda: gp.check_gradients(Reseeds(4, 4), randn(3, 4)),
    "compare": lambda: gp.compare(model := Reseeds(4, 4), copy.deepcopy(model), randn(3, 4)),
    "invariants": lambda: gp.check_invariants(nn.Linear(4, 4).eval(), torch.ones(3, 4).cumsum(0)),
    "sweep": lambda: gp.check_op("gelu", nn.functional.gelu, dtypes=["float32"], devices=["cpu"]),
}


@pytest.mark.parametrize("check", SEEDING_CHECKS)
def test_an_accelerator_that_starts_later_gets_the_users_seed(check):
    def waiting():
        return [list(backend._lazy_seed_tracker.get_calls()) for backend in (torch.cuda, torch.xpu)]

    torch.manual_seed(123)
    before = waiting()
    assert any(map(any, before))
    assert SEEDING_CHECKS[check]()
    assert waiting() == before
