"""The gradient check on a sweep's cases: the whole Jacobian, or a backward for which the reference has none."""

from collections.abc import Sequence
from dataclasses import replace

from gradproof._conformance.bench import Bench
from gradproof._conformance.cases import PLAIN, Case, eps_of
from gradproof._conformance.truth import ReferenceResult
from gradproof._gradients import examine
from gradproof._overrides import OVERRIDES
from gradproof._report import GradproofError, ReportBuilder

_SMALL = 256


def choose(bench: Bench, tried: dict[Case, str], exhaustive: bool) -> list[Case]:
    """A case for each option that passed, in the widest dtype that did. What is run to find them joins `tried`."""
    if any(bench.outcomes[case].fault for case in tried):
        return []
    cases = [
        case
        for case, varied in tried.items()
        if varied in (PLAIN, "options") and bench.outcomes[case].status == "passed"
    ]
    widest: dict[object, Case] = {}
    for case in sorted(cases, key=lambda case: eps_of(case.dtype)):
        widest.setdefault((case.space, case.device, case.choices), case)
    if exhaustive or OVERRIDES.exhaustive:
        return [_small(bench, c, tried) for c in widest.values() if bench.outcomes[c].gradients in (None, "passed")]
    return [case for case in widest.values() if bench.outcomes[case].gradients is None]


def check(bench: Bench, cases: Sequence[Case], exhaustive: bool, builder: ReportBuilder) -> None:
    """Hold the kernel's backward to finite differences on the chosen cases."""
    whole, done = exhaustive or OVERRIDES.exhaustive, 0
    for case in cases:
        truth = bench.truth(case)
        if not isinstance(truth, ReferenceResult) or not any(
            tensor.requires_grad for _, tensor in truth.inputs.tensors()
        ):
            continue
        alone, words = ReportBuilder(), bench.describe(case, truth.inputs)
        try:
            examine(
                alone,
                bench.kernel,
                truth.inputs.args,
                truth.inputs.kwargs,
                allow=(),
                include=None,
                seed=bench.spaces[0].seed,
                exhaustive=exhaustive,
            )
        except GradproofError as error:
            alone.doubt(str(error).partition("\n")[0])
        if alone.findings:
            builder.findings += [
                replace(finding, evidence=finding.evidence | {"input": words}) for finding in alone.findings
            ]
            return
        if alone.doubts:
            builder.doubt(f"The gradient check cannot tell for {words}: {alone.doubts[0]}")
            return
        done += 1
    if done:
        how = "Every entry of the Jacobian was" if whole else "The reference has no backward, so the kernel's was"
        builder.note(f"{how} held to finite differences, on {done} input{'s' * (done > 1)}.")
    elif exhaustive:
        builder.doubt(
            "exhaustive=True found no gradient to check. Let the samples require one, and give the kernel a backward."
        )


def _small(bench: Bench, case: Case, tried: dict[Case, str]) -> Case:
    """Halve the largest size for as long as the kernel takes the result."""

    def passes(half: Case) -> bool:
        if bench.broken:
            return False
        tried.setdefault(half, "sizes")
        return bench.run(half).status == "passed"

    while case.sizes and bench.spaces[case.space].cost(case.sizes) > _SMALL:
        axes = sorted((axis for axis, size in enumerate(case.sizes) if size > 2), key=lambda axis: -case.sizes[axis])
        halves = (case.sized(axis, (case.sizes[axis] + 1) // 2) for axis in axes)
        smaller = next(filter(passes, halves), None)
        if smaller is None:
            break
        case = smaller
    return case
