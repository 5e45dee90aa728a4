import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradproof._numerics import folding
from gradproof._numerics.folding import BINS, Summary, Tiled
from tests.cases.tools import randn

SHAPES = st.tuples(st.integers(1, 300), st.sampled_from([1, 127, 1024, BINS]))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(SHAPES)
def test_tiling_is_the_transpose_of_folding(shape):
    gradient, tiled = randn(*shape[::-1]).detach().T, Tiled(randn(BINS, seed=1).detach(), shape)
    slope = (gradient.double() * tiled()).sum()
    assert torch.allclose(folding.fold(gradient) @ tiled.tile.double(), slope, rtol=0, atol=1e-9)
    added = torch.zeros(shape, dtype=torch.float64)
    tiled.add_to(added, 2.0)
    assert torch.allclose(added, 2 * tiled(), rtol=1e-15, atol=0)


ERRORS = {
    "one element": lambda zeros: zeros.index_put((torch.tensor(700), torch.tensor(5)), torch.tensor(1.0)),
    "a constant": lambda zeros: zeros + 1,
    "two rows, swapped": lambda zeros: zeros.index_add(
        0, torch.tensor([0, 1]), randn(1, BINS) * torch.tensor([[1], [-1]])
    ),
    "noise": lambda zeros: randn(*zeros.shape),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_fold_keeps_the_size_of_a_difference(name):
    error = ERRORS[name](torch.zeros(1000, BINS)).detach()
    summary = Summary.of(torch.zeros_like(error), may_fold=True)
    share = summary.distance(error) / float(error.double().norm())
    assert summary.is_folded and (0.95 < share < 1.05 if name == "noise" else 0.1 < share < 3)


def test_a_small_or_complex_tensor_is_kept_whole():
    for tensor in (torch.ones(BINS), torch.ones(100, BINS, dtype=torch.complex64)):
        assert Summary.of(tensor, may_fold=True).values is tensor
