"""What a forward leaves behind: its writes to arguments such as a cache, and to buffers such as running statistics."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare import settings
from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.diagnosis import diagnose
from gradproof._compare.discrepancy import Cause, Discrepancy, TensorName
from gradproof._compare.exact import allowance, faults
from gradproof._compare.exact.compared_subject import is_argument
from gradproof._compare.exact.forward import ForwardResult
from gradproof._compare.exact.shadows import Shadows, ShadowValues
from gradproof._compare.mismatch import Mismatch
from gradproof._compare.roles import CANDIDATE, Both, Role, for_both, only_side
from gradproof._numerics import measures
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances import EXACT
from gradproof._numerics.tolerances.comparison import equal_up_to_cast, error_limit
from gradproof._report import Kind, ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._report.words import listing
from gradproof._run.distance import Distance
from gradproof._run.model import Port
from gradproof._run.values import Value
from gradproof._shadow.calls import mark_of
from gradproof._shadow.replay import overwrite
from gradproof._shadow.tape import Load, Op, Place, Ref

_BATCH_COUNTER = "num_batches_tracked"
"""BatchNorm's count is hardly ever used, and ports rarely keep it."""


class Write(NamedTuple):
    """A tensor that at least one model changes. `tensor` is set if both leave values that can be compared."""

    item: Item
    ports: Both[Port | None]
    tensor: TensorPair | None


class Judged(NamedTuple):
    """A write, the site that answers for it, and how far it is off and may be."""

    write: Write
    site: CallPair
    error: float
    limit: float


@dataclass(frozen=True)
class OtherWrite(Cause):
    """The forward leaves something else in an argument. `only` is the side that writes, if the other does not."""

    kind = Kind.DIFFERENT_CODE
    name: str
    effect: str
    only: Role | None = None

    def describe(self) -> str:
        if self.only is not None:
            return f"Only the {self.only} writes to {self.name} here."
        return f"This site writes other values to {self.name}: after the forward it {self.effect}."

    def signature(self) -> Hashable:
        return self.only


class OtherUpdate(OtherWrite):
    """The same for a buffer or a weight."""

    kind = Kind.DIFFERENT_WEIGHTS


def find(shadows: Shadows, builder: ReportBuilder) -> list[Write]:
    """Pair what the two models wrote. What has no counterpart is accounted for in the builder."""
    found, alone = [], []
    for names in _paired_names(shadows):
        ports = Both(*(model.written.get(name or "") for model, name in zip(shadows.models, names, strict=True)))
        item = item_of(shadows, names.candidate or names.reference or "")
        if item.part is Part.BUFFER and all(_keeps_its_values(shadows, names, ports, role) for role in Role):
            continue  # batch norm's operator counts as writing its statistics even in eval mode
        if None in names or _is_no_result(shadows, item, ports):
            alone.append(item)
        elif ports.reference and ports.candidate and ports.reference.value.form == ports.candidate.value.form:
            found.append(Write(item, ports, TensorPair(item.name, ports.reference, ports.candidate)))
        elif all(ports) or not _is_unchanged(shadows, names, ports):
            found.append(Write(item, ports, None))
    builder.coverage.skip(alone, "The other model has no counterpart that it writes alike.")
    if noted := [item.name for item in alone if not item.name.endswith(_BATCH_COUNTER)]:
        builder.note(f"Written by only one of the models, and not compared: {listing(noted)}.")
    return found


def item_of(shadows: Shadows, name: str) -> Item:
    """A written tensor's entry in the coverage."""
    if not is_argument(name):
        return Item(Part.BUFFER, name, "forward")
    return Item(Part.ARGUMENT, f"{shadows.root.site}.{name}" if shadows.root.site else name, "forward")


def _paired_names(shadows: Shadows) -> Iterator[Both[str | None]]:
    """The names of each written tensor in both models. One is None if that model has no such tensor."""
    written = shadows.models.map(lambda model: model.written)
    counterparts = for_both(lambda role: _counterparts(shadows, role))
    # If each model adds entries of its own to a cache, then they only lay it out differently.
    own_entries = all(any(_is_own_entry(shadows, name, role) for name in written[role]) for role in Role)
    seen: set[Both[str | None]] = set()
    for role in reversed(Role):
        for name in written[role]:
            has_name = (
                name in written[role.other]
                or (is_argument(name) and not own_entries)
                or name in shadows.root.calls[role].inputs
            )
            other = counterparts[role].get(name, name if has_name else None)
            names = Both(other, name) if role is CANDIDATE else Both(name, other)
            if names not in seen:
                seen.add(names)
                yield names


def _counterparts(shadows: Shadows, role: Role) -> dict[str, str]:
    alike = [
        each.weights for each in shadows.alignment.weights if each.reference.value.form == each.candidate.value.form
    ]
    return {both[role].name: both[role.other].name for both in alike}


def _is_own_entry(shadows: Shadows, name: str, role: Role) -> bool:
    is_new = name not in shadows.root.calls[role].inputs and name not in shadows.models[role.other].written
    return is_argument(name) and is_new


def _is_no_result(shadows: Shadows, item: Item, ports: Both[Port | None]) -> bool:
    """An included part gets activations as its arguments, on which only one of the models may work in place."""
    if item.name.endswith(_BATCH_COUNTER):
        return not (
            ports.reference and ports.candidate and ports.reference.value.digest == ports.candidate.value.digest
        )
    return item.part is Part.ARGUMENT and bool(shadows.root.site) and not all(ports)


def _is_unchanged(shadows: Shadows, names: Both[str | None], ports: Both[Port | None]) -> bool:
    """Whether the one model that writes has left the same values, as after a cast."""
    role = only_side(ports.map(bool))
    assert role is not None
    return _keeps_its_values(shadows, names, ports, role, equal_up_to_cast)


