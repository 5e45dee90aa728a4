"""The stages of one sweep, in order."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from gradproof import _torch
from gradproof._conformance import findings, grid, jacobian
from gradproof._conformance.bench import CRASH, Bench
from gradproof._conformance.calling import evaluate, is_refusal, pull
from gradproof._conformance.cases import PLAIN, Case, Space
from gradproof._conformance.plan import Plan
from gradproof._conformance.sampled import Sampled
from gradproof._conformance.sweep import Sweep
from gradproof._conformance.truth import RandomError, ReferenceResult
from gradproof._numerics import measures, placement
from gradproof._report import GradproofError, Report, ReportBuilder
from gradproof._run import arguments, user_code
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject
from gradproof._shadow import graph

_FULL_SAMPLES = 3


def check(plan: Plan, kernel: Callable[..., Any], seed: int, origin: list[str]) -> Report:
    """Sweep a kernel. `origin` holds the lines with which a script imports it."""
    return check_with_known(plan, kernel, seed, origin)[0]


def check_with_known(
    plan: Plan, kernel: Callable[..., Any], seed: int, origin: list[str]
) -> tuple[Report, Counter[str]]:
    """The report, and how many cases each known failure excused."""
    builder, claim, known = ReportBuilder(), "", Counter[str]()
    with placement.chosen(plan.shadow_device, builder), _torch.inconclusive_if_blind(builder):
        try:
            with _bench(plan, kernel, seed) as bench:
                tried = _sweep(plan, bench, origin, builder)
            claim, known = _conclude(plan, bench, tried, builder)
        except RandomError:
            builder.doubt(
                "The reference draws random numbers, so no kernel can be held to its values. Pass the mask or "
                "the noise as an argument, or use gp.check_gradients."
            )
    return builder.finish(_title(plan, kernel), claim), known


def _sweep(plan: Plan, bench: Bench, origin: list[str], builder: ReportBuilder) -> dict[Case, str]:
    """Run all cases and explain those that fail. Returns each case with what was varied in it."""
    _torch.OPERATORS.require()  # to poison a kernel's fresh memory, whatever the reference needs
    tried: dict[Case, str] = {}
    for space in bench.spaces:
        for device, dtypes in _settings(plan, space):
            _start(bench, space, space.home(dtypes[0], device), builder)
            sweep = Sweep(bench, space, device, math.ceil(len(bench.spaces) / _FULL_SAMPLES))
            sweep.run(dtypes)
            tried |= sweep.tried
    chosen = jacobian.choose(bench, tried, plan.exhaustive)
    grid.describe(bench, tried, builder)
    findings.explain(bench, list(tried), origin, builder)
    if not builder.findings:
        _doubt_gradients(bench, tried, builder)
        jacobian.check(bench, chosen, plan.exhaustive, builder)
    return tried


def _conclude(plan: Plan, bench: Bench, tried: dict[Case, str], builder: ReportBuilder) -> tuple[str, Counter[str]]:
    """What a pass would claim, and how many cases each known failure excused."""
    outcomes, known = [bench.outcomes[case] for case in tried], grid.known_among(bench, tried)
    passed = [outcome for outcome in outcomes if outcome.status == "passed"]
    if passed:
        builder.compared(max(bench.outcomes[case].resolution for case, varied in tried.items() if varied == PLAIN))
    elif not builder.findings:
        builder.doubt(_why_nothing(bench, tried))
    for reason in plan.known if plan.only is None and not builder.findings else ():
        if reason not in known:
            builder.note(f"No case failed that this known failure names: {reason}")
    what = "Values and gradients" if any(outcome.gradients == "passed" for outcome in passed) else "Values"
    return f"{what} agree with the reference in {len(passed):,} cases", known


def crashed(plan: Plan, kernel: Callable[..., Any], seed: int, origin: list[str], case: Case, how: str) -> Report:
    """The report for a case that ended another process. The kernel is not called."""
    with _bench(plan, kernel, seed) as bench:
        fault = replace(CRASH, text=f"{CRASH.text} ({how})")
        return ReportBuilder([findings.finding(bench, case, fault, None, origin)]).finish(_title(plan, kernel), "")


def takes_any(plan: Plan, kernel: Callable[..., Any]) -> bool:
    """Whether the kernel accepts some dtype on some device."""
    with _bench(plan, kernel, 0) as bench:
        return any(
            Sweep(bench, space, device, 1).accepted(space.home(dtype, device))
            for space in bench.spaces
            for device, dtypes in _settings(plan, space)
            for dtype in dtypes
        )


@contextmanager
def _bench(plan: Plan, kernel: Callable[..., Any], seed: int) -> Iterator[Bench]:
    if any(device.startswith("cuda") for device in plan.all_devices()):
        torch.cuda.init()  # so that the guard keeps its generator too
    with Guard(seed) as guard, torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about our odd inputs, and as errors they would pass for refusals
        for function in (plan.reference, kernel):
            Subject(function, (), {}, guard, seed)  # guards all that it holds on to
        guard.reseed()
        for number, sample in enumerate(plan.samples):
            sample.copied().given_to(plan.reference, f"On samples[{number}], which is the call {sample}, the reference")
        yield Bench(plan.reference, kernel, plan.spaces(seed), plan.excuse)


def _settings(plan: Plan, space: Space) -> list[tuple[str, list[torch.dtype]]]:
    sample = space.sample if isinstance(space, Sampled) else None
    dtypes = plan.dtypes_for(None if sample is None else space.given[0])
    settings = [(device, [d for d in dtypes if _has_dtype(device, d)]) for device in plan.devices_for(sample)]
    return [(device, possible) for device, possible in settings if possible]


def _has_dtype(device: str, dtype: torch.dtype) -> bool:
    return dtype.to_real() != torch.float64 or _torch.has_float64(torch.device(device))


def _start(bench: Bench, space: Space, home: Case, builder: ReportBuilder) -> None:
    """Look at the first case of a space."""
    truth = bench.truth(home)
    if isinstance(truth, user_code.SubjectError) and not isinstance(space, Sampled):
        raise GradproofError(f"On the usual sizes and options, {bench.inputs(home)}: {truth}") from truth.__cause__
    if not isinstance(truth, ReferenceResult):
        return
    if not truth.count:
        raise GradproofError("The reference returns no tensor and changes none, so there is nothing to compare.")
    if truth.coarse:
        builder.note("The reference is opaque and does not run in float64, so its own rounding widens the limits.")
    outputs = [measures.dense(output) for output in truth.exact[: truth.count] if output is not None]
    if count := sum(int(output.isnan().sum()) for output in outputs):
        builder.note(
            f"The reference gives NaN in {count:,} elements for {truth.inputs}. Matching NaN does not count as a pass."
        )
    if isinstance(space, Sampled) and not any(tensor.requires_grad for _, tensor in space.sample.tensors()):
        if bench.run(home).status == "passed" and _adopt_gradients(bench, space, truth, builder):
            bench.forget(space)
        elif bench.run(home).status == "passed" and any(
            measures.is_float(tensor.dtype) for _, tensor in space.sample.tensors()
        ):
            builder.note("Gradients were not checked where no tensor of a sample requires one.")


def _adopt_gradients(bench: Bench, space: Sampled, truth: ReferenceResult, builder: ReportBuilder) -> bool:
    """Check a backward that the user wrote, even though the sample does not ask for it."""
    tensors = [t.detach().clone().requires_grad_(measures.is_float(t.dtype)) for _, t in truth.inputs.tensors()]
    try:
        outputs = [t for _, t in evaluate(bench.kernel, truth.inputs.replaced(tensors), truth.written, "The kernel")]
    except user_code.SubjectError:
        return False
    if not any(map(_torch.is_custom, graph.reachable(outputs, 0))):
        return False
    try:
        gradients = pull(outputs, truth.cotangents, tensors)
    except user_code.SubjectError as error:
        if not is_refusal(error):
            builder.doubt(_crash(f"for {truth.inputs}", error.brief))
        return False
    given = [
        t.detach().requires_grad_(g is not None) for (_, t), g in zip(space.sample.tensors(), gradients, strict=True)
    ]
    space.sample, space.lenient = space.sample.replaced(given), True
    return True


def _doubt_gradients(bench: Bench, tried: dict[Case, str], builder: ReportBuilder) -> None:
    """Right values make no pass if the backward crashes, or if it refuses all that a sample or a spec asks of it."""
    refused = [case for case in tried if bench.outcomes[case].gradients == "unsupported"]
    if crashes := [case for case in refused if bench.outcomes[case].crashed]:
        inputs = bench.inputs(crashes[0])
        assert inputs is not None
        count = f"in {len(crashes):,} cases, first " * (len(crashes) > 1)
        builder.doubt(_crash(f"{count}for {bench.describe(crashes[0], inputs)}", bench.outcomes[crashes[0]].reason))
        return
    judged = {case.space for case in tried if bench.outcomes[case].gradients == "passed"}
    for case in refused:
        if case.space not in judged and not (space := bench.spaces[case.space]).lenient:
            what = f"samples[{case.space}]" if isinstance(space, Sampled) else "the spec"
            builder.doubt(
                f"No gradient was checked for {what}, which asks for one ({bench.outcomes[case].reason}). Give the "
                "kernel a backward, or inputs that require no gradient."
            )
            return


def _crash(where: str, error: str) -> str:
    return (
        f"The kernel's backward raises {where}, which its forward accepts ({error}). Mend it, or raise "
        "NotImplementedError for what it does not support."
    )


def _why_nothing(bench: Bench, tried: dict[Case, str]) -> str:
    for status, words in (
        ("known", "Every case is a known failure"),
        ("unsupported", "The kernel refuses every case"),
        ("skipped", "Nothing could be compared"),
    ):
        for case in tried:
            outcome = bench.outcomes[case]
            if outcome.status == status and outcome.reason:
                return f"{words}. For {bench.inputs(case)}: {outcome.reason.rstrip('.')}."
    return "Nothing was compared: the inputs cannot be made in the dtypes that were asked for."


def _title(plan: Plan, kernel: Callable[..., Any]) -> str:
    return f"{arguments.title(kernel)} against {plan.name}"
