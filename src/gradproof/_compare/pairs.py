"""A call site of the candidate with its counterpart in the reference, and the tensors that correspond."""

from dataclasses import dataclass, field
from typing import Literal

from gradproof._compare import correspondence
from gradproof._numerics import measures
from gradproof._run.nested import Nested
from gradproof._shadow.calls import Call, Port

Role = Literal["reference", "candidate"]
ROLES: tuple[Role, Role] = ("reference", "candidate")


@dataclass(eq=False)
class Link:
    """One tensor at the boundary of a call, on both sides. `name` is the candidate's."""

    name: str
    reference: Port
    candidate: Port

    def port(self, role: Role) -> Port:
        """One side of it."""
        return self.reference if role == "reference" else self.candidate


@dataclass(eq=False)
class Pair(Nested):
    """Two calls that do the same job. What runs in them outside their paired children is their own code."""

    reference: Call
    candidate: Call
    parent: "Pair | None"
    children: "list[Pair]" = field(default_factory=list)

    def __post_init__(self) -> None:
        self.inputs = links(self.reference.inputs, self.candidate.inputs)
        self.outputs = links(self.reference.outputs, self.candidate.outputs)

    @property
    def site(self) -> str:
        """The candidate's name for it."""
        return self.candidate.site

    def call(self, role: Role) -> Call:
        """One side of it."""
        return self.reference if role == "reference" else self.candidate

    def mirrored(self, run: Call) -> "Pair":
        """The same tree of the reference's calls, paired with another run of the reference itself."""
        calls = {call.site: call for call in run.walk()}

        def mirror(pair: Pair, call: Call, parent: Pair | None) -> Pair:
            result = Pair(pair.reference, call, parent)
            again = [(child, calls.get(child.reference.site)) for child in pair.children]
            result.children = [mirror(child, twin, result) for child, twin in again if twin is not None]
            return result

        return mirror(self, run, None)

    def own(self, role: Role) -> list[int]:
        """The tape positions of its own code."""
        position = self.call(role).span.start
        found: list[int] = []
        for span in sorted((child.call(role).span for child in self.children), key=lambda span: span.start):
            found += range(position, span.start)
            position = max(position, span.stop)
        return found + list(range(position, self.call(role).span.stop))


def form(port: Port) -> tuple[tuple[int, ...], bool, bool]:
    """What two tensors must share to be compared."""
    ref = port.mark.ref
    return ref.shape, measures.is_float(ref.dtype), ref.dtype.is_complex


def distance(a: Port, b: Port) -> float:
    """Roughly how far apart two ports' real values are, from 0 to 1."""
    samples = []
    for port in (a, b):
        assert port.mark.native is not None
        flat = port.mark.native.reshape(-1)
        samples.append(measures.finite(measures.real(flat[:: len(flat) // 509 + 1].cpu()).double()))
    return measures.distance(*samples) / (measures.norm(samples[0]) + measures.norm(samples[1]) or 1.0)


def links(reference: dict[str, Port], candidate: dict[str, Port]) -> list[Link]:
    """The tensors that correspond."""
    return [Link(*found) for found in correspondence.tensors(reference, candidate, form, distance)]
