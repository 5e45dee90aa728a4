import gc

import pytest
import torch

from gradproof import _torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def apart_from_later_tests():
    """For tests that interrupt at random points. An orphaned guard of torch's flips a switch when it is freed."""
    state = _torch.ThreadState.now()
    yield
    gc.collect()
    state.restore()
