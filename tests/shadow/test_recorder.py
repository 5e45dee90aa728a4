"""What the recorder writes on the tape, where the checks read it as data."""

import pytest
import torch

from gradproof._run.guard import Guard
from gradproof._run.subject import Subject
from gradproof._shadow.options import Options
from gradproof._shadow.recording import record


def tape_of(function):
    x = torch.linspace(1, 2, 4, requires_grad=True)
    with Guard(0) as guard:
        return record(Subject(function, (x,), {}, guard, 0), Options()).tape


def through(forward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return grad

    return Kernel.apply


@pytest.mark.parametrize(
    ("function", "random"),
    [
        (torch.normal, True),
        (through(torch.normal), True),
        (through(lambda x: torch.from_numpy(x.detach().numpy() + 1)), False),
    ],
    ids=["stock draw", "custom draw", "numpy"],
)
def test_an_opaque_node_says_whether_a_draw_made_it_so(function, random):
    assert [node.random for node in tape_of(function).nodes if node.opaque] == [random]
