"""Code that is wrong only the first time that it runs, as an autotuner whose trial runs leave a trace.

A model's first call comes before its recording, so the shadow never sees it. It is compared with later calls instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._compare.exact import plain_values
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.roles import Role
from gradproof._numerics import measures
from gradproof._numerics.tolerances.gradients import outputs_differ
from gradproof._report import Finding, Kind
from gradproof._run import progress, tree
from gradproof._run.subject import Subject
from gradproof._shadow import products, room

_ADVICE = "Look for an autotuner that does not restore what its trial runs write, or a buffer that starts uncleared."


class PlainCall(NamedTuple):
    """What an unrecorded call showed.

    Attributes:
        values: By name, what it returned, tensors and plain values alike.
        sizes: The norm of each site's outputs, in the order in which the sites returned.
        generator: The state in which it left torch's generator.
    """

    values: dict[str, Any]
    sizes: dict[str, float]
    generator: Tensor


def call(subject: Subject) -> tuple[Any, PlainCall]:
    """Run a model's forward from its start. Also returns its result."""
    sizes: dict[str, float] = {}
    meter = room.Meter()

    def measure(site: str, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        if not _torch.in_transform():
            with _torch.unobserved():
                outputs = [each.detach() for _, each in tree.tensors(result) if _is_float(each)]
                sizes[site] = measures.total(map(measures.norm, outputs))
                meter.add(outputs, subject.sites.stack)
                progress.reach(subject.sites.stack)
        return result

    subject.reset()
    with _torch.eager(), products.widening(), subject.followed(measure):
        result, values = plain_values.of_run(subject)
    return result, PlainCall(values, sizes, torch.get_rng_state())


def finding(model: RecordedModel, first: PlainCall, role: Role) -> Finding | None:
    """If the first call gave another output than later ones, which agree among themselves."""
    eps = measures.eps(measures.coarsest([model.precision, model.recording.lowest_dtype]))
    recorded = {name: port.value.tensor() for name, port in model.root.outputs.items() if name in first.values}
    suspects = [name for name, value in first.values.items() if _is_float(value)]
    suspects = [name for name in suspects if _differ(first.values[name], recorded.get(name), eps)]
    if not suspects:
        return None
    second = call(model.subject)[1]  # the recording may have got other random draws, and lacks numbers and arrays
    name = next((name for name in suspects if _differ(first.values[name], second.values.get(name), eps)), None)
    # A first call may draw a fixed table once, which shifts all later draws.
    if name is None or name not in second.values or not torch.equal(first.generator, second.generator):
        return None
    got, expected = first.values[name], second.values[name]
    if _differ(expected, call(model.subject)[1].values.get(name), eps):
        return None
    site = _parting_site(first, second, eps)
    return Finding(
        kind=Kind.NOT_REPEATABLE,
        message=f"The {role}'s first call gives another {name} than later calls on the same inputs do. {_ADVICE}",
        site=model.root.site if site is None else site,
        names=(name,),
        phase="forward",
        evidence={"tensor": name, **(measures.worst_element(got, expected) if got.shape == expected.shape else {})},
    )


def was_like_recording(model: RecordedModel, first: PlainCall) -> bool:
    """Whether the first call gave the very tensors that the recording did. With no float among them it cannot tell."""
    ports = model.root.outputs
    floats = {name: value for name, value in first.values.items() if _is_float(value)}
    return bool(floats) and all(
        name in ports and not measures.distance(value, ports[name].value.tensor()) for name, value in floats.items()
    )


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and _torch.is_dense(value) and measures.is_float(value.dtype) and value.numel() > 0


def _differ(got: Any, expected: Any, eps: float) -> bool:
    if not (_is_float(got) and _is_float(expected)):
        return True
    distance = measures.distance(got, expected)
    return bool(distance) and outputs_differ(distance, measures.norm(measures.finite(measures.wide(expected))), eps)


def _parting_site(first: PlainCall, second: PlainCall, eps: float) -> str | None:
    """The first to return outputs of another size."""
    for site, size in second.sizes.items():
        if outputs_differ(abs(first.sizes.get(site, size) - size), size, eps):
            return site
    return None
