"""Which calls, tensors and weights of two recorded steps correspond."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gradproof._compare import correspondence
from gradproof._compare.correspondence import plain
from gradproof._compare.names import NameMap
from gradproof._run.distance import Meter
from gradproof._run.model import DTYPES, Call, MicroBatch, Port, Step, Value, Weight
from gradproof._run.nested import Nested
from gradproof._traces.store.foreign import natural


class Link(NamedTuple):
    """One tensor on both sides, under the candidate's name."""

    name: str
    reference: Port
    candidate: Port

    @property
    def ports(self) -> tuple[Port, Port]:
        """The reference's, then the candidate's."""
        return self.reference, self.candidate


@dataclass(eq=False)
class Pair(Nested):
    """Two calls that do the same job. The outermost pair of a micro-batch stands for the code around the model.

    Attributes:
        own: The calls that make up its own code: the two themselves, and those inside that have no counterpart.
        uneven: Calls of one name inside it got different numbers of rows, as experts do.
        misshapen: Calls of one name inside it that return other shapes.
    """

    reference: Call
    candidate: Call
    parent: "Pair | None"
    inputs: list[Link]
    outputs: list[Link]
    children: "list[Pair]" = field(default_factory=list)
    own: tuple[list[Call], list[Call]] = field(default_factory=lambda: ([], []))
    uneven: bool = False
    misshapen: list[tuple[Call, Call]] = field(default_factory=list)

    @property
    def site(self) -> str | None:
        """The candidate's name for it."""
        return None if self.parent is None else self.candidate.site

    @property
    def calls(self) -> tuple[Call, Call]:
        """The reference's, then the candidate's."""
        return self.reference, self.candidate

    @property
    def visible(self) -> "list[Pair]":
        """The children that built a graph. Reentrant checkpointing builds theirs only in the backward."""
        return [child for child in self.children if all(call.mode != "hidden" for call in child.calls)]

    @property
    def hides(self) -> bool:
        """Whether a child built no graph."""
        return len(self.visible) < len(self.children)

    def has(self, flag: str) -> bool:
        """Whether its own code has a flag on either side."""
        return any(getattr(call, flag) for side in self.own for call in side)


class Couple(NamedTuple):
    """One weight on both sides."""

    reference: Weight
    candidate: Weight


