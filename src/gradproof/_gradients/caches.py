"""Finds a weight that is cut off because the forward uses a cached copy of it, which was made without a graph.

A layer that keeps a cast or a merged weight for later calls works until a validation pass under `no_grad` fills that
cache. From then on the weight gets no gradient. The cache may be full when the check begins, or still empty.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._gradients import first_runs, real_gradients
from gradproof._gradients.checked import CheckedRun
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import tree, user_code
from gradproof._run.guard import Guard
from gradproof._run.subject import Results, Subject, UnsteadyError
from gradproof._shadow.buffers import buffer_key
from gradproof._shadow.recording import Leaf
from gradproof._shadow.tape import Buffer

_MOST_ATTRIBUTES_TRIED = 8


class _Attribute(NamedTuple):
    """A place where a module keeps tensors that are not part of its saved state."""

    site: str
    module: nn.Module
    key: str
    tensors: list[Tensor]


class _CutOff(NamedTuple):
    """A weight, and the call site that uses a copy in its place."""

    leaf: Leaf
    site: str


def check(subject: Subject, checked: CheckedRun, builder: ReportBuilder) -> None:
    """Report the weights that a full cache cuts off, or else those that it would after a validation pass."""
    if not checked.weights:
        return
    subject.reset()
    unreached = [leaf for leaf in checked.weights if leaf.gradient is None]
    if cut_off := unreached and (_with_copies(subject, checked, unreached) or _freed(subject, checked, unreached)):
        _report(subject, cut_off, "The forward uses", builder)
    elif cut_off := _after_validation(subject, checked):
        _report(subject, cut_off, "After a forward under no_grad, as in validation, the next one uses", builder)


def _attributes(subject: Subject) -> Iterator[_Attribute]:
    for site, module in subject.sites.modules().items():
        unsaved = {key: value for key, value in module.named_buffers(recurse=False) if not _torch.is_saved(module, key)}
        for key, value in (_torch.plain_attributes(module) | unsaved).items():
            if isinstance(value, Tensor | list | tuple | dict):
                tensors = [part for _, part in tree.walk(value, depth=2) if isinstance(part, Tensor)]
                if tensors := [each for each in tensors if _torch.is_dense(each) and not each.requires_grad]:
                    yield _Attribute(site, module, key, tensors)


# A cache that is full


def _with_copies(subject: Subject, checked: CheckedRun, unreached: list[Leaf]) -> list[_CutOff]:
    """The weights whose values the run reads from somewhere else, wherever that cache is kept."""
    constants = _constants_read(subject, checked)
    found = []
    for leaf in unreached:
        sites = (site for buffer, site in constants.items() if _holds_copy(buffer, leaf.tensor.detach()))
        if (site := next(sites, None)) is not None:
            found.append(_CutOff(leaf, site))
    return found


def _constants_read(subject: Subject, checked: CheckedRun) -> dict[Buffer, str]:
    """Memory from before the run that is no argument and no saved state, with the call site that first reads it."""
    own = [tensor for _, tensor in subject.arguments]
    for module in subject.sites.modules().values():
        own += module.parameters(recurse=False)
        own += [buffer for key, buffer in module.named_buffers(recurse=False) if _torch.is_saved(module, key)]
    known = {buffer_key(tensor) for tensor in own if _torch.is_dense(tensor)}
    tape = checked.recording.tape
    sites: dict[Buffer, str] = {}
    for op in tape.ops(range(tape.forward_end)):
        for ref in op.reads:
            if ref.buffer.key is not None and ref.buffer.key not in known and not ref.buffer.live:
                sites.setdefault(ref.buffer, op.place.site)
    return sites


def _holds_copy(buffer: Buffer, weight: Tensor) -> bool:
    """Whether a buffer holds a weight's values, cast or transposed. Constant values would match by chance."""
    if buffer.initial is None or buffer.size != weight.numel() or not buffer.dtype.is_floating_point:
        return False
    if not weight.numel() or bool((weight == weight.flatten()[0]).all()):
        return False
    layouts = [weight, weight.mT] if weight.ndim > 1 else [weight]
    distance = min(measures.distance(buffer.initial, layout.flatten()) for layout in layouts)
    return tolerances.is_stale_copy(distance, measures.norm(weight))


