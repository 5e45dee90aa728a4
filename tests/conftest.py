import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def quick_collections():
    """Each interrupt ends in a full collection, which need not walk through all that earlier tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()