class Pairing:
    """Pairs by `names=` and by name, and what is left by its weights and its order."""

    def __init__(self, steps: tuple[Step, Step], names: NameMap, meter: Meter) -> None:
        self._steps, self._names, self._meter = steps, names, meter
        self._paths: dict[str, str] = {}
        self._held: tuple[dict[str, list[Weight]], ...] = tuple(_by_module(step) for step in steps)

    def tree(self, reference: MicroBatch, candidate: MicroBatch) -> Pair:
        """The pairs of one micro-batch."""
        calls = Call("", reference.batch, children=reference.calls), Call("", candidate.batch, children=candidate.calls)
        top = Pair(*calls, None, self._links(reference.batch, candidate.batch), [])
        todo = [top]
        while todo:
            pair = todo.pop()
            self._fill(pair)
            todo += pair.children
        first = top.children[0] if top.children else None
        if first and first.inputs and first.candidate is candidate.calls[0] and first.reference in reference.calls[1:]:
            top.inputs, top.reference.inputs = first.inputs, first.reference.inputs  # parts called in another order
        if not self._steps[1].ordered:
            self._guess_order(top)
        return top

    def couples(self) -> list[Couple]:
        """The weights of one name and shape, or of one name within paired modules."""
        theirs = {plain(name): weight for weight in self._steps[1].weights for name in weight.names}
        found: dict[Weight, Couple] = {}
        for weight in self._steps[0].weights:
            for name in weight.names:
                targets = (theirs.get(plain(target)) for target in self._targets(name))
                other = next((t for t in targets if t is not None and _form(t.value) == _form(weight.value)), None)
                if other is not None:
                    found.setdefault(other, Couple(weight, other))
        return [found[weight] for weight in self._steps[1].weights if weight in found]

    def _targets(self, name: str) -> Iterator[str]:
        """What the candidate may call a module or a weight, the most specific rule first."""
        yield from (target for _, target in self._names.targets(name))
        parts = name.split(".")
        for length in reversed(range(1, len(parts))):
            outer, rest = ".".join(parts[:length]), parts[length:]
            paired = [self._paths[outer]] if outer in self._paths else []
            mapped = [target for _, target in self._names.targets(outer)]
            yield from (".".join([prefix, *rest]).lstrip(".") for prefix in paired + mapped)
        yield name

    def _fill(self, pair: Pair) -> None:
        left, right = list(pair.reference.children), list(pair.candidate.children)
        pair.own = [pair.reference], [pair.candidate]
        while left or right:
            for find in (self._by_name, self._by_structure):
                for a, b in list(find(left, right)):
                    outputs = self._links(a.outputs, b.outputs)
                    pair.uneven |= any(_rows_differ(port, b.outputs.get(name)) for name, port in a.outputs.items())
                    if outputs or a.site == b.site == "":
                        pair.children.append(Pair(a, b, pair, self._links(a.inputs, b.inputs), outputs))
                        self._paths[a.path] = b.path
                        left.remove(a)
                        right.remove(b)
                    elif a.outputs and b.outputs and (a, b) not in pair.misshapen:
                        pair.misshapen.append((a, b))
            opened = self._to_open(left, right)
            for own, calls in zip(pair.own, (left, right), strict=True):
                own += [call for call in calls if call in opened or not opened]
            if not opened:
                break
            left, right = (
                [c for call in calls for c in (call.children if call in opened else [call])] for calls in (left, right)
            )
        side = int(self._steps[1].ordered)
        order = {call: index for index, call in enumerate(pair.calls[side].walk())}
        pair.children.sort(key=lambda child: order[child.calls[side]])

    def _to_open(self, left: list[Call], right: list[Call]) -> set[Call]:
        """The calls to replace by their children: first those whose name is nowhere on the other side."""
        wanted = {call: set(map(plain, self._targets(call.path))) for outer in left for call in outer.walk()}
        ours, theirs = set().union(*wanted.values()), {plain(call.path) for outer in right for call in outer.walk()}
        alone = [call for call in left if not wanted[call] & theirs] + [c for c in right if plain(c.path) not in ours]
        return {call for call in alone if call.children} or {call for call in left + right if call.children}

    def _by_name(self, left: list[Call], right: list[Call]) -> Iterator[tuple[Call, Call]]:
        taken: set[Call] = set()
        for mine, theirs, _ in correspondence.calls_by_name(left, right, self._names, self._targets):
            if theirs[0] not in taken:
                taken.add(theirs[0])
                yield from zip(mine, theirs, strict=True)

    def _by_structure(self, left: list[Call], right: list[Call]) -> Iterator[tuple[Call, Call]]:
        """Calls that hold the same weights; or, without weights, the same number of calls of one class."""
        free = [call for call in right if self._held[1].get(call.path)]
        for a in left:
            mine = self._held[0].get(a.path, [])
            b = next((b for b in free if mine and self._same_weights(mine, self._held[1][b.path])), None)
            if b is not None:
                free.remove(b)
                yield a, b
        kinds = [
            [(step.module(call.path).type, call) for call in side if not held.get(call.path)]
            for step, held, side in zip(self._steps, self._held, (left, right), strict=True)
        ]
        counts = [Counter(kind for kind, _ in side) for side in kinds]
        for kind in [kind for kind, count in counts[0].items() if kind and counts[1][kind] == count]:
            yield from zip(*([call for other, call in side if other == kind] for side in kinds), strict=True)

    def _same_weights(self, left: list[Weight], right: list[Weight]) -> bool:
        if sorted(weight.value.shape for weight in left) != sorted(weight.value.shape for weight in right):
            return False
        a = max(left, key=lambda weight: weight.value.count).value
        near = (w.value for w in right if _form(w.value) == _form(a) and abs(w.value.norm - a.norm) <= 0.1 * a.norm)
        return any(self._meter.gap(a, b).relative < 0.1 for b in near)

    def _links(self, reference: dict[str, Port], candidate: dict[str, Port]) -> list[Link]:
        def distance(a: Port, b: Port) -> float:
            return self._meter.gap(a.value, b.value).relative

        found = correspondence.tensors(reference, candidate, lambda port: _form(port.value), distance)
        return [Link(*each) for each in found]

    def _guess_order(self, top: Pair) -> None:
        """Where neither side has an order: what agrees comes first, and a difference spreads from where it begins."""

        def errors(links: list[Link]) -> list[float]:
            return [self._meter.gap(link.reference.value, link.candidate.value).relative for link in links]

        def rank(pair: Pair) -> tuple[float, list[object]]:
            inside = [error for inner in pair.walk() for error in errors(inner.outputs)]
            least = min(inside, default=0.0) * (2 if pair.children else 1)  # all of it differs, so its input may
            return max(errors(pair.inputs), default=least), natural(pair.candidate.site)

        for pair in list(top.walk()) if not self._steps[0].ordered else ():
            pair.children.sort(key=rank)


def _form(value: Value) -> tuple[list[int], bool, bool]:
    return value.shape, value.is_float, DTYPES[value.dtype].is_complex


def _rows_differ(a: Port, b: Port | None) -> bool:
    return b is not None and a.value.shape != b.value.shape and a.value.shape[1:] == b.value.shape[1:]


def _by_module(step: Step) -> dict[str, list[Weight]]:
    """The parameters within each module."""
    found: dict[str, list[Weight]] = {}
    for weight in step.weights:
        for parts in (name.split(".") for name in weight.names if not weight.buffer):
            for length in range(1, len(parts)):
                found.setdefault(".".join(parts[:length]), []).append(weight)
    return found
