"""The weights that each pair's own code reads: equal, equal up to a cast, or different, and then how."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._compare.pairs import ROLES, Pair, Role
from gradproof._compare.sides import Side
from gradproof._numerics import measures
from gradproof._report.words import percent
from gradproof._shadow.tape import Buffer, Op, Ref, refs


@dataclass(eq=False)
class Weight:
    """A parameter, buffer or input, with the values that it had before the run."""

    name: str
    tensor: Tensor
    ref: Ref

    @property
    def value(self) -> Tensor:
        """Its values."""
        assert self.ref.buffer.initial is not None
        return self.ref.view(self.ref.buffer.initial)


@dataclass(eq=False)
class Couple:
    """Two weights in the same role. `align` gives a tensor shaped like the candidate's the reference's layout."""

    reference: Weight
    candidate: Weight
    align: Callable[[Tensor], Tensor] | None
    differs: bool

    def mirrored(self) -> "Couple":
        """The reference's weight with itself."""
        return Couple(self.reference, self.reference, _as_is, False)


@dataclass
class Holdings:
    """The weights of one pair's own code.

    Attributes:
        spare: Those without a counterpart, on each side.
        regrouped: The spare weights hold the same numbers, as when three projections are fused into one.
    """

    couples: list[Couple] = field(default_factory=list)
    spare: dict[Role, list[Weight]] = field(default_factory=dict)
    regrouped: bool = False


Edit = tuple[Ref, Tensor | torch.dtype]
"""A weight, and either values to replace it with or a dtype to round it to."""


