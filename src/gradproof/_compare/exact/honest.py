"""The reference, really run in the candidate's precision. Its errors are what rounding must cost."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._compare.exact.draws import Draws
from gradproof._compare.exact.models import Autocast, RecordedModel, record_model
from gradproof._numerics import measures
from gradproof._run import user_code


class Precision(NamedTuple):
    """The precision that the candidate runs in.

    Attributes:
        main: The dtype of most of its weights, if it has any.
        weights: For each of the reference's weights that has a counterpart, by `id`, the coarser dtype of the two.
    """

    main: torch.dtype | None
    autocast: Autocast | None
    weights: Mapping[int, torch.dtype]


Casts = list[tuple[Tensor, torch.dtype]]


def record_honest(
    reference: RecordedModel, precision: Precision, draws: Draws, gradients: bool
) -> RecordedModel | None:
    """None if the reference refuses to run so. With `gradients` the real values of all gradients are kept."""
    autocast = precision.autocast if reference.autocast is None else None
    faithful = _casts(reference, precision, uniform=False)
    if autocast is None and not gradients and not faithful:
        return reference
    # A candidate may keep some layers in float32 and cast around them, which the reference's code does not do.
    for casts in (faithful, _casts(reference, precision, uniform=True)):
        if (found := _record_cast(reference, casts, autocast, draws, gradients)) is not None:
            return found
    return None


def _casts(reference: RecordedModel, precision: Precision, uniform: bool) -> Casts:
    """Each tensor follows its counterpart. With `uniform`, arguments and parameters follow the main dtype instead."""
    given = {id(tensor) for _, tensor in reference.subject.arguments}
    own, found = reference.main_dtype, []
    for _, tensor in reference.subject.named():
        if not (tensor.is_floating_point() and tensor.is_leaf and _torch.is_dense(tensor)):
            continue
        dtype = tensor.dtype
        if precision.main is not None and dtype == own:
            dtype = measures.coarsest([dtype, precision.main])
        if not (uniform and (id(tensor) in given or isinstance(tensor, nn.Parameter))):
            dtype = precision.weights.get(id(tensor), dtype)
        found.append((tensor, dtype))
    return [(tensor, dtype) for tensor, dtype in found if dtype != tensor.dtype]


def _record_cast(
    reference: RecordedModel, casts: Casts, autocast: Autocast | None, draws: Draws, gradients: bool
) -> RecordedModel | None:
    def function(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if autocast is None else torch.autocast(*autocast):
            return reference.subject.function(*args, **kwargs)

    def cast() -> None:
        for tensor, dtype in casts:
            tensor.grad = None
            tensor.data = tensor.data.to(dtype)

    subject = copy.copy(reference.subject)
    subject.function, subject.prepare = function, cast
    if not gradients:  # then there is no need for a backward
        subject.selection, subject.cotangents = [], []
    try:
        return record_model(subject, draws, replace(reference.recording.options, gradients=gradients))
    except user_code.SubjectError:
        return None
    finally:
        subject.guard.reset()
