"""The stages of one sweep, in order."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gradproof import _torch
from gradproof._conformance import findings, first_case, grid, jacobian, verdict
from gradproof._conformance.cases import Case, InputSpace
from gradproof._conformance.failures import KernelFailure, KernelSymptom
from gradproof._conformance.grouping import KernelBug
from gradproof._conformance.plan import SweepPlan
from gradproof._conformance.reference_shadow import RandomReferenceError
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.sampled import SampleSpace
from gradproof._conformance.sweep import Sweep, TriedCases, Variation
from gradproof._numerics import placement
from gradproof._report import Kind, Report, ReportBuilder
from gradproof._run import arguments
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject

_SAMPLES_FOR_EACH_SIZE = 3
"""More samples than this share out the sizes, so that a long list does not cost a whole sweep for each."""


@dataclass(frozen=True)
class SweepResult:
    """The report, and how many cases each known failure excused."""

    report: Report
    known_failures: Counter[str]


def check(plan: SweepPlan, kernel: Callable[..., Any], seed: int, import_lines: list[str]) -> SweepResult:
    """Sweep a kernel. `import_lines` are those with which a script imports it."""
    builder = ReportBuilder()
    claim = ""
    known: Counter[str] = Counter()
    with placement.chosen(plan.shadow_device, builder), _torch.inconclusive_if_blind(builder):
        try:
            with _guarded_runner(plan, kernel, seed) as runner:
                tried = _run_stages(plan, runner, import_lines, builder)
            known = grid.count_known_failures(runner, tried)
            claim = verdict.claim(runner, tried, builder.coverage)
            _conclude(plan, runner, tried, known, builder)
        except RandomReferenceError:
            builder.doubt(
                "The reference draws random numbers, so no kernel can be held to its values. Pass the mask or "
                "the noise as an argument, or use gp.check_gradients."
            )
    return SweepResult(builder.finish(_title(plan, kernel), claim), known)


def _run_stages(plan: SweepPlan, runner: CaseRunner, import_lines: list[str], builder: ReportBuilder) -> TriedCases:
    """Run all cases and explain those that fail."""
    _torch.OPERATORS.require()  # to poison a kernel's fresh memory, whatever the reference needs
    tried = _sweep_all(plan, runner, builder)
    for_jacobian = jacobian.choose_cases(runner, tried, plan.exhaustive)
    for case in for_jacobian.run:
        tried.setdefault(case, Variation.SIZES)  # so that a failure among them is reported like any other

    grid.add_grid(runner, tried, builder)
    builder.coverage.absorb(verdict.coverage_of(runner, tried))
    findings.add_findings(runner, list(tried), plan.all_dtypes(), import_lines, builder)
    if not builder.findings:
        if doubt := verdict.doubt_about_gradients(runner, tried):
            builder.doubt(doubt)
            builder.coverage.miss(verdict.unjudged_gradients(runner, tried, builder.coverage), doubt)
        jacobian.check(runner, for_jacobian.chosen, plan.exhaustive, builder)
    return tried


def _sweep_all(plan: SweepPlan, runner: CaseRunner, builder: ReportBuilder) -> TriedCases:
    shared_by = math.ceil(len(runner.spaces) / _SAMPLES_FOR_EACH_SIZE)
    tried: TriedCases = {}
    for space in runner.spaces:
        for device, dtypes in _dtypes_by_device(plan, space).items():
            first_case.prepare(runner, space.usual_case(dtypes[0], device), builder)
            tried |= Sweep(runner, space, device, shared_by).run(dtypes)
    return tried


def _conclude(
    plan: SweepPlan, runner: CaseRunner, tried: TriedCases, known: Counter[str], builder: ReportBuilder
) -> None:
    """Say why nothing was compared, if so, and name the known failures that may be out of date."""
    if not builder.findings and not any(runner.results[case].passed for case in tried):
        builder.doubt(verdict.why_nothing_passed(runner, tried))

    if plan.only_dtype is None and not builder.findings:  # a part of a sweep need not meet them all
        for reason in plan.known_failures:
            if reason not in known:
                builder.note(f"No case failed that this known failure names: {reason}")


def report_crash(
    plan: SweepPlan, kernel: Callable[..., Any], seed: int, import_lines: list[str], case: Case, how: str
) -> Report:
    """The report for a case that ended another process. The kernel is not called."""
    bug = KernelBug(case, KernelFailure(Kind.CRASH, KernelSymptom.CRASH, got=how))
    with _guarded_runner(plan, kernel, seed) as runner:
        return ReportBuilder([findings.finding_for(runner, bug, import_lines)]).finish(_title(plan, kernel), "")


def accepts_anything(plan: SweepPlan, kernel: Callable[..., Any]) -> bool:
    """Whether the kernel accepts some dtype on some device."""
    with _guarded_runner(plan, kernel, seed=0) as runner:
        return any(
            Sweep(runner, space, device).find_base(dtype)
            for space in runner.spaces
            for device, dtypes in _dtypes_by_device(plan, space).items()
            for dtype in dtypes
        )


@contextmanager
def _guarded_runner(plan: SweepPlan, kernel: Callable[..., Any], seed: int) -> Iterator[CaseRunner]:
    """A runner, while the user's generators, buffers and gradients are guarded."""
    if any(device.startswith("cuda") for device in plan.all_devices()):
        torch.cuda.init()  # so that the guard keeps its generator too
    with Guard(seed) as guard, torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about our odd inputs, and as errors they would pass for refusals
        for function in (plan.reference, kernel):
            Subject(function, (), {}, guard, seed)  # guards all that it holds on to
        guard.reseed()
        for number, sample in enumerate(plan.samples):  # an error on the user's own sample is theirs to see
            sample.copied().given_to(plan.reference, f"On samples[{number}], which is the call {sample}, the reference")
        yield CaseRunner(plan.reference, kernel, plan.spaces(seed), plan.known_reason)


def _dtypes_by_device(plan: SweepPlan, space: InputSpace) -> dict[str, list[torch.dtype]]:
    """The dtypes to try on each device. A device that has none of them is left out."""
    sample = space.sample if isinstance(space, SampleSpace) else None
    found = {}
    for device in plan.devices_for(sample):
        if dtypes := [dtype for dtype in plan.dtypes_for(sample) if _has_dtype(device, dtype)]:
            found[device] = dtypes
    return found


def _has_dtype(device: str, dtype: torch.dtype) -> bool:
    return dtype.to_real() != torch.float64 or _torch.has_float64(torch.device(device))


def _title(plan: SweepPlan, kernel: Callable[..., Any]) -> str:
    return f"{arguments.title(kernel)} against {plan.name}"
