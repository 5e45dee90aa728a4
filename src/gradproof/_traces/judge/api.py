"""`diff`: validates the call, and opens both sides."""

import os
from collections.abc import Mapping

import torch
from torch import nn

from gradproof import _torch
from gradproof._compare.names import NameMap
from gradproof._compare.roles import Both
from gradproof._numerics import placement
from gradproof._report import GradproofError, Report, ReportBuilder
from gradproof._run import arguments
from gradproof._run.interrupts import interruptible
from gradproof._run.keywords import with_keyword_hints
from gradproof._shadow.replay import plain_arithmetic
from gradproof._traces.judge import live, stages
from gradproof._traces.store.sources import open_source


@with_keyword_hints
@interruptible
def diff(
    reference: str | os.PathLike[str] | nn.Module,
    candidate: str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    exact: bool = False,
    shadow_device: str | torch.device | None = None,
) -> Report:
    """Find the step, the phase and the call site at which two recorded runs part.

    Drift that grows from rounding alone passes, and `report.drift` has its curve.

    Args:
        reference: A trace, or a live module that is run on the inputs in the candidate's full trace.
        candidate: A trace: a folder from `record`, OLMo's dumps, or a flat `.safetensors` or `.npz` of outputs.
        names: Patterns from the reference's module paths to the candidate's, such as `{"layers.*": "blocks.*"}`.
        exact: Demand equal bits, to find where a run is not deterministic.
        shadow_device: "cpu" runs the float64 shadow there while a live reference stays on its own device. That is the
            default where the device has no float64.

    Returns:
        A report that is true only on a pass. Its finding is the first cause. A resumed run is lined up with the
        original by its weights, and gets a finding for each part of its state that was lost.

    Raises:
        GradproofError: A side is not a trace, or one of its files is damaged.

    Example:
        >>> import torch, gradproof as gp
        >>> def train(path, lr):
        ...     torch.manual_seed(0)
        ...     model = torch.nn.Linear(8, 2)
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        ...     with gp.record(model, path, optimizer=optimizer):
        ...         for _ in range(3):
        ...             optimizer.zero_grad()
        ...             model(torch.randn(4, 8)).square().mean().backward()
        ...             optimizer.step()
        >>> train("before", lr=0.1)
        >>> train("after", lr=0.2)
        >>> finding = gp.diff("before", "after").findings[0]
        >>> finding.kind, finding.step, finding.evidence["cause"]
        ('different-update', 0, 'lr')
    """
    __tracebackhide__ = True
    name_map, builder = NameMap(names), ReportBuilder()
    if isinstance(candidate, nn.Module):
        raise GradproofError("Only the reference can be a live module. For two modules, use gp.compare.")
    if isinstance(reference, nn.Module) and exact:
        raise GradproofError("exact=True needs two traces. Record the reference too.")
    claim = ""
    with placement.chosen(shadow_device, builder), _torch.inconclusive_if_blind(builder):
        if isinstance(reference, nn.Module):
            claim = live.run(reference, open_source(candidate, "The candidate"), name_map, builder)
        else:
            sources = Both(open_source(reference, "The reference"), open_source(candidate, "The candidate"))
            with plain_arithmetic():
                claim = stages.run(sources, name_map, bool(exact), builder)
    name_map.note_unused(builder)
    title = arguments.title(reference) if isinstance(reference, nn.Module) else os.fspath(reference)
    return builder.finish(f"{os.fspath(candidate)} against {title}", claim)
