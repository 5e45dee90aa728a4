"""Runs cases on demand and remembers how they went, for the sweep, the shrinker and the search for a pattern."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from gradproof._conformance import layouts
from gradproof._conformance.cases import PLAIN, SEEDS, Case, Inputs, Space
from gradproof._conformance.faults import Comparison, Fault, Outcome
from gradproof._conformance.tolerance import Tolerance, typical
from gradproof._conformance.trial import Trial
from gradproof._conformance.truth import ReferenceResult
from gradproof._numerics import measures
from gradproof._overrides import OVERRIDES, announce
from gradproof._report import Kind
from gradproof._run import user_code

CRASH = Fault(Kind.CRASH, "the kernel crashes the process")


class Bench:
    """A kernel and its reference.

    Attributes:
        outcomes: Every case that has run.
        elements: For each of them, how much memory the reference's work took.
        narrow: Some float64 results were only as accurate as float32.
        broken: The first case, with its fault, after which no later call can be trusted.

    Args:
        known: Gives the reason for a case that is known to fail.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        kernel: Callable[..., Any],
        spaces: Sequence[Space],
        known: Callable[[dict[str, Any]], str | None],
    ) -> None:
        self.reference, self.kernel, self.spaces, self._known = reference, kernel, spaces, known
        self.outcomes: dict[Case, Outcome] = {}
        self.elements: dict[Case, int] = {}
        self.narrow = False
        self.broken: tuple[Case, Fault] | None = None
        self._truths = functools.lru_cache(maxsize=2)(self._truth)
        self._levels: dict[Case, list[float]] = {}

    def run(self, case: Case) -> Outcome:
        """How the kernel does on a case."""
        if case not in self.outcomes:
            outcome = self._run(case)
            if reason := self._excuse(case, outcome):
                outcome = Outcome("known", None, outcome.gradients and "known", reason)
            if outcome.fault is not None and outcome.fault.kind in (Kind.NOT_REPEATABLE, Kind.CRASH):
                self.broken = self.broken or (case, outcome.fault)
            self.outcomes[case] = outcome
        return self.outcomes[case]

    def forget(self, space: Space) -> None:
        """Drop what was computed for a space, after it has changed."""
        self.outcomes = {case: outcome for case, outcome in self.outcomes.items() if case.space != space.number}
        self._levels.clear()
        self._truths.cache_clear()

    def inputs(self, case: Case) -> Inputs | None:
        """The values of a case, those of an expanded tensor included."""
        inputs = self.spaces[case.space].build(case)
        if inputs is None or case.layout != layouts.EXPANDED:
            return inputs
        return inputs.replaced(
            [layouts.repeated(t) if case.target in (None, name) else t for name, t in inputs.tensors()]
        )

    def truth(self, case: Case) -> ReferenceResult | user_code.SubjectError | None:
        """What the reference gives or raises. Most layouts share it."""
        plain = case if case.layout == layouts.EXPANDED else replace(case, layout=PLAIN, target=None)
        return self._truths(replace(plain, again=False))

    def before(self, case: Case) -> Inputs | None:
        """The values of the call that comes before a case with `again`."""
        return self.inputs(replace(case, draw=case.draw + 1)) if case.again else None

    def describe(self, case: Case, inputs: Inputs) -> str:
        """A case in words."""
        space = self.spaces[case.space]
        words = [str(inputs)] + [f"on {case.device}"] * (case.device != "cpu")
        if case.layout in layouts.LAYOUTS:
            words.append(f"{case.target or 'each tensor'} {layouts.LAYOUTS[case.layout]}")
        if case.special is not None:
            words.append(f"with {space.specials[case.special]} among the values")
        return ", ".join(words)

    def _excuse(self, case: Case, outcome: Outcome) -> str | None:
        """The reason for which what went wrong is known to. Each tensor at fault needs one."""
        fault = outcome.fault
        if fault is None and not outcome.crashed:
            return None
        facts = self.spaces[case.space].facts(case) | {
            "phase": "forward" if fault and not fault.backward else "backward"
        }
        reasons = [self._known({"at_fault": name} | facts) for name in (fault and fault.names) or (None,)]
        return reasons[0] if all(reasons) else None

    def _truth(self, case: Case) -> ReferenceResult | user_code.SubjectError | None:
        inputs, space = self.inputs(case), self.spaces[case.space]
        if inputs is None:
            return None
        try:
            expand = case.layout == layouts.EXPANDED and case.target in (None, SEEDS)
            return ReferenceResult(self.reference, inputs, space.seed, expand, space.plain)
        except user_code.SubjectError as error:
            return error

    def _run(self, case: Case) -> Outcome:
        space, truth = self.spaces[case.space], self.truth(case)
        if not isinstance(truth, ReferenceResult):
            return Outcome("skipped", reason=str(truth or ""))
        self.elements[case] = truth.elements
        named = truth.inputs.tensors() + [(SEEDS, seed) for seed in truth.cotangents if case.target == SEEDS]
        chosen = [
            i
            for i, (name, tensor) in enumerate(named)
            if case.target in (None, name) and layouts.applies(tensor, case.layout)
        ]
        before = self.before(case)
        if case.layout in layouts.LAYOUTS and not chosen:
            return Outcome("skipped")
        if (case.layout == layouts.EXPANDED and set(chosen) & set(truth.written)) or (
            case.again and _forms(before) != _forms(truth.inputs)
        ):
            return Outcome("skipped")

        nan = space.is_sample(case) or any(measures.dense(tensor).isnan().any() for _, tensor in named)
        usual = functools.partial(self._usual, case, truth.names)
        may_narrow = truth.eps < 1e-10 and getattr(torch, case.dtype) not in space.given
        fallback = Tolerance(truth, usual, nan, tight=True) if may_narrow else None
        comparison = Comparison(truth, Tolerance(truth, usual, nan), fallback)
        words = self.describe(case, truth.inputs)
        announce(f"trying {words}")
        if OVERRIDES.trying is not None:
            OVERRIDES.trying(asdict(case), words)
        outcome = Trial(self.kernel, case, comparison, space.lenient).run(before)
        self.narrow |= comparison.narrow
        return outcome if _alive(case.device) else Outcome("failed", CRASH)

    def _usual(self, case: Case, names: list[str], index: int) -> float:
        """The typical size of a result, in the same case at the usual sizes."""
        home = self.spaces[case.space].home(getattr(torch, case.dtype), case.device)
        home = replace(home, choices=case.choices)
        if home not in self._levels:
            truth = self._truth(home)
            results = truth.exact if isinstance(truth, ReferenceResult) else []
            self._levels[home] = [0.0 if r is None else typical(measures.finite(r.abs().double())) for r in results]
        return self._levels[home][index] if len(self._levels[home]) == len(names) else 0.0


def _forms(inputs: Inputs | None) -> Any:
    return inputs and [(tensor.shape, tensor.layout == torch.strided) for _, tensor in inputs.tensors()]


def _alive(device: str) -> bool:
    """False once an illegal access has left a GPU unusable for the rest of the process."""
    try:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
