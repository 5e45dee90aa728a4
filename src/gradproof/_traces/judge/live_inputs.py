"""What a live reference takes from a trace: its arguments, and the stored tensors at every boundary."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from gradproof._compare.alignment import CallPair, WeightPair
from gradproof._compare.drift.forward import is_convention
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.exact.honest import Precision
from gradproof._compare.exact.models import Autocast, taped
from gradproof._compare.exact.stored import StoredTensor, StoredValues
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import layout, tree
from gradproof._run.model import MicroBatch, Port, Run
from gradproof._run.values import Value

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_WAY_OUT = "Record the reference too, and diff the traces."


def arguments(batch: MicroBatch, like: Tensor | None, dtype: torch.dtype) -> Arguments:
    """What the model was called with. Tensors of the traced model's `dtype` take that of `like`."""

    def tensor(name: str) -> Tensor:
        if name not in batch.inputs:
            raise GradproofError(f"The trace does not hold the model's {name}. {_WAY_OUT}")
        value = batch.inputs[name].value.tensor().clone()
        if like is not None:
            value = (measures.cast(value, like.dtype) if value.dtype == dtype else value).to(like.device)
        return value.requires_grad_(batch.inputs[name].requires_grad and measures.is_float(value.dtype))

    for _, part in layout.parts(batch.input_layout, ""):
        if isinstance(part, dict) and ("class" in part or "nested" in part):
            kind = part.get("class", "nested tensor")
            raise GradproofError(f"The model was given a {kind}, which cannot be built again. {_WAY_OUT}")
    built = layout.build(batch.input_layout, tensor)
    if not (isinstance(built, tuple) and [type(part) for part in built] == [tuple, dict]):
        raise GradproofError(f"The trace does not hold the model's arguments. {_WAY_OUT}")
    for name, part in [*tree.walk(built[0], "args"), *tree.walk(built[1], "kwargs")]:
        if isinstance(part, layout.Unrecorded):
            raise GradproofError(
                f"The model's {name} was a {part.type}, which a trace does not hold, so the reference cannot be run "
                f"on it. {_WAY_OUT}"
            )
    return built


def output_gradients(batch: MicroBatch) -> dict[str, Value]:
    """The gradients that came back to the model from outside."""
    outputs = batch.calls[0].outputs if batch.calls else {}
    return {name: port.gradient for name, port in outputs.items() if port.gradient and not port.mixed}


def main_dtype(trace: Run) -> torch.dtype:
    """The dtype of most of a traced model's parameters, or else of its inputs."""
    parameters = [weight.value for weight in trace.weights if not weight.buffer]
    sizes: Counter[torch.dtype] = Counter()
    for value in parameters or [port.value for batch in trace.micro_batches for port in batch.inputs.values()]:
        if value.is_float:
            sizes[value.dtype] += value.count
    return max(sizes, key=sizes.__getitem__, default=torch.float32).to_real()


def usable_pairs(step: StepComparison, pair: CallPair) -> list[CallPair]:
    """A pair, and those within it whose tensors mean the same on both sides."""
    inside = step.largest_error(tensor for inner in pair.descendants() for tensor in inner.tensors)
    if pair.uneven or is_convention(step, pair, inside):
        return [pair]
    return [pair, *(found for child in pair.children for found in usable_pairs(step, child))]


def stored_values(step: StepComparison, pairs: list[CallPair], batch: MicroBatch, device_type: str) -> StoredValues:
    """The candidate's tensors at some pairs of one micro-batch."""
    scale = step.runs.candidate.scale
    tensors: dict[Port, StoredTensor] = {}
    for pair in pairs:
        tensors |= {each.reference: _input(pair, each.candidate, scale) for each in pair.inputs}
        tensors |= {each.reference: _output(pair, each.candidate, scale) for each in pair.outputs}
    calls = {pair.reference for pair in pairs}
    return StoredValues(calls, tensors, _weight_gradients(step, batch), _precision(step, device_type))


def _input(pair: CallPair, port: Port, scale: float) -> StoredTensor:
    value = port.value.tensor()
    if port.mixed:
        return StoredTensor(value, None)
    if port.gradient is None and port.requires_grad and pair.candidate.got_gradient:
        return StoredTensor(value, torch.zeros_like(value))  # the backward ran, and sent nothing back
    return StoredTensor(value, _unscaled(port.gradient, scale))


def _output(pair: CallPair, port: Port, scale: float) -> StoredTensor:
    # One of several outputs may be used inside as well, and reentrant checkpointing hides that part of its gradient.
    partly_hidden = len(pair.outputs) > 1 and pair.hides_children
    return StoredTensor(port.value.tensor(), None if partly_hidden else _unscaled(port.gradient, scale))


def _unscaled(gradient: Value | None, scale: float) -> Tensor | None:
    if gradient is None or not gradient.whole:
        return None
    return gradient.tensor() if scale == 1 else measures.wide(gradient.tensor()) / scale


def made_by(step: StepComparison, batch: MicroBatch) -> list[WeightPair]:
    """The weights whose gradients in the trace come from this one call of the model alone."""
    if sum(each.grad_enabled for each in step.runs.candidate.micro_batches) != 1 or len(batch.calls) != 1:
        return []
    return [each for each in step.weights if not each.candidate.stale]


def _weight_gradients(step: StepComparison, batch: MicroBatch) -> dict[str, Tensor]:
    """By the reference's names, those that one site may have made."""
    trace = step.runs.candidate
    own = [each for each in made_by(step, batch) if len(each.candidate.names) == 1]
    gradients = {each.reference.name: _unscaled(each.candidate.gradient, trace.scale) for each in own}
    return {name: gradient for name, gradient in gradients.items() if gradient is not None}


def _precision(step: StepComparison, device_type: str) -> Precision:
    regions = [call.autocast for call in step.tops[0].candidate.walk() if call.autocast is not None]
    autocast = Autocast(device_type, measures.coarsest(regions)) if regions else None
    floats = [each for each in step.weights if all(value.is_float for value in each.values)]
    dtypes = {id(taped(each.reference).tensor): measures.coarsest(v.dtype for v in each.values) for each in floats}
    return Precision(main_dtype(step.runs.candidate), autocast, dtypes)
