"""Small pieces from which tests build healthy models and their broken twins."""

import linecache
from pathlib import Path

import torch
from torch import nn

from tests.cases.awkward_cases import custom

ROOT = Path(__file__).parents[2]


def randn(*shape, seed=0, dtype=torch.float32, scale=1.0):
    wide = torch.complex64 if dtype.is_complex else torch.float32
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=wide)
    return (scale * values).to(dtype).requires_grad_()


def scaled(factor):
    """The identity, with a backward that is `factor` times the right one."""
    return custom(torch.clone, lambda x, g: factor * g)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Net(nn.Module):
    """A module with the given parts, whose forward is `body(self, *args)`."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.body(self, *args)


def covered(report, name, phase="backward"):
    """The status that the coverage gives a tensor or a site."""
    (status,) = [row["status"] for row in report.coverage if (row["name"], row["phase"]) == (name, phase)]
    return status


def mlp(*middle, width=16):
    """Linear layers at the even positions, and the given functions or modules between them."""
    layers = [nn.Linear(width, width)]
    for part in middle:
        layers += [part if isinstance(part, nn.Module) else Apply(part), nn.Linear(width, width)]
    return nn.Sequential(*layers)


def passes(report):
    assert report.verdict == "pass", str(report)
    return report


def only_finding(report, kind="wrong-gradient"):
    assert [finding.kind for finding in report.findings] == [kind], str(report)
    return report.findings[0]


def text_at(source):
    """The line of code that a finding points to."""
    file, _, number = source.rpartition(":")
    path = file if Path(file).exists() else next((ROOT / "tests").rglob(Path(file).name))
    return linecache.getline(str(path), int(number))
