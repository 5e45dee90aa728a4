"""TorchScript that has run before has an optimised plan, which must not be taken for a fault."""

import copy

import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases.tools import Apply, mlp, only_finding, passes, randn, scaled

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch can no longer make TorchScript"),
]


class Cap(nn.Module):
    def forward(self, x):
        return (x / 3.0).tanh() * 3.0 + x.sigmoid() * x


class Cut(nn.Module):
    def forward(self, x):
        return (x / 3).tanh() * x.detach()


def as_module(layer):
    return torch.jit.trace(layer, randn(4, 16))


def as_function(layer):
    traced = torch.jit.trace(lambda x: layer.forward(x), randn(4, 16))
    return Apply(lambda x: traced(x))


def scripted(layer):
    return torch.jit.script(layer)


def warmed_up(*layers):
    model = mlp(*layers)
    for _ in range(4):
        model(randn(4, 16))
    return model


@pytest.mark.parametrize("wrap", [as_module, as_function, scripted])
def test_only_the_real_fault_is_named(wrap):
    x, model = randn(4, 16), warmed_up(wrap(Cap()), scaled(1.01))
    assert only_finding(gp.check(model, x), "wrong-gradient").site == "3"
    passes(gp.check(warmed_up(wrap(Cap()), scaled(1)), x))
    assert only_finding(gp.check(warmed_up(wrap(Cut())), x), "cut-gradient").site == "1"


def test_it_is_equal_to_its_source_and_is_optimised_again_afterwards():
    reference = mlp(Cap())
    model = copy.deepcopy(reference)
    model[1] = scripted(Cap())
    passes(gp.compare(reference, model, randn(4, 16)))
    names = [model[1](randn(4, 16)).grad_fn.name() for _ in range(4)]
    assert "DifferentiableGraph" in names[-1]
