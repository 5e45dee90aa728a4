"""A difference between two runs, as data. `Discrepancy.finding` makes the words, and nothing reads them back."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, ClassVar, Protocol

from gradproof._compare.alignment import CallPair
from gradproof._report import Finding, Kind
from gradproof._report.coverage import Phase
from gradproof._run.rank_errors import RanksAtFault


class Describable(Protocol):
    """Data that can put itself into words."""

    def describe(self) -> str:
        """A sentence, or a part of one."""


class FixedWords(Enum):
    """For a set of sentences that hold no numbers. Code tells them apart by member, never by text."""

    def describe(self) -> str:
        """The words."""
        return str(self.value)


@dataclass(frozen=True)
class Cause(ABC):
    """What is wrong. Each subclass has a kind of finding, the numbers that it needs, and its message.

    Attributes:
        says_it_all: The diagnosis adds no hints about the site's settings, classes or spare weights.
        next_step: What to try. It ends the message unless there are hints, which say more.
    """

    kind: ClassVar[Kind]
    says_it_all: ClassVar[bool] = False
    next_step: ClassVar[str] = ""

    @abstractmethod
    def describe(self) -> str:
        """The message."""

    def signature(self) -> Hashable:
        """What the same fault at other sites shares, beyond the class of the cause and the code of the site."""
        return None


@dataclass(frozen=True)
class TensorName:
    """A tensor, as a message about a site names it.

    Attributes:
        name: Such as "output", "args[0]" or a weight's name.
        child: It is seen at the boundary of this inner site: as its input, or for a gradient at its output.
        gradient: Its gradient is meant.
    """

    name: str
    child: str | None = None
    gradient: bool = False

    def __str__(self) -> str:
        child = self.child or "the model"
        if not self.gradient:
            return f"its {self.name}" if self.child is None else f"the {self.name} that it passes to {child}"
        if self.child is None:
            return f"the gradient of {self.name}"
        return f"the gradient that comes back to the {self.name} of {child}"

    @property
    def label(self) -> str:
        """The name without a sentence around it, for a finding's evidence."""
        name = self.name if self.child is None else f"{self.name} of {self.child or 'the model'}"
        return f"the gradient of {name}" if self.gradient else name


@dataclass(frozen=True)
class Discrepancy:
    """One difference and its cause.

    Attributes:
        pair: The site at fault. None, or the code around the model, if no site is.
        names: The weights or inputs at fault.
        source: The line at fault.
        hints: Further sentences that may help.
        error: The relative error of the tensor that shows it, where there is one.
        ranks: In a distributed run, those that show it.
        evidence: Plain data for the finding.
        step: The training step, for recorded runs.
    """

    cause: Cause
    phase: Phase
    pair: CallPair | None = None
    names: tuple[str, ...] = ()
    source: str | None = None
    hints: tuple[Describable, ...] = ()
    error: float = 0.0
    ranks: RanksAtFault | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)
    step: int | None = None

    @property
    def kind(self) -> Kind:
        """That of its cause."""
        return self.cause.kind

    @property
    def site(self) -> str | None:
        """The candidate's name for the site at fault."""
        return None if self.pair is None else self.pair.label

    def with_hint(self, hint: Describable) -> "Discrepancy":
        """The same, with one more sentence."""
        return replace(self, hints=(*self.hints, hint))

    def without_site(self) -> "Discrepancy":
        """The same, for a cause that shows in many sites. The evidence still tells the first."""
        first = {} if self.pair is None or self.pair.outside else {"reference_site": self.pair.reference.site}
        return replace(self, pair=None, source=None).with_evidence(**first)

    def with_ranks(self, ranks: RanksAtFault | None) -> "Discrepancy":
        """The same, with the ranks that show it."""
        return replace(self, ranks=ranks)

    def with_evidence(self, **evidence: Any) -> "Discrepancy":
        """The same, with more evidence."""
        return replace(self, evidence={**self.evidence, **evidence})

    def _message(self) -> str:
        closing = [hint.describe() for hint in self.hints] or [self.cause.next_step]
        return " ".join([self.cause.describe(), *closing]).rstrip()

    def finding(self) -> Finding:
        """What the user reads."""
        evidence = dict(self.evidence)
        if self.pair is not None and self.site is not None:
            evidence["reference_site"] = self.pair.reference.site
        return Finding(
            kind=self.kind,
            message=self._message(),
            site=self.site,
            names=self.names,
            phase=self.phase,
            step=self.step,
            source=self.source,
            evidence=evidence,
        )
