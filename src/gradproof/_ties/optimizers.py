"""Do the optimizers step each weight exactly once?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradproof._report import Finding, Item, Kind, Part, ReportBuilder
from gradproof._report.words import counted, listing
from gradproof._ties.registry import Slot, WeightRegistry, distinct_tensors, names_of


class _ParamGroup(NamedTuple):
    """The numbers of an optimizer and of one of its groups. The first is None where there is only one optimizer."""

    optimizer: int | None
    group: int

    def __str__(self) -> str:
        if self.optimizer is None:
            return f"group {self.group}"
        return f"group {self.group} of optimizer {self.optimizer}"


@dataclass(frozen=True)
class _ListedParameter:
    """One Parameter object with all its names, and a group for each time that an optimizer lists it."""

    slots: list[Slot]
    listed_in: list[_ParamGroup]

    @property
    def name(self) -> str:
        return self.slots[0].name

    @property
    def other_names(self) -> tuple[str, ...]:
        return names_of(self.slots[1:])

    @property
    def tensor(self) -> Tensor:
        return self.slots[0].tensor

    @property
    def is_tied(self) -> bool:
        return len(self.slots) > 1


def judge(
    registry: WeightRegistry, optimizers: Sequence[Optimizer], builder: ReportBuilder, *, partial_is_fine: bool
) -> None:
    """With `partial_is_fine`, an untied weight that no optimizer holds is a note, as long as some other is held."""
    earlier_findings = len(builder.findings)
    listings = _listings(optimizers)
    trainable = []
    frozen = []
    for tensor in distinct_tensors(registry.parameters):
        parameter = _ListedParameter(registry.slots_of(tensor), listings.get(tensor, []))
        if tensor.requires_grad:
            trainable.append(parameter)
        else:
            frozen.append(parameter)
    if repeated := [parameter for parameter in trainable if len(parameter.listed_in) > 1]:
        builder.findings.append(_stepped_twice(repeated))
    missing = [parameter for parameter in trainable if not parameter.listed_in]
    foreign = [tensor for tensor in listings if not registry.slots_of(tensor)]
    _judge_frozen(frozen, builder)
    if any(tensor.requires_grad for tensor in listings) or (foreign and missing):
        _judge_missing(missing, foreign, partial_is_fine, builder)
    elif missing or len(builder.findings) == earlier_findings:  # a frozen tie may have explained it
        builder.findings.append(_trains_nothing(missing, frozen))

    builder.coverage.verify(_updates(parameter for parameter in trainable if parameter.listed_in), 0.0)
    builder.coverage.expect(_updates(missing))
    builder.coverage.skip(_updates(frozen), "It is frozen.")
    _account_for_optimizers(registry, optimizers, builder.findings[earlier_findings:], builder)


def _updates(parameters: Iterable[_ListedParameter]) -> list[Item]:
    return [Item(Part.WEIGHT, parameter.name, "update") for parameter in parameters]


def _account_for_optimizers(
    registry: WeightRegistry, optimizers: Sequence[Optimizer], findings: list[Finding], builder: ReportBuilder
) -> None:
    """The optimizers share the work, so a finding counts against them all."""
    for number, optimizer in enumerate(optimizers):
        item = Item(Part.OPTIMIZER, f"optimizer {number}" if len(optimizers) > 1 else "optimizer")
        if findings:
            builder.coverage.fail([item])
        elif any(tensor.requires_grad and registry.slots_of(tensor) for tensor in _listings([optimizer])):
            builder.coverage.verify([item], 0.0)
        else:
            builder.coverage.skip([item], "It holds none of this model's trainable weights.")
            builder.note(f"The {item.name} holds none of this model's trainable weights.")


def _trains_nothing(trainable: list[_ListedParameter], frozen: list[_ListedParameter]) -> Finding:
    """For optimizers that hold only frozen tensors, or none."""
    if trainable:
        message = (
            f"The optimizer holds none of the model's trainable weights, such as {trainable[0].name}, so a step "
            "changes nothing. Build it after adapters are added and layers are frozen."
        )
        return _finding(Kind.NEVER_STEPPED, message, trainable, stale=False)
    message = "No weight of the model or the optimizer requires a gradient, so a step changes nothing. Unfreeze some."
    return Finding(
        kind=Kind.NEVER_STEPPED, message=message, names=_all_names(frozen), phase="update", evidence={"stale": False}
    )


def _listings(optimizers: Sequence[Optimizer]) -> dict[Tensor, list[_ParamGroup]]:
    """Where each tensor object is listed. Tensors hash by identity, as in an optimizer's own state."""
    listings: dict[Tensor, list[_ParamGroup]] = {}
    for number, optimizer in enumerate(optimizers):
        for index, group in enumerate(optimizer.param_groups):
            place = _ParamGroup(number if len(optimizers) > 1 else None, index)
            for tensor in group["params"]:
                listings.setdefault(tensor, []).append(place)
    return listings


