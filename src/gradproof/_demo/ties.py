"""A tie that loading breaks."""

import torch

from gradproof._demo.model import Transformer
from gradproof._report import Report
from gradproof._ties import check_ties


def loaded_with_assign() -> Report:
    with torch.random.fork_rng(devices=[]):
        model = Transformer()
    model.load_state_dict(model.state_dict(), assign=True)
    return check_ties(model)
