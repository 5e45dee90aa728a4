"""A model against a committed sketch of itself, for the pytest fixture."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradproof._compare import compare
from gradproof._compare.roles import Both
from gradproof._report import Finding, GradproofError, Kind, Report, ReportBuilder
from gradproof._report.coverage import Entry, Item, Part, Status
from gradproof._report.words import listing
from gradproof._run import arguments, sites
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject
from gradproof._traces.capture.recorder import record
from gradproof._traces.judge.api import diff
from gradproof._traces.store import folder
from gradproof._traces.store.sources import open_source

_BEYOND_ROUNDING = (Kind.DIFFERENT_CODE, Kind.DIFFERENT_GRADIENT, Kind.CUT_GRADIENT)

Changes = dict[str, list[sites.SettingChange]]
"""By module, the settings that differ from the snapshot's."""


def check(
    path: Path,
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    loss: Callable[[Any], Any] | None,
    update: bool,
) -> tuple[Report, str | None]:
    """Record one forward and backward, and diff it with the sketch at `path`, which `update` replaces first.

    Returns:
        The report, and words for the settings that have changed although it passes.
    """
    arguments.module(model, "A snapshot")
    arguments.loss(loss)
    if not update and not path.exists():
        raise GradproofError(
            f"There is no snapshot at {path}. Run pytest with --gradproof-update, and commit that folder."
        )
    with tempfile.TemporaryDirectory() as scratch:
        fresh, inputs = Path(scratch) / "now", arguments.inputs(args, kwargs)
        for target in (fresh, path) if update else (fresh,):  # the old one goes only once the model has run
            _sketch(target, model, inputs, loss)
        if not folder.step_numbers(fresh):
            raise GradproofError("The snapshot could not be recorded. The warning above says why.")
        report = replace(diff(path, fresh), title=f"{arguments.title(model)} against its snapshot {path.name}")
        changes = _changes(path, fresh) if report.ok else {}
        if not changes:
            return report, None
        findings = _effects_of(changes, model, inputs, loss, Both(path, fresh), report)
    if findings:
        return _failed(report, findings), None
    shown = [f"{site or 'the root'} has {each.describe()}" for site, changed in changes.items() for each in changed]
    return report, listing(shown, 2)


def _failed(report: Report, findings: list[Finding]) -> Report:
    """The diff's account, with the sites that the findings blame."""
    builder = ReportBuilder(findings=findings, sites=report.sites)
    for row in report.coverage:
        item = Item(Part(row["part"]), row["name"], row["phase"])
        builder.coverage.entries[item] = Entry(Status(row["status"]), row["resolution"], row["reason"])
    return builder.finish(report.title, "")


def _changes(path: Path, fresh: Path) -> Changes:
    old, new = (source.read(source.steps[0]).modules for source in map(open_source, (path, fresh)))
    found = {
        site: sites.setting_changes(old[site].settings, now.settings)
        for site, now in new.items()
        if site in old and old[site].type == now.type
    }
    return {site: changed for site, changed in found.items() if changed}


def _is_as_close(twin: Report, model: Report) -> bool:
    """If the old settings lead away from the snapshot, they mean something else to the new code."""
    return twin.ok and (bool(model.resolution) or not twin.resolution)  # a resolution of 0 is equal bits


def _effects_of(
    changes: Changes,
    model: nn.Module,
    inputs: Any,
    loss: Callable[[Any], Any] | None,
    paths: Both[Path],
    report: Report,
) -> list[Finding]:
    """A setting such as `eps` may matter less than a sketch's rounding. Exact arithmetic shows whether it does."""
    old = {site: {each.key: each.reference for each in changed} for site, changed in changes.items()}
    try:
        twin = sites.with_settings(model, old)
        _sketch(paths.candidate, twin, inputs, loss)
        if not _is_as_close(diff(*paths), report):
            return []
        return [found for found in compare(twin, model, *inputs, loss=loss).findings if found.kind in _BEYOND_ROUNDING]
    except Exception:  # copying raises whatever the model holds, and its code may refuse the old settings
        return []


def _sketch(path: Path, model: nn.Module, inputs: Any, loss: Callable[[Any], Any] | None) -> None:
    args, kwargs = inputs
    with Guard(0) as guard, torch.inference_mode(False), torch.enable_grad():
        subject = Subject(model, args, kwargs, guard, 0, loss=loss)
        subject.accumulate = subject.copy_arguments = True
        subject.reset()
        with record(model, path, detail="sketch", overwrite=True):
            outputs = subject.forward()
            subject.backward(outputs, subject.cotangents_for(outputs))
