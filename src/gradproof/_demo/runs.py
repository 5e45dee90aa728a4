"""Two recorded training runs."""

import contextlib
import io
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from gradproof._demo.gradients import FusedActivation
from gradproof._demo.model import VOCABULARY, Transformer
from gradproof._report import Report
from gradproof._traces import diff, record

_STEPS = 5
_LEARNING_RATE = 0.01


class Switched(FusedActivation):
    """A right SiLU in train mode, and the one with the wrong backward in eval mode."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * x.sigmoid() if self.training else super().forward(x)


def _record_training(path: Path, broken_from: int | None) -> Path:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Transformer()
        activation = Switched()
        model.set_submodule("layers.2.act", activation)
        optimizer = torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE)
        with record(model, path, optimizer=optimizer, detail="sketch"):
            for step in range(_STEPS):
                if step == broken_from:
                    activation.eval()
                ids = torch.randint(VOCABULARY, (4, 16))
                nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()
    return path


def late_bug() -> Report:
    # What a recorder says about the disk is of no use for traces that are removed at once.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        healthy = _record_training(Path(folder) / "a", broken_from=None)
        broken = _record_training(Path(folder) / "b", broken_from=3)
        report = diff(healthy, broken)
    return replace(report, title="run b against run a")
