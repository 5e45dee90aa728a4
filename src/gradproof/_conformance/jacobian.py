"""The gradient check on a sweep's cases: the whole Jacobian, or a backward for which the reference has none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradproof._conformance import accounting, layouts
from gradproof._conformance.cases import Case, OpArguments, eps_of
from gradproof._conformance.reference import ReferenceResult
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.sweep import TriedCases, Variation
from gradproof._gradients import examine
from gradproof._numerics import measures
from gradproof._overrides import OVERRIDES
from gradproof._report import Coverage, GradproofError, Item, ReportBuilder, Status
from gradproof._report.words import counted
from gradproof._run import tree, user_code

_MOST_COST = 256
"""The whole Jacobian takes a backward for each element, so its cases are cut down to about this many."""


@dataclass(frozen=True)
class JacobianCases:
    """The cases `chosen` for the gradient check, and the smaller ones that were `run` to find them."""

    chosen: Sequence[Case] = ()
    run: Sequence[Case] = ()


def choose_cases(runner: CaseRunner, tried: TriedCases, exhaustive: bool) -> JacobianCases:
    """A case for each option that passed, in the widest dtype that did. None at all if anything failed."""
    if any(runner.results[case].failure for case in tried):
        return JacobianCases()
    widest = _widest_for_each_option(runner, tried)
    if not (exhaustive or OVERRIDES.exhaustive):
        return JacobianCases([case for case in widest if runner.results[case].gradients is None])

    chosen, run = [], []
    for case in widest:
        if runner.results[case].gradients in (None, "passed"):
            small, halves = _made_small(runner, case)
            chosen.append(small)
            run += halves
    return JacobianCases(chosen, run)


def _widest_for_each_option(runner: CaseRunner, tried: TriedCases) -> list[Case]:
    passed = [
        case
        for case, variation in tried.items()
        if variation in (Variation.NONE, Variation.OPTIONS) and runner.results[case].passed
    ]
    widest: dict[object, Case] = {}
    for case in sorted(passed, key=lambda case: eps_of(case.dtype)):
        widest.setdefault((case.space, case.device, case.choices), case)
    return list(widest.values())


def _made_small(runner: CaseRunner, case: Case) -> tuple[Case, list[Case]]:
    """Halve the largest size for as long as the result passes. Also returns all the cases that this ran."""
    run = []

    def passes(half: Case) -> bool:
        if runner.fatal:
            return False
        run.append(half)
        return runner.run(half).passed

    while case.sizes and runner.cost(case) > _MOST_COST:
        largest_first = sorted(range(len(case.sizes)), key=case.sizes.__getitem__, reverse=True)
        halves = [case.halved(axis) for axis in largest_first if case.sizes[axis] > 2]
        smaller = next(filter(passes, halves), None)
        if smaller is None:
            break
        case = smaller
    return case, run


def check(runner: CaseRunner, cases: Sequence[Case], exhaustive: bool, builder: ReportBuilder) -> None:
    """Hold the kernel's backward to finite differences on the chosen cases, up to the first that does not pass."""
    checked = 0
    for case in cases:
        reference = runner.reference_result(case)
        if reference is None or not reference.inputs.requires_grad or reference.has_nan:
            continue
        words = runner.describe(case, reference.inputs)
        items = [
            accounting.gradient_of(name) for name, tensor in reference.inputs.named_tensors if tensor.requires_grad
        ]
        if not _gives_float_tensor(runner, reference):
            builder.coverage.skip(items, "The kernel returns no floating-point tensor, so it has no backward.")
            continue
        own = _check_gradients(runner, reference.inputs, exhaustive)
        if own.findings:
            builder.findings += [replace(found, evidence=found.evidence | {"input": words}) for found in own.findings]
            return
        if own.doubts:
            builder.doubt(f"The gradient check cannot tell for {words}: {own.doubts[0]}")
            return
        checked += _take_coverage(own, items, builder.coverage)
    _say_what_was_checked(checked, exhaustive, builder)


def _gives_float_tensor(runner: CaseRunner, reference: ReferenceResult) -> bool:
    """False for a kernel that returns only integers, booleans, Python numbers or arrays."""
    inputs = reference.inputs.copied()
    try:
        result = inputs.given_to(runner.kernel, "The kernel")
    except user_code.SubjectError:
        return True  # the gradient check will report that
    written = [inputs.tensors[index] for index in reference.written]
    return any(measures.is_float(tensor.dtype) for _, tensor in tree.tensors((result, written)))


def _take_coverage(own: ReportBuilder, items: list[Item], coverage: Coverage) -> bool:
    """Enter what the gradient check made of these gradients. Returns whether it verified any."""
    report = own.finish(title="", claim="")
    verified = False
    for item in items:
        entry = own.coverage.entries.get(item)
        if entry is not None and entry.status is Status.NOT_APPLICABLE:
            coverage.skip([item], entry.reason or "")
        elif report.resolution is None:
            coverage.expect([item], report.summary)
        else:
            coverage.verify([item], report.resolution)
            verified = True
    return verified


def _check_gradients(runner: CaseRunner, inputs: OpArguments, exhaustive: bool) -> ReportBuilder:
    """The gradient check's own report, whose notes are of no use in a sweep's."""
    builder = ReportBuilder()
    seed = runner.spaces[0].seed
    if any(map(layouts.is_far, inputs.tensors)):  # that check keeps a copy of each argument's whole block
        inputs = inputs.replaced(inputs.fresh_leaves())
    try:
        examine(
            builder, runner.kernel, inputs.args, inputs.kwargs, allow=(), include=None, seed=seed, exhaustive=exhaustive
        )
    except GradproofError as error:
        builder.doubt(str(error).partition("\n")[0])
    return builder


def _say_what_was_checked(checked: int, exhaustive: bool, builder: ReportBuilder) -> None:
    if checked:
        whole = exhaustive or OVERRIDES.exhaustive
        what = "Every entry of the Jacobian was" if whole else "The reference has no backward, so the kernel's was"
        builder.note(f"{what} held to finite differences, on {counted(checked, 'input')}.")
    elif exhaustive:
        builder.doubt(
            "exhaustive=True found no gradient to check. Let the samples require one, and give the kernel a backward."
        )
