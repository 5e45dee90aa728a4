"""A live reference as the code for traces sees it, and a trace as the comparison of live models sees it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradproof._compare.sides import Side
from gradproof._compare.stored import Seen, Stored
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import layout, sites, tree
from gradproof._run.model import DTYPES, Call, Described, MicroBatch, Port, Step, Value, Weight
from gradproof._shadow import calls
from gradproof._traces.judge.pairing import Link, Pair
from gradproof._traces.judge.scene import Scene
from gradproof._traces.store import codec


def arguments(batch: MicroBatch, like: Tensor | None, dtype: torch.dtype) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the model was called with. Tensors of the traced model's `dtype` take that of `like`."""

    def tensor(name: str) -> Tensor:
        if name not in batch.batch:
            raise GradproofError(
                f"The trace does not hold the model's {name}. Record the reference too, and diff the traces."
            )
        value = batch.batch[name].value.tensor()
        if like is not None:
            value = (measures.cast(value, like.dtype) if value.dtype == dtype else value).to(like.device)
        return value.requires_grad_(batch.batch[name].tracked and measures.is_float(value.dtype))

    built = layout.build(batch.given, tensor)
    if not (isinstance(built, tuple) and [type(part) for part in built] == [tuple, dict]):
        raise GradproofError(
            "The trace does not hold the model's arguments. Record the reference too, and diff the traces."
        )
    for name, part in [*tree.walk(built[0], "args"), *tree.walk(built[1], "kwargs")]:
        _require_recorded(name, part)
    return built


def _require_recorded(name: str, part: Any) -> None:
    if isinstance(part, layout.Unrecorded):
        raise GradproofError(
            f"The model's {name} was a {part.type}, which a trace does not hold, so the reference cannot be run on it. "
            "Record the reference too, and diff the traces."
        )


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers under all their names."""
    return dict(sites.named_tensors("", model))


def as_step(side: Side, model: nn.Module, number: int) -> Step:
    """A recording of the reference. A value stands in for its own gradient, only to show that it gets one."""
    step = Step(number)

    def ports(found: dict[str, calls.Port]) -> dict[str, Port]:
        result = {}
        for name, (mark, edge) in found.items():
            assert mark.native is not None
            value = _value(mark.native)
            reached = edge is not None and edge.number in edge.node.grad_outputs
            result[name] = Port(value, edge is not None, value if reached else None)
        return result

    def convert(call: calls.Call) -> Call:
        if call.module is not None:
            settings = {key: codec.strict(value) for key, value in sites.settings(call.module).items()}
            step.modules.setdefault(call.path, Described(call.type, settings))
        return Call(
            call.site, ports(call.inputs), ports(call.outputs), [convert(child) for child in call.children], given=()
        )

    root = convert(side.root)
    step.micro_batches.append(MicroBatch(root.inputs, calls=[root]))
    names = sites.names_by_tensor({"": model})
    step.weights = [
        Weight(each, _value(t), not isinstance(t, nn.Parameter), t.requires_grad) for t, each in names.items()
    ]
    reached = {
        id(leaf.tensor)
        for leaf, g in zip(side.recording.leaves, side.recording.native.gradients, strict=True)
        if g is not None and measures.norm(g)
    }
    for tensor, weight in zip(names, step.weights, strict=True):
        weight.gradient = weight.value if id(tensor) in reached else None
    return step


def _value(tensor: Tensor) -> Value:
    load: Callable[[], Tensor] = functools.partial(Tensor.detach, tensor)
    return Value.of(load)


def main_dtype(step: Step) -> torch.dtype:
    """The dtype that most of a traced model's values have."""
    sizes: dict[str, int] = {}
    values = [weight.value for weight in step.weights if not weight.buffer]
    for value in values or [port.value for batch in step.micro_batches for port in batch.batch.values()]:
        if value.is_float:
            sizes[value.dtype] = sizes.get(value.dtype, 0) + value.count
    return DTYPES[max(sizes, key=sizes.__getitem__, default="float32")].to_real()


def as_stored(scene: Scene, pairs: list[Pair], model: nn.Module, device: str, own_gradients: bool) -> Stored:
    """The candidate's values at some pairs. With `own_gradients`, the weights' gradients are this call's alone."""
    scale, stored = scene.steps[1].scale, Stored(dtype=main_dtype(scene.steps[1]))

    def gradient(value: Value | None) -> Tensor | None:
        return (
            None
            if value is None or not value.whole
            else measures.wide(value.tensor()) / scale
            if scale != 1
            else value.tensor()
        )

    def seen(pair: Pair, link: Link, given: bool) -> Seen:
        port, value = link.candidate, link.candidate.value.tensor()
        reached = any(output.gradient for output in pair.candidate.outputs.values())
        silent = given and reached and port.tracked and not port.mixed and port.gradient is None
        # One of several outputs may be used inside as well, and reentrant checkpointing hides that part.
        partial = not given and len(pair.outputs) > 1 and pair.hides
        unknown = partial or (given and port.mixed)
        return Seen(value, torch.zeros_like(value) if silent else None if unknown else gradient(port.gradient))

    for pair in pairs:
        names = {port: name for name, port in (pair.reference.inputs | pair.reference.outputs).items()}
        links = [(link, True) for link in pair.inputs] + [(link, False) for link in pair.outputs]
        stored.calls[pair.reference.site] = {names[link.reference]: seen(pair, link, given) for link, given in links}
    regions = [DTYPES[call.autocast] for call in scene.tops[0].candidate.walk() if call.autocast]
    stored.autocast = (device, max(regions, key=measures.eps)) if regions else None
    tensors = tensors_of(model)
    for a, b in scene.couples:
        if a.value.is_float and b.value.is_float:
            stored.dtypes[id(tensors[a.name])] = max(DTYPES[a.value.dtype], DTYPES[b.value.dtype], key=measures.eps)
        if own_gradients and not b.stale and len(b.names) == 1 and (found := gradient(b.gradient)) is not None:
            stored.gradients[a.name] = found
    return stored
