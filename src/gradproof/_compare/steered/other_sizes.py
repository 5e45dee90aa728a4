"""Compares two models that agree on the given inputs at other sizes of the candidate's dynamic axes."""

from dataclasses import replace

import torch

from gradproof._compare.steered import findings, outputs, runtime, sizes
from gradproof._compare.steered.forward import Searched
from gradproof._compare.steered.request import Request
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.sizes import Resized
from gradproof._numerics import measures
from gradproof._numerics.tolerances import shipped as rules
from gradproof._overrides import announce
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.coverage import Status
from gradproof._report.words import listing
from gradproof._run import user_code
from gradproof._sources.source import CannotRunError


def compare(request: Request, real: Searched, builder: ReportBuilder) -> None:
    """Try each in turn, up to the first that shows a fault. `real` is the search at the given sizes."""
    axes = request.sources.candidate.dynamic_axes(request.inputs)
    tried: dict[str, list[str]] = {}
    for first in sizes.trials(request.inputs, axes, real.sides.reference):
        trial, expected = _that_the_reference_takes(request, first)
        tried.setdefault(first.axis.name, [])
        if trial is None:
            continue
        announce(f"trying {trial.axis.name} = {trial.size}")
        tried[trial.axis.name].append(str(trial.size))
        found = _at_other_size(request, real, trial, expected)
        if found.findings or found.doubts:
            builder.absorb(found)
            return
    if done := [f"{name} = {' and '.join(each)}" for name, each in tried.items() if each]:
        builder.note(f"They also agree at {'; '.join(done)}.")
    if left := [name for name, each in tried.items() if not each]:
        builder.note(f"The reference takes no other size of {listing(left)}, so none was tried.")


def _that_the_reference_takes(
    request: Request, trial: Resized | None
) -> tuple[Resized | None, dict[str, torch.Tensor]]:
    while trial is not None:
        try:
            expected = request.sources.reference.outputs(trial.inputs)
        except (user_code.SubjectError, CannotRunError):
            expected = {}
        if expected and not any(each.isnan().any() for each in expected.values()):
            return trial, expected
        trial = trial.fallback
    return None, {}


def _at_other_size(
    request: Request, real: Searched, trial: Resized, expected: dict[str, torch.Tensor]
) -> ReportBuilder:
    """Only outputs that are further off than at the given size are worth a search."""
    where = f"with {trial.axis.name} = {trial.size}"
    advice = "A size or a branch was fixed when the model was traced: look for int(), len() or an `if` on a size."
    try:
        got = request.sources.candidate.outputs(trial.inputs)
        errors = outputs.errors(replace(real.sides, real_positions=None), real.pairs, expected, got)
        eps = max(measures.eps(real.sides.precision), request.sources.candidate.runtime_eps())
        if all(error <= rules.output_limit(eps, [real.errors[port]]) for port, error in errors.items()):
            return ReportBuilder()
        searched = request.search(request.traced(trial.inputs))
    except CannotRunError as error:
        return ReportBuilder(findings=[_refused(real.sides, trial, error)])
    if searched.errors:
        runtime.judge(searched, got, request.selection)
    advice = f"This shows {where}, and not at the size that you gave. {advice}"
    evidence = {"axis": trial.axis.name, "size": trial.size}
    found = ReportBuilder()
    found.findings = [
        replace(each, message=f"{each.message} {advice}", evidence=each.evidence | evidence)
        for each in searched.builder.findings
    ]
    if not found.findings and (searched.builder.doubts or searched.builder.coverage.having(Status.NOT_CHECKED)):
        found.doubt(f"The outputs differ more {where}, and no site was found to be at fault. Compare at that size.")
    return found


def _refused(sides: Sides, trial: Resized, error: CannotRunError) -> Finding:
    message = (
        f"The axis {trial.axis.name} is declared dynamic, but at a size of {trial.size} only the reference runs. "
        f"A size was fixed when the model was traced, as by int(), len() or a cache. The error: {error.reason}"
    )
    finding = Finding(
        kind=Kind.CRASH, message=message, phase="forward", evidence={"axis": trial.axis.name, "size": trial.size}
    )
    site = None if error.node is None else sides.site_of(error.node)
    return findings.placed(sides, finding, site, [] if error.node is None else [error.node], [])