def _keeps_its_values(
    shadows: Shadows,
    names: Both[str | None],
    ports: Both[Port | None],
    role: Role,
    equal: Callable[[Tensor, Tensor], bool] = torch.equal,
) -> bool:
    model, name, port = shadows.models[role], names[role], ports[role]
    if port is None:
        return True
    weights = {weight.name: weight.value for weight in model.run.weights}
    before = (weights | {key: each.value for key, each in model.root.inputs.items()}).get(name or "")
    if before is None or before.form != port.value.form:
        return False
    after = port.value.tensor()
    return equal(before.tensor().to(after.device), after)


def writers(shadows: Shadows, write: Write, wrong: Tensor | None = None) -> list[CallPair]:
    """The pairs whose own code writes a tensor, in order. Given its `wrong` elements, only those that write one."""
    found: list[CallPair] = []
    for role in reversed(Role):
        if (port := write.ports[role]) is not None:
            pairs = {pair.calls[role].site: pair for pair in shadows.root.walk()}
            for place in _places(shadows, role, mark_of(port).ref, wrong):
                found.append(next((pairs[site] for site in reversed(place.stack) if site in pairs), shadows.root))
    return list(dict.fromkeys(found)) or [shadows.root]


def _places(shadows: Shadows, role: Role, tensor: Ref, wrong: Tensor | None) -> Iterator[Place]:
    """Several sites may each write their own slice of one cache."""
    flags = None
    if wrong is not None and not tensor.dtype.is_complex:
        flags = wrong.new_zeros(tensor.buffer.size)
        overwrite(tensor.view(flags), wrong)
    tape = shadows.models[role].tape
    for entry in tape.entries[: tape.forward_end]:
        if isinstance(entry, Op | Load):
            refs = [ref for ref in (_written_by(entry, in_place=tensor.buffer.written)) if ref.buffer is tensor.buffer]
            if any(flags is None or ref.view(flags).any() for ref in refs):
                yield entry.place


def _written_by(entry: Op | Load, in_place: bool) -> list[Ref]:
    if isinstance(entry, Load):
        return [entry.ref]
    return entry.writes if in_place else entry.results


def judge(shadows: Shadows, write: Write, forward: ForwardResult, expected: ShadowValues) -> Judged:
    """With every site's inputs corrected, what is still wrong is the fault of the site that writes it."""
    tensor = write.tensor
    if tensor is None:
        return Judged(write, writers(shadows, write)[0], math.inf, 0.0)
    error, got = forward.errors[tensor], forward.wrong_values.get(tensor)
    if error <= EXACT:
        return Judged(write, shadows.root, error, EXACT)
    right = expected[mark_of(tensor.reference)]
    wrong = None if got is None else _is_off(got.to(right.device), right)
    site = _likeliest(shadows, writers(shadows, write, wrong))
    limit = allowance.of_forward(shadows, site, forward.rerouted)
    if limit == math.inf:  # only the real values can tell
        eps = measures.eps(shadows.precision)
        real_error = relative_error(tensor.candidate.value.tensor(), tensor.reference.value.tensor())
        return Judged(write, site, real_error, error_limit(eps, eps, right.numel(), gradient=False))
    if forward.conventions:
        limit = max(limit, allowance.of_derived_weights(shadows, shadows.root, needs_spare=False))
    return Judged(write, site, error, limit)


def _is_off(got: Tensor, right: Tensor) -> Tensor:
    return (got - right).abs() > EXACT * right.abs() if measures.is_float(right.dtype) else got != right


def _likeliest(shadows: Shadows, pairs: list[CallPair]) -> CallPair:
    """Of several sites that write the same elements, the first whose code or settings differ."""

    def differs(pair: CallPair) -> bool:
        ops = for_both(lambda role: [faults.gist(op) for op in shadows.own_ops(pair, role) if op.writes])
        return ops.reference != ops.candidate or bool(settings.changed_settings(shadows.alignment, pair))

    return next(filter(differs, pairs), pairs[0])


def blame(shadows: Shadows, wrong: list[Judged], forward: ForwardResult, expected: ShadowValues) -> Discrepancy:
    """One discrepancy for the writes that one site gets wrong, which describes the worst."""
    write, site, error, _ = max(wrong, key=lambda each: each.error)
    effect = (
        Distance(error, 1.0)
        if write.tensor is None or write.tensor.candidate.value.is_float
        else Distance(changed=error)
    )
    got = None if write.tensor is None else forward.wrong_values.get(write.tensor)
    evidence, words = {}, effect.describe()
    if write.tensor is not None and got is not None:
        evidence = {"gap": error, **faults.worst_element(got, expected[mark_of(write.tensor.reference)])}
    elif write.tensor is None and write.ports.reference and write.ports.candidate:
        words = f"is {_form(write.ports.candidate.value)}, and the reference's {_form(write.ports.reference.value)}"
    mismatch = Mismatch(
        alignment=shadows.alignment,
        pair=site,
        tensor=TensorName(write.item.name),
        effect=effect,
        error=min(error, 1.0) if write.tensor is None else error,
        precision=shadows.precision,
        changed_weights=shadows.weights.sites[site].changed,
        source=faults.parting_line(shadows, site),
        evidence=evidence,
    )
    cause = OtherWrite if write.item.part is Part.ARGUMENT else OtherUpdate
    found = diagnose(mismatch, cause(write.item.name, words, only_side(write.ports.map(bool))))
    return replace(found, names=tuple(dict.fromkeys([*found.names, *(each.write.item.name for each in wrong)])))


def _form(value: Value) -> str:
    return f"{measures.dtype_name(value.dtype)} of shape {value.shape}"
