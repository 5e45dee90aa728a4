"""Does an optimizer step each weight exactly once?"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import listing
from gradproof._ties.registry import Registry, Slot, names, objects


def judge(registry: Registry, optimizers: Sequence[Optimizer], partial_is_fine: bool, builder: ReportBuilder) -> None:
    """With `partial_is_fine`, an untied weight that no optimizer holds is a note, unless it was replaced."""
    places: dict[int, list[str]] = {}
    held: list[Tensor] = []
    for number, optimizer in enumerate(optimizers):
        for index, group in enumerate(optimizer.param_groups):
            for tensor in group["params"]:
                held += [tensor] * (id(tensor) not in places)
                places.setdefault(id(tensor), []).append(
                    f"group {index}" + f" of optimizer {number}" * (len(optimizers) > 1)
                )
    weights = [registry.slots_of(t) for t in objects([slot for slot in registry.slots.values() if slot.is_parameter])]
    _twice([slots for slots in weights if slots[0].tensor.requires_grad], places, builder)
    left_out = [slots for slots in weights if id(slots[0].tensor) not in places]
    strangers = [tensor for tensor in held if not registry.slots_of(tensor)]
    _never([slots for slots in left_out if slots[0].tensor.requires_grad], strangers, partial_is_fine, builder)
    frozen = [
        slots
        for slots in weights
        if len(slots) > 1 and id(slots[0].tensor) in places and not slots[0].tensor.requires_grad
    ]
    # An optimizer that was given every parameter says nothing about which are meant to train.
    if frozen and any(not slots[0].tensor.requires_grad for slots in left_out):
        message = (
            f"The optimizer was given {frozen[0][0].name} to train, but it is frozen. It is the same weight as "
            f"{listing(names(frozen[0][1:]))}, and freezing one name freezes them all. Unfreeze it, or untie it."
        )
        builder.findings.append(_finding(Kind.FROZEN_TIE, message, frozen))
    elif frozen:
        builder.note(f"Frozen under all their names: {listing(names([slot for slots in frozen for slot in slots]))}.")


def _twice(weights: list[list[Slot]], places: dict[int, list[str]], builder: ReportBuilder) -> None:
    repeated = [slots for slots in weights if len(places.get(id(slots[0].tensor), ())) > 1]
    if repeated:
        first = repeated[0]
        where = places[id(first[0].tensor)]
        also = f", which is also {listing(names(first[1:]))}," if len(first) > 1 else ""
        listed = (
            f"{len(where)} times in {where[0]}"
            if len(set(where)) == 1
            else f"in {' and in '.join(dict.fromkeys(where))}"
        )
        message = (
            f"{first[0].name}{also} is listed {listed}, so each step updates it more than once. "
            "gp.param_groups lists each weight once."
        )
        builder.findings.append(_finding(Kind.STEPPED_TWICE, message, repeated))


def _never(missing: list[list[Slot]], strangers: list[Tensor], partial_is_fine: bool, builder: ReportBuilder) -> None:
    copies = [tensor.shape for tensor in strangers if tensor.dtype == torch.float32]
    if missing and all(slots[0].tensor.dtype.itemsize == 2 and slots[0].tensor.shape in copies for slots in missing):
        builder.doubt(
            f"The optimizer holds float32 tensors in place of {listing([slots[0].name for slots in missing])}. They "
            "may be master copies, or stale. Check that something copies them back after each step."
        )
        return
    tied = [slots for slots in missing if len(slots) > 1]
    faulty = tied if partial_is_fine and not strangers else missing
    if faulty:
        first = (tied or faulty)[0]
        also = f", which is also {listing(names(first[1:]))}," if len(first) > 1 else ""
        cause = "Add it to an optimizer, or freeze it if that is meant."
        if strangers:
            cause = (
                f"The optimizer holds a tensor of shape {list(strangers[0].shape)} that is not in the model, so it is "
                "probably stale. Build the optimizer after the weights are replaced."
            )
        elif tied:
            cause = f"named_parameters() lists it only as {first[0].name}, so a filter on another name misses it."
        message = f"{first[0].name}{also} requires a gradient, but no optimizer holds it. {cause}"
        builder.findings.append(_finding(Kind.NEVER_STEPPED, message, [first, *faulty], stale=bool(strangers)))
    elif strangers:
        builder.note(
            f"The optimizer also holds {len(strangers)} tensor{'s' * (len(strangers) > 1)} from outside the model."
        )
    if len(faulty) < len(missing):
        builder.note(f"No optimizer holds {listing([slots[0].name for slots in missing if len(slots) == 1])}.")


def _finding(kind: Kind, message: str, weights: list[list[Slot]], **evidence: bool) -> Finding:
    shown = names([slot for slots in weights for slot in slots])
    return Finding(
        kind=kind, message=message, site=weights[0][0].site, names=shown, phase="update", evidence=dict(evidence)
    )
