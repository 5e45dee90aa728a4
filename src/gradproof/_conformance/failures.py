"""How one case went, as data. `messages.py` puts a failure into words."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from torch import Tensor

from gradproof._numerics.patterns import Pattern
from gradproof._report import Coverage, Kind

CaseStatus = Literal["passed", "failed", "unsupported", "known", "skipped"]
"""A case is "unsupported" if the kernel raises, "known" if the spec excuses it, "skipped" if it cannot be judged."""

_NON_FINITE_KINDS = (Kind.NON_FINITE_VALUE, Kind.NON_FINITE_GRADIENT)
_WRONG_NUMBER_KINDS = (Kind.WRONG_VALUE, Kind.WRONG_GRADIENT, Kind.STALE_MEMORY, *_NON_FINITE_KINDS)


class KernelSymptom(Enum):
    """What was seen of a failure."""

    CRASH = auto()
    WRONG_OUTPUT_COUNT = auto()
    WRONG_SHAPE = auto()
    WRONG_DTYPE = auto()
    WRONG_VALUES = auto()
    NO_GRADIENT = auto()
    STRAY_NAN = auto()
    STRAY_INFINITY = auto()
    MISSING_NAN = auto()
    MISSING_INFINITY = auto()
    MISSING_ZERO = auto()
    WRITES_INTO_INPUT = auto()
    WRITES_AROUND_INPUT = auto()
    REUSES_OUTPUT_MEMORY = auto()
    READS_UNWRITTEN_MEMORY = auto()


class Circumstance(Enum):
    """The kind of call on which a failure shows, when a plain one does not show it."""

    WITH_GRAPH = auto()
    SECOND_BACKWARD = auto()
    AFTER_OTHER_VALUES = auto()
    ONLY_AT_FIRST = auto()
    ONLY_LATER = auto()
    CALL_BEFORE_BACKWARD = auto()


class FailureFamily(NamedTuple):
    """Equal for two failures that may be one bug on two inputs."""

    backward: bool
    kind: Kind


@dataclass(frozen=True)
class KernelFailure:
    """One way in which a kernel went wrong.

    Attributes:
        names: The tensors at fault. The other fields are about the first.
        index: The number of the result at fault, or of the argument that was changed.
        in_place: That result is the new value of an argument.
        got: The wrong count, shape or dtype. For a crash, how the process ended, if that is known.
        expected: The right count, shape, dtype or values.
        limit: How far each of the values may be off.
        severity: The largest error as a share of the largest right value, up to 1. Infinite for NaN and the like.
        pattern: How the wrong values relate to the right ones.
        circumstances: What it took to see it, in the order in which that was found out.
        needs_graph: It shows only when the arguments require gradients.
        needs_poison: It shows only when fresh memory is filled with NaN.
    """

    kind: Kind
    symptom: KernelSymptom
    names: tuple[str, ...] = ()
    backward: bool = False
    index: int = 0
    in_place: bool = False
    got: Any = None
    expected: Any = None
    limit: Tensor | None = None
    severity: float = 1.0
    pattern: Pattern | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    circumstances: tuple[Circumstance, ...] = ()
    needs_graph: bool = False
    needs_poison: bool = False

    @property
    def is_wrong_number(self) -> bool:
        """Whether it is about values. One bug may give a wrong number on one input and NaN on the next."""
        return self.kind in _WRONG_NUMBER_KINDS

    @property
    def is_non_finite(self) -> bool:
        """Whether a result holds NaN or infinity where it should not."""
        return self.kind in _NON_FINITE_KINDS

    @property
    def is_only_at_first(self) -> bool:
        """Whether it was gone when the call was repeated."""
        return Circumstance.ONLY_AT_FIRST in self.circumstances

    @property
    def is_fatal(self) -> bool:
        """Whether later calls cannot be trusted, after a crash or because the kernel keeps state."""
        return self.kind in (Kind.NOT_REPEATABLE, Kind.CRASH) or self.is_only_at_first

    def only_at_first(self) -> "KernelFailure":
        """The failure, once the same call has passed. A wrong shape or a stray write keeps its kind."""
        return self.under(Circumstance.ONLY_AT_FIRST, None if self.limit is None else Kind.NOT_REPEATABLE)

    @property
    def family(self) -> FailureFamily:
        """What another failure must share to count as the same."""
        return FailureFamily(self.backward, Kind.WRONG_VALUE if self.is_wrong_number else self.kind)

    def under(self, circumstance: Circumstance, kind: Kind | None = None) -> "KernelFailure":
        """The failure with one more circumstance, which may make it one of another kind."""
        return replace(self, kind=kind or self.kind, circumstances=(*self.circumstances, circumstance))


@dataclass(frozen=True)
class CaseResult:
    """How one case went.

    Attributes:
        gradients: How its gradients went, if it got that far.
        reason: The kernel's error for "unsupported", the spec's words for "known", and ours for "skipped".
        resolution: The limit of its outputs, as a share of their size.
        error_ratio: The largest error, in units of its limit.
        backward_raised: The forward took the case, and then the backward raised an error that is no refusal.
        coverage: What it showed of each output and argument.
    """

    status: CaseStatus
    failure: KernelFailure | None = None
    gradients: CaseStatus | None = None
    reason: str = ""
    resolution: float = 0.0
    error_ratio: float = 0.0
    backward_raised: bool = False
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def passed(self) -> bool:
        """Whether the kernel was right."""
        return self.status == "passed"

    @property
    def accepted(self) -> bool:
        """Whether the kernel took the case and was judged on it, rightly or wrongly."""
        return self.status not in ("unsupported", "skipped")