class Weights:
    """All weights of a comparison.

    Attributes:
        edits: What makes the two shadows start from equal numbers wherever the weights differ only by a cast.
    """

    def __init__(self, sides: dict[Role, Side], root: Pair) -> None:
        self.edits: dict[Role, list[Edit]] = {role: [] for role in ROLES}
        self._known = {role: _on_tape(sides[role]) for role in ROLES}
        self._couples: dict[tuple[Weight, Weight], Couple] = {}
        given = {role: {id(tensor) for _, tensor in sides[role].subject.arguments} for role in ROLES}
        flat = {role: [w for group in self._known[role].values() for w in group] for role in ROLES}
        self.reference = [w for w in flat["reference"] if id(w.tensor) not in given["reference"]]
        arguments = [[w for w in flat[role] if id(w.tensor) in given[role]] for role in ROLES]
        self._holdings(*arguments)  # couples the models' own arguments
        self.of: dict[Pair, Holdings] = {}
        for pair in root.walk():
            read = [[w for w in self._read(sides[r], r, pair) if id(w.tensor) not in given[r]] for r in ROLES]
            self.of[pair] = self._holdings(*read)
        self._couple_across_sites()

    def couples(self) -> list[Couple]:
        """Every couple once, the inputs first."""
        return list(self._couples.values())

    def finer(self) -> list[Edit]:
        """Edits that give the reference the candidate's weights where those have more digits."""
        floats = [c for c in self.couples() if c.candidate.ref.dtype.is_floating_point and not c.differs]
        return [
            (c.reference.ref, c.align(c.candidate.value))
            for c in floats
            if c.align is not None and measures.eps(c.candidate.ref.dtype) < measures.eps(c.reference.ref.dtype)
        ]

    def _couple_across_sites(self) -> None:
        """Weights of one name that the two models read in different sites, as when one casts it further out."""
        spare = {role: {w.name: w for held in self.of.values() for w in held.spare[role]} for role in ROLES}
        for name in [name for name in spare["reference"] if name in spare["candidate"]]:
            a, b = spare["reference"][name], spare["candidate"][name]
            if (a, b) in self._couples or aligned(a.value, b.value) is _as_is:
                self._couples[a, b] = self._couples.get((a, b)) or self._couple(a, b)
                for held in self.of.values():
                    held.spare = {role: [w for w in held.spare[role] if w not in (a, b)] for role in ROLES}

    def _read(self, side: Side, role: Role, pair: Pair) -> list[Weight]:
        entries = (side.tape.entries[position] for position in pair.own(role))
        reads = [ref for entry in entries if isinstance(entry, Op) for ref in entry.reads]
        reads += [link.port(role).mark.ref for link in pair.outputs]
        found = (w for ref in reads for w in self._known[role].get(ref.buffer, ()) if _within(ref, w.ref))
        return list(dict.fromkeys(found))

    def _holdings(self, left: list[Weight], right: list[Weight]) -> Holdings:
        result = Holdings(spare={"reference": left, "candidate": right})
        tests: list[Callable[[Weight, Weight], bool]] = [
            lambda a, b: a.name.split(".")[-2:] == b.name.split(".")[-2:],
            lambda a, b: len(left) > 1 and aligned(a.value, b.value) is not None,
            lambda a, b: a.name.split(".")[-1] == b.name.split(".")[-1] and len(left) == len(right),
            lambda a, b: sorted(a.ref.shape) == sorted(b.ref.shape) and len(left) == len(right),
        ]
        for test in tests:
            for a in list(left):
                b = next((b for b in right if a.value.numel() == b.value.numel() and test(a, b)), None)
                if b is not None:
                    left.remove(a)
                    right.remove(b)
                    result.couples.append(self._couples.get((a, b)) or self._couple(a, b))
        floats = [[w for w in side if w.ref.dtype.is_floating_point] for side in (left, right)]
        if all(floats):
            dtype = max((w.ref.dtype for side in floats for w in side), key=measures.eps)
            sizes = [measures.total(measures.norm(w.value.to(dtype).double()) for w in side) for side in floats]
            result.regrouped = math.isclose(*sizes, rel_tol=1e-12)
            for role, side in zip(ROLES, floats, strict=True):
                self.edits[role] += [(w.ref, dtype) for w in side if w.ref.dtype != dtype]
        return result

    def _couple(self, a: Weight, b: Weight) -> Couple:
        align = aligned(a.value, b.value)
        same = a.ref.shape == b.ref.shape
        couple = self._couples[a, b] = Couple(a, b, align, align is None or (same and align is not _as_is))
        if measures.is_float(a.ref.dtype) and measures.is_float(b.ref.dtype):
            dtype = max(a.ref.dtype, b.ref.dtype, key=measures.eps)
            self.edits["reference"] += [(a.ref, dtype)] * (a.ref.dtype != dtype)
            if align is _as_is and not torch.equal(a.value.to(dtype), b.value.to(a.value.device, dtype)):
                self.edits["candidate"].append((b.ref, a.value.to(dtype)))
            elif b.ref.dtype != dtype:
                self.edits["candidate"].append((b.ref, dtype))
        return couple


def describe(raw: Tensor, theirs: Tensor, others: Iterable[tuple[str, Tensor]]) -> tuple[str, str]:
    """A label for the way in which a weight differs, and words that finish "The weight ...".

    `raw` is the reference's, and `others` are the rest of the reference's weights.
    """
    theirs = theirs.to(raw.device)
    if aligned(raw, theirs) not in (None, _as_is):
        return "transposed", "is transposed"
    if raw.shape != theirs.shape:
        if _close(raw.reshape(-1), theirs.reshape(-1)):
            return "transposed", "was reshaped where it had to be transposed"
        theirs = theirs.mT if theirs.ndim > 1 and theirs.mT.shape == raw.shape else theirs.reshape(raw.shape)
    if not measures.is_float(raw.dtype):
        return "different", "has other values"
    a, b = measures.wide(raw), measures.wide(theirs)
    if not measures.all_finite(b):
        return "non-finite", "holds NaN or infinity, as memory that was never loaded may"
    for dtype in (torch.bfloat16, torch.float16):
        if not raw.is_complex() and torch.equal(raw.to(dtype).double(), b):
            return "rounded", f"was rounded to {measures.dtype_name(dtype)} on its way"
    other = next((name for name, value in others if aligned(value, theirs) is _as_is), None)
    constant = bool((b == b.reshape(-1)[0]).all())
    if other is not None and not constant:
        return "misplaced", f"holds the values of the reference's {other}"
    noise = 2 * max(measures.eps(raw.dtype), measures.eps(theirs.dtype)) * measures.norm(b)
    error, shift = measures.distance(a, b), (b - a).mean()
    ratio = measures.dot(a, b) / (measures.norm(a) ** 2 or 1.0)
    if ratio and measures.distance(ratio * a, b) <= min(noise, error / 2):
        return "scaled", f"is scaled by {ratio:.4g}"
    if constant:
        return "never loaded", f"was never loaded: every element is {b.reshape(-1)[0].item():g}"
    if measures.distance(a + shift, b) <= min(noise, error / 2):
        return "shifted", f"is shifted by {shift.item():+.4g}"
    if _close(measures.real(raw).reshape(-1).sort().values, measures.real(theirs).reshape(-1).sort().values):
        return "permuted", "has the right values in another order"
    wrong = int(((a - b).abs() > noise / measures.norm(b) * a.abs()).sum())
    if 0 < wrong < a.numel() / 2:
        return "partly", f"differs in {wrong:,} of its {a.numel():,} elements"
    centred = a - a.mean(), b - b.mean()
    spread = measures.norm(centred[0]) * measures.norm(centred[1])
    if abs(measures.dot(*centred)) <= spread * min(0.7, 0.02 + 4 / a.numel() ** 0.5):
        return "never loaded", "was probably never loaded: its values are unrelated to the reference's"
    return "different", f"differs by {percent(error / (measures.norm(a) or error))}"


