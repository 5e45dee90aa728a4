"""What the laws have found: each thing is told once, unless `allow=` accepts it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from gradproof._report import Finding, Kind, Phase
from gradproof._report.words import listing
from gradproof._run.frames import Line
from gradproof._watch.clock import Clock
from gradproof._watch.registry import Model, Registry, Site, Weight

_MOST_OF_A_KIND = 8
"""A mistake that comes back with each new model or optimizer must not fill the log or the memory."""

Message = str | Callable[[str], str]


@dataclass(kw_only=True)
class Problem:
    """A broken law, as the law words it.

    Attributes:
        message: The sentence. As a function, it gets the words for the weights that `allow=` has left.
        certain: It is a finding, and no warning.
        sites: The modules at fault, if it is not about weights.
        step: Where it began, if that is not the present step.
        key: With the kind and the line, it tells one problem from another.
    """

    kind: Kind
    message: Message
    line: Line | None
    phase: Phase
    certain: bool = True
    weights: Sequence[Weight] = ()
    sites: Sequence[Site] = ()
    step: int | None = None
    key: Hashable = None
    evidence: dict[str, Any] = field(default_factory=dict)


class Findings:
    """The findings and warnings so far.

    Attributes:
        told: All that stand, in order.
        unsent: Those that the user has yet to hear of.
        accepted: Words for what `allow=` accepted.
        notes: What is worth knowing besides.
    """

    def __init__(self, registry: Registry, clock: Clock, allow: tuple[str, ...]) -> None:
        self.told: list[Finding] = []
        self.unsent: list[Finding] = []
        self.accepted: list[str] = []
        self.notes: list[str] = []
        self._registry = registry
        self._clock = clock
        self._allow = allow
        self._seen: set[tuple[Kind, bool, Line | None, Hashable]] = set()

    def tell(self, problem: Problem) -> Finding | None:
        """Returns the finding, unless it was told before or is accepted."""
        key = (problem.kind, problem.certain, problem.line, problem.key)
        if key in self._seen or sum(seen[0] == problem.kind for seen in self._seen) >= _MOST_OF_A_KIND:
            return None
        self._seen.add(key)
        judged = [weight for weight in problem.weights if self._registry.is_judged(weight)]
        weights = [weight for weight in judged if not self._allows(weight.model, weight.name)]
        places = [site for site in problem.sites if not self._allows(site.model, site.path)]
        if problem.weights and not judged:
            return None
        is_allowed = any(fnmatchcase(problem.kind, glob) for glob in self._allow)
        if is_allowed or ((problem.weights or problem.sites) and not (weights or places)):
            names = [weight.name for weight in judged] + [site.path or "the model" for site in problem.sites]
            self.accepted.append(f"{problem.kind}{f' at {listing(names)}' if names else ''}")
            return None
        if accepted := [w.name for w in judged if w not in weights] + [
            s.path for s in problem.sites if s not in places
        ]:
            self.accepted.append(f"{problem.kind} at {listing(accepted)}")
        finding = self._finding(problem, weights, places)
        self.told.append(finding)
        self.unsent.append(finding)
        return finding

    def withdraw(self, finding: Finding, reason: str) -> None:
        """Later steps have shown that it was meant. It stays as a note."""
        self.told = [each for each in self.told if each is not finding]
        self.notes.append(f"The {finding.kind} of step {finding.step} is withdrawn: {reason}")

    def _allows(self, model: Model | None, path: str) -> bool:
        """A glob that names a module covers all inside it. It may begin with the model's own name."""
        parts = path.split(".") if path else []
        names = [".".join(parts[:end]) for end in range(1, len(parts) + 1)] or [""]
        if model is not None:
            names += [model.label, *(f"{model.label}.{name}" for name in names)]
        return any(glob == name or fnmatchcase(name, glob) for glob in self._allow for name in names)

    def _finding(self, problem: Problem, weights: list[Weight], places: list[Site]) -> Finding:
        models = [site.model for site in places] + [weight.model for weight in weights if weight.model is not None]
        evidence = {"certain": problem.certain, **problem.evidence}
        if models and len(self._registry.models) > 1:
            evidence["model"] = models[0].label
        if len(places) > 1:
            evidence["sites"] = [site.path for site in places]
        subject = [self.words(weight.model, weight.name) for weight in weights]
        subject = subject or [self.words(site.model, site.path) for site in places]
        return Finding(
            kind=problem.kind,
            message=problem.message if isinstance(problem.message, str) else problem.message(listing(subject, 2)),
            site=places[0].path if places else _common_owner(weights),
            names=tuple(weight.name for weight in weights) or tuple(evidence.get("sites", ())),
            phase=problem.phase,
            step=self._clock.step if problem.step is None else problem.step,
            source=None if problem.line is None else str(problem.line),
            evidence=evidence,
        )

    def words(self, model: Model | None, path: str) -> str:
        """A weight or a module, as a message names it. The model's name comes first where there are several."""
        if model is None:
            return path
        if self._registry.models != [model]:
            return f"{model.label}.{path}" if path else model.label
        return path or "the model"


def _common_owner(weights: list[Weight]) -> str | None:
    """The innermost module that holds them all."""
    if not weights or any(weight.model is None or weight.model is not weights[0].model for weight in weights):
        return None
    shared = []
    for parts in zip(*(weight.name.split(".")[:-1] for weight in weights), strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return ".".join(shared)
