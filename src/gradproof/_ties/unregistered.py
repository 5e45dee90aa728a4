"""Layers that a module keeps in a plain list, tuple or dict, where `parameters()` and `state_dict()` miss them."""

from collections.abc import Iterable, Sequence

from torch import nn
from torch.optim import Optimizer

from gradproof import _torch
from gradproof._report import Finding, Item, Kind, Part, ReportBuilder
from gradproof._run import reachable
from gradproof._ties.registry import WeightRegistry


def judge(registry: WeightRegistry, optimizers: Sequence[Optimizer], builder: ReportBuilder) -> None:
    """Like any trainable weight, one of these is a finding if no optimizer holds it. Otherwise it is a warning."""
    hidden = _hidden_parameters(registry)
    if not hidden:
        return
    held = {id(tensor) for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]}
    unheld = [name for name, parameter in hidden.items() if id(parameter) not in held]
    builder.coverage.skip([Item(Part.WEIGHT, name) for name in hidden], "It is not registered with the model.")
    if not unheld:
        builder.note(f"{next(iter(hidden))} is kept in a plain container, so state_dict() and .to() leave it out.")
        return
    message = (
        f"{unheld[0]} requires a gradient, but is kept in a plain list, tuple or dict, so parameters(), state_dict() "
        "and .to() leave it out. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList, or freeze it if that is meant."
    )
    site = unheld[0].partition("[")[0].rpartition(".")[0]
    finding = Finding(kind=Kind.NEVER_STEPPED, message=message, site=site, names=tuple(unheld), phase="update")
    if optimizers:
        builder.findings.append(finding)
    else:
        builder.warn(finding)


def _hidden_parameters(registry: WeightRegistry) -> dict[str, nn.Parameter]:
    """The trainable ones, by names such as "layers[0].weight"."""
    if _torch.is_sharded(registry.model):  # sharding keeps lists of the weights that it has replaced
        return {}
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for name, part in reachable.in_plain_containers("", registry.model, objects=False):
        for path, parameter in _parameters_in(part, name, registry.model):
            if parameter.requires_grad and not registry.slots_of(parameter):
                found.setdefault(id(parameter), (path, parameter))
    return dict(found.values())


def _parameters_in(part: nn.Module | nn.Parameter, name: str, model: nn.Module) -> Iterable[tuple[str, nn.Parameter]]:
    if isinstance(part, nn.Parameter):
        return [(name, part)]
    # A list is also the usual way to refer to a parent without making it a child.
    return [] if any(inner is model for inner in part.modules()) else part.named_parameters(name)