def _as_is(tensor: Tensor) -> Tensor:
    return tensor


def aligned(a: Tensor, b: Tensor) -> Callable[[Tensor], Tensor] | None:
    """How to lay out `b` so that it equals `a` up to a cast, if that is possible."""
    b = b.to(a.device)
    if a.shape == b.shape and _close(a, b):
        return _as_is
    if b.ndim > 1 and b.mT.shape == a.shape and _close(a, b.mT):
        return lambda tensor: tensor.mT
    if a.shape != b.shape and a.squeeze().shape == b.squeeze().shape and _close(a, b.reshape(a.shape)):
        return lambda tensor: tensor.reshape(a.shape)
    return None


def _close(a: Tensor, b: Tensor) -> bool:
    if not (measures.is_float(a.dtype) and measures.is_float(b.dtype)):
        return bool((a == b).all())
    dtype = max(a.dtype, b.dtype, key=measures.eps)
    if all(torch.equal(x.to(dtype), y.to(dtype)) for x, y in measures.pieces(a, b)):
        return True
    if {a.dtype, b.dtype} == {torch.bfloat16, torch.float16}:  # two roundings of the same numbers
        return torch.allclose(a.float(), b.float(), rtol=measures.eps(dtype), atol=2.0**-24)
    if dtype.to_real().itemsize < 4:  # a cast by way of another dtype may round a rare element the other way
        return float((a.to(dtype) != b.to(dtype)).float().mean()) < 0.01 and _within_eps(a, b, measures.eps(dtype))
    return _within_eps(a, b, 4 * measures.eps(dtype))


def _within_eps(a: Tensor, b: Tensor, eps: float) -> bool:
    pieces = measures.pieces(a, b)
    return all(torch.allclose(measures.wide(x), measures.wide(y), rtol=eps, atol=0, equal_nan=True) for x, y in pieces)


def _within(read: Ref, weight: Ref) -> bool:
    """Whether a read starts inside a weight; several weights may lie in one flat buffer."""
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride, strict=True))
    return weight.offset <= read.offset <= weight.offset + last


def _on_tape(side: Side) -> dict[Buffer, list[Weight]]:
    buffers = {ref.buffer.key: ref.buffer for entry in side.tape.entries for ref in refs(entry) if ref.buffer.key}
    found: dict[Buffer, list[Weight]] = {}
    for name, tensor in side.subject.named():
        if _torch.is_dense(tensor) and tensor.numel() and not nn.parameter.is_lazy(tensor):
            buffer = buffers.get((_torch.storage_id(tensor.untyped_storage()), tensor.dtype.to_real()))
            if buffer is not None:
                ref = Ref(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
                found.setdefault(buffer, []).append(Weight(name, tensor, ref))
    return found