def _judge_missing(
    missing: list[_ListedParameter], foreign: list[Tensor], partial_is_fine: bool, builder: ReportBuilder
) -> None:
    """No optimizer holds the `missing` trainable parameters, and the `foreign` tensors that they hold are not the
    model's."""
    if not missing:
        if foreign:
            builder.note(f"The optimizer also holds {counted(len(foreign), 'tensor')} from outside the model.")
    elif _may_be_master_copies(foreign, missing):
        doubt = (
            f"The optimizer holds float32 tensors in place of {_first_names(missing)}. They may be master copies, or "
            "stale. Check that something copies them back after each step."
        )
        builder.doubt(doubt)
        builder.coverage.miss(_updates(missing), doubt)
    elif foreign or not partial_is_fine:
        builder.findings.append(_never_stepped(missing, foreign))
    else:
        _judge_left_out_on_purpose(missing, builder)


def _judge_left_out_on_purpose(missing: list[_ListedParameter], builder: ReportBuilder) -> None:
    """Training a part of a model is normal. But a filter on names leaves a tied weight out by accident."""
    if tied := [parameter for parameter in missing if parameter.is_tied]:
        builder.findings.append(_never_stepped(tied, foreign=[]))
    if untied := [parameter for parameter in missing if not parameter.is_tied]:
        builder.note(f"No optimizer holds {_first_names(untied)}.")
        builder.coverage.exclude(_updates(untied), "No optimizer was given it.")


def _may_be_master_copies(foreign: list[Tensor], missing: list[_ListedParameter]) -> bool:
    """Mixed precision by hand steps a float32 copy of each half-precision weight."""
    shapes = {tensor.shape for tensor in foreign if tensor.dtype == torch.float32}
    return all(parameter.tensor.dtype.itemsize == 2 and parameter.tensor.shape in shapes for parameter in missing)


def _judge_frozen(frozen: list[_ListedParameter], builder: ReportBuilder) -> None:
    """A tied weight that an optimizer was given to train may have been frozen through its other name."""
    held_ties = [parameter for parameter in frozen if parameter.is_tied and parameter.listed_in]
    if not held_ties:
        return
    # An optimizer that was given every parameter says nothing about which are meant to train.
    if all(parameter.listed_in for parameter in frozen):
        builder.note(f"Frozen under all their names: {listing(_all_names(held_ties))}.")
        return
    first = held_ties[0]
    message = (
        f"The optimizer was given {first.name} to train, but it is frozen. It is the same weight as "
        f"{listing(first.other_names)}, and freezing one name freezes them all. Unfreeze it, or untie it."
    )
    builder.findings.append(_finding(Kind.FROZEN_TIE, message, held_ties))


def _stepped_twice(repeated: list[_ListedParameter]) -> Finding:
    first = repeated[0]
    groups = list(dict.fromkeys(first.listed_in))
    if len(groups) == 1:
        where = f"{len(first.listed_in)} times in {groups[0]}"
    else:
        where = " and ".join(f"in {group}" for group in groups)
    message = (
        f"{_with_other_names(first)} is listed {where}, so each step updates it more than once. gp.param_groups lists "
        "each weight once."
    )
    return _finding(Kind.STEPPED_TWICE, message, repeated)


def _never_stepped(missing: list[_ListedParameter], foreign: list[Tensor]) -> Finding:
    first = next((parameter for parameter in missing if parameter.is_tied), missing[0])
    if foreign:
        cause = (
            f"The optimizer holds a tensor of shape {list(foreign[0].shape)} that is not in the model, so it is "
            "probably stale. Build the optimizer after the weights are replaced."
        )
    elif first.is_tied:
        cause = f"named_parameters() lists it only as {first.name}, so a filter on another name misses it."
    else:
        cause = "Add it to an optimizer, or freeze it if that is meant."
    message = f"{_with_other_names(first)} requires a gradient, but no optimizer holds it. {cause}"
    return _finding(Kind.NEVER_STEPPED, message, [first, *missing], stale=bool(foreign))


def _finding(kind: Kind, message: str, parameters: list[_ListedParameter], **evidence: bool) -> Finding:
    site = parameters[0].slots[0].site
    return Finding(
        kind=kind, message=message, site=site, names=_all_names(parameters), phase="update", evidence=dict(evidence)
    )


def _with_other_names(parameter: _ListedParameter) -> str:
    if not parameter.is_tied:
        return parameter.name
    return f"{parameter.name}, which is also {listing(parameter.other_names)},"


def _first_names(parameters: list[_ListedParameter]) -> str:
    return listing([parameter.name for parameter in parameters])


def _all_names(parameters: list[_ListedParameter]) -> tuple[str, ...]:
    return names_of(slot for parameter in parameters for slot in parameter.slots)
