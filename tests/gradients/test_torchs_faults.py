"""What the check finds in PyTorch's own operator database. Each fault is shown in plain torch, and then found."""

import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from tests.cases.tools import only_finding


def unpooled(dims):
    """Two values go to one place, as they do after overlapping windows. Only one arrives, but both get its gradient."""
    unpool = getattr(F, f"max_unpool{dims}d")
    shape = (1, 1, *[1] * (dims - 1), 2)
    return lambda x: unpool(x.view(shape), torch.ones(shape, dtype=torch.int64), 2)


FAULTS = {
    "as_strided_scatter": lambda x: torch.as_strided_scatter(x, x.new_zeros(1), (1,), (1,)),
    **{f"max_unpool{dims}d": unpooled(dims) for dims in (1, 2, 3)},
}


@pytest.mark.parametrize("name", FAULTS)
def test_gradient_is_not_the_slope(name):
    function, x = FAULTS[name], torch.tensor([1.0, 2.0], requires_grad=True)
    slopes = torch.stack([function(x + step).sum() - function(x).sum() for step in torch.eye(2)])  # it is linear
    assert not torch.equal(torch.autograd.grad(function(x).sum(), x)[0], slopes)
    only_finding(gp.check_gradients(function, x))
