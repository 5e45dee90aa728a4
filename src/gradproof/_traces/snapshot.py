"""A model against a committed sketch of itself, for the pytest fixture."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradproof._engine import arguments
from gradproof._engine.guard import Guard
from gradproof._engine.subject import Subject
from gradproof._report import GradproofError, Report
from gradproof._traces.capture.recorder import record
from gradproof._traces.judge.api import diff
from gradproof._traces.store import folder


def check(
    path: Path,
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    loss: Callable[[Any], Any] | None,
    update: bool,
) -> Report:
    """Record one forward and backward, and diff it with the sketch at `path`, which `update` replaces first."""
    arguments.module(model, "A snapshot")
    arguments.loss(loss)
    if not update and not path.exists():
        raise GradproofError(
            f"There is no snapshot at {path}. Run pytest with --gradproof-update, and commit that folder."
        )
    with tempfile.TemporaryDirectory() as scratch:
        fresh = Path(scratch) / "now"
        for target in (fresh, path) if update else (fresh,):  # the old one goes only once the model has run
            _sketch(target, model, arguments.inputs(args, kwargs), loss)
        if not folder.step_numbers(fresh):
            raise GradproofError("The snapshot could not be recorded. The warning above says why.")
        return replace(diff(path, fresh), title=f"{arguments.title(model)} against its snapshot {path.name}")


def _sketch(path: Path, model: nn.Module, inputs: Any, loss: Callable[[Any], Any] | None) -> None:
    args, kwargs = inputs
    with Guard(0) as guard, torch.inference_mode(False), torch.enable_grad():
        subject = Subject(model, args, kwargs, guard, 0, loss=loss)
        subject.accumulate = subject.copy_arguments = True
        subject.reset()
        with record(model, path, detail="sketch", overwrite=True):
            outputs = subject.forward()
            subject.backward(outputs, subject.seeds_for(outputs))