def _freed(subject: Subject, checked: CheckedRun, unreached: list[Leaf]) -> list[_CutOff]:
    """The weights that get a gradient once an attribute is emptied, while the outputs stay the same."""
    waiting = {id(leaf.tensor) for leaf in unreached}
    alike: dict[tuple[type, str], list[_Attribute]] = {}
    for attribute in _attributes(subject):
        if any(id(weight) in waiting for weight in attribute.module.parameters()):
            alike.setdefault((type(attribute.module), attribute.key), []).append(attribute)
    for attributes in list(alike.values())[:_MOST_ATTRIBUTES_TRIED]:
        run = _run_with_same_outputs(subject, checked, partial(_empty, attributes))
        if run is not None:
            pairs = zip(checked.recording.leaves, run.gradients, strict=True)
            if freed := [leaf for leaf, gradient in pairs if gradient is not None and leaf in unreached]:
                return _at_owners(freed, attributes)
    return []


def _empty(attributes: list[_Attribute]) -> None:
    for _, module, key, _ in attributes:
        value = getattr(module, key)
        setattr(module, key, type(value)() if type(value) in (list, dict) else None)


# A cache that is empty


def _after_validation(subject: Subject, checked: CheckedRun) -> list[_CutOff]:
    """The weights that lose their gradient after a forward under `no_grad` has left a tensor on a module."""
    subject.reset()
    before = {id(tensor): tensor for attribute in _attributes(subject) for tensor in attribute.tensors}
    try:
        with checked.recording.as_recorded():
            _validate(subject)
    except user_code.SubjectError:  # some models need gradients in their forward
        return []
    filled = [each for each in _attributes(subject) if any(id(tensor) not in before for tensor in each.tensors)]
    run = _run_with_same_outputs(subject, checked, partial(_validate, subject)) if filled else None
    if run is None:
        return []
    changes = real_gradients.changed(checked.recording, run.gradients, checked.recording.native.gradients)
    changed = {change.leaf for change in changes}
    return _at_owners([leaf for leaf in checked.weights if leaf in changed], filled)


def _validate(subject: Subject) -> None:
    """It gets arguments and random draws of its own, so that the run after it starts as any other."""
    on_copies = subject.on_other_arguments(lambda each: each if isinstance(each, nn.Parameter) else each.clone())
    with Guard(subject.seed), torch.no_grad(), _torch.eager(), warnings.catch_warnings(action="ignore"):
        on_copies.call()


# Either


def _run_with_same_outputs(subject: Subject, checked: CheckedRun, prepare: Callable[[], None]) -> Results | None:
    """A run after `prepare`. None if its outputs are others, since the state is then no cache: the model remembers."""
    try:
        with _torch.eager(), checked.recording.as_recorded():
            run = subject.seeded(subject.cotangents or []).run(prepare)
    except (user_code.SubjectError, UnsteadyError):
        return None
    return None if first_runs.differ_in_outputs(run, checked.recording.native, checked.recording) else run


def _at_owners(leaves: list[Leaf], attributes: list[_Attribute]) -> list[_CutOff]:
    """Each of these weights that lies within a module with a cache, at the innermost such module."""
    sites: dict[int, str] = {}
    for attribute in sorted(attributes, key=lambda each: len(each.site)):
        sites |= dict.fromkeys(map(id, attribute.module.parameters()), attribute.site)
    return [_CutOff(leaf, sites[id(leaf.tensor)]) for leaf in leaves if id(leaf.tensor) in sites]


def _report(subject: Subject, cut_off: list[_CutOff], opening: str, builder: ReportBuilder) -> None:
    names = [each.leaf.name for each in cut_off]
    sites = list(dict.fromkeys(each.site for each in cut_off))
    finding = Finding(
        kind=Kind.CUT_GRADIENT,
        message=f"{opening} a cached tensor in place of {listing(names, 2)}. It was made without a graph, so no "
        "gradient reaches the weight. Compute it anew whenever gradients are on.",
        site=sites[0],
        names=tuple(names),
        phase="forward",
        evidence={"how": "cache", "sites": sites},
    )
    module = subject.sites.modules().get(sites[0].partition("#")[0])
    if module is not None and not module.training:  # many models keep such a cache for inference alone
        builder.warn(finding)
    else:
        builder.findings.append(finding)
