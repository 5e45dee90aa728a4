"""From the failing cases of a sweep to a few findings, each shrunk, described and with its script."""

from collections.abc import Sequence
from dataclasses import replace

from gradproof._conformance import patterns, script, trial
from gradproof._conformance.bench import Bench
from gradproof._conformance.cases import Case
from gradproof._conformance.faults import Fault
from gradproof._conformance.probe import CLEAR, Probe
from gradproof._conformance.sampled import Sampled
from gradproof._conformance.shrink import shrink
from gradproof._conformance.truth import ReferenceResult
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import frames

_MOST = 4
_INCIDENTAL = ("size", "elements", "values", "dtype")
"""Failures whose patterns differ only along these axes are taken for one bug."""


def explain(bench: Bench, tried: Sequence[Case], origin: list[str], builder: ReportBuilder) -> None:
    """Add a finding for each distinct failure among the cases that were tried."""
    # If the sweep itself broke off, what failed before may have had the same cause.
    if not bench.broken:
        _distinct(bench, tried, origin, builder)
    if bench.broken:
        builder.findings.insert(0, finding(bench, *bench.broken, None, origin))
        builder.note("The sweep stopped at the first finding, since later calls would only inherit it.")


def _distinct(bench: Bench, tried: Sequence[Case], origin: list[str], builder: ReportBuilder) -> None:
    """Shrink and describe the failures, for as long as further calls can be trusted."""
    left = [(case, fault) for case in tried if (fault := bench.outcomes[case].fault) is not None]
    # The plainest case first, but one that fails clearly before one that only just does.
    left.sort(key=lambda pair: bench.outcomes[pair[0]].strain < CLEAR)
    described: dict[object, tuple[Case, Fault, list[patterns.Condition]]] = {}
    exceptions: dict[object, str] = {}
    for _ in range(_MOST):
        if not left:
            break
        (found, fault), left = left[0], left[1:]
        probe = Probe(bench, found)
        first = next(
            case
            for case in tried
            if case.space == found.space and bench.outcomes[case].status not in ("unsupported", "skipped")
        )
        small = shrink(bench, found, probe.clearly, first)
        conditions = patterns.Search(bench, found, small, Probe(bench, small), tried).conditions()
        if bench.broken:  # the search was cut short, so its pattern may be false
            described["cut short"], left = (small, bench.outcomes[small].fault or fault, []), []
            break
        left = [
            (case, other)
            for case, other in left
            if other.family != fault.family or not all(c.holds(case) for c in conditions if c.sharp)
        ]
        if probe.gradual:  # any other error near the limit is most likely the same loss of precision
            left = [
                (c, other) for c, other in left if other.family != fault.family or bench.outcomes[c].strain >= 4 * CLEAR
            ]
        shrunk = bench.outcomes[small].fault or fault
        axes = frozenset((c.axis, c.number) for c in conditions if c.sharp and c.axis not in _INCIDENTAL)
        key = fault.family, shrunk.names, axes
        earlier = described.setdefault(key, (small, shrunk, conditions))
        # Another dtype may have another vector width, and that is neither a second bug nor an exception.
        if small.dtype == earlier[0].dtype == found.dtype and not all(c.holds(found) for c in earlier[2] if c.sharp):
            exceptions.setdefault(key, str(bench.inputs(found)))
    for each, (small, shrunk, conditions) in described.items():
        builder.findings.append(
            finding(bench, small, shrunk, patterns.sentence(conditions, exceptions.get(each)), origin)
        )
        usual = list(bench.spaces[small.space].sizes.values())
        if isinstance(bench.spaces[small.space], Sampled) and _parts_equals(usual, small.sizes, conditions):
            builder.note(
                "Sizes that are equal in the sample were varied apart, since the reference accepts that. If they "
                "must be equal, make the kernel or the reference raise."
            )
    if left:
        builder.note(f"{len(left)} more failing cases were not looked into. Mend these first.")


def _parts_equals(usual: list[int], sizes: Sequence[int], conditions: list[patterns.Condition]) -> bool:
    """Whether a failure depends on sizes, and has two that the sample does not tell apart."""
    return len(set(zip(usual, sizes, strict=True))) > len(set(usual)) and any(c.axis == "size" for c in conditions)


def finding(bench: Bench, case: Case, fault: Fault, pattern: str | None, origin: list[str]) -> Finding:
    """The finding for one case. It does not call the kernel."""
    truth = bench.truth(case)
    assert isinstance(truth, ReferenceResult)
    named = truth.inputs.tensors()
    words = bench.describe(case, truth.inputs)
    message = f"{fault.text[0].upper()}{fault.text[1:]}." + (f" This happens {pattern}." if pattern else "")
    if fault.kind == Kind.CRASH and any(gradient is not None for gradient in truth.exact[truth.count :]):
        fault = replace(fault, graph=True, backward=True)  # either direction may have been running
    text = script.write(
        fault,
        truth.inputs.replaced(trial.leaves_of(truth, case)),
        trial.seeds_of(truth, case),
        truth.written,
        bench.before(case),
        origin,
        message,
    )
    facts = bench.spaces[case.space].facts(case) | {"dtype": case.dtype}
    evidence = {
        **fault.evidence,
        "input": words,
        "shapes": {name: list(tensor.shape) for name, tensor in named},
        "case": {
            key: value if isinstance(value, str | int | float | None) else repr(value) for key, value in facts.items()
        },
        **({"pattern": pattern} if pattern else {}),
        **({"script": text} if text else {}),
    }
    function = getattr(bench.kernel, "__self__", None)
    line = frames.definition(getattr(function, "backward" if fault.backward else "forward", bench.kernel))
    return Finding(
        kind=fault.kind,
        message=message,
        names=fault.names,
        phase=None if fault.kind == Kind.CRASH else "backward" if fault.backward else "forward",
        source=str(line) if line else None,
        evidence=evidence,
    )
