"""Two recorded training runs."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from gradproof._demo.gradients import VOCABULARY, FusedActivation, Transformer
from gradproof._report import Report
from gradproof._traces import diff, record


def _train(path: Path, broken_from: int | None) -> Path:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Transformer()
        model.set_submodule("layers.2.act", Switched())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with record(model, path, optimizer=optimizer, detail="sketch"):
            for step in range(5):
                model.get_submodule("layers.2.act").train(broken_from is None or step < broken_from)
                ids = torch.randint(VOCABULARY, (4, 16))
                nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()
    return path


class Switched(FusedActivation):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * x.sigmoid() if self.training else super().forward(x)


def late_bug() -> Report:
    with tempfile.TemporaryDirectory() as folder:
        report = diff(_train(Path(folder) / "a", None), _train(Path(folder) / "b", 3))
    return replace(report, title="run b against run a")
