"""A model that is compared with itself always passes. `model.bfloat16()` casts in place, so this happens easily."""

from collections.abc import Hashable

from gradproof import _torch
from gradproof._compare.exact import faults
from gradproof._compare.exact.models import RecordedModel
from gradproof._compare.roles import Both
from gradproof._report import Finding, Kind
from gradproof._shadow.calls import TapedCall


def warning(models: Both[RecordedModel]) -> Finding | None:
    """If both have the same memory for their weights and run the same code."""
    memory = models.map(
        lambda model: {
            each.ref.buffer.key for each in model.tensors[len(model.arguments) :] if each.ref and not each.buffer
        }
    )
    is_one_object = models.reference.subject.function == models.candidate.subject.function
    if not is_one_object and not (memory.reference and memory.reference == memory.candidate and _run_alike(models)):
        return None
    return Finding(
        kind=Kind.UNWANTED_TIE,
        message="The reference and the candidate are the same model, with the same weights in memory, so it was "
        "compared with itself. .to() and .bfloat16() change a module in place: use copy.deepcopy(model) for one side.",
    )


def _run_alike(models: Both[RecordedModel]) -> bool:
    """Compiled and checkpointed code is recorded as its plain form, but does not run as that."""
    is_special = models.map(
        lambda model: (model.tape.compiled or any(call.compiled for call in model.root.walk()), model.tape.reentrant)
    )
    return is_special.reference == is_special.candidate and _code(models.reference) == _code(models.candidate)


def _code(model: RecordedModel) -> list[Hashable]:
    """Each operator, with the class or the function whose own code ran it."""
    owners = {
        call.site: model.subject.function if call.module is None else type(_torch.unwrapped(call.module))
        for call in model.root.walk()
        if isinstance(call, TapedCall)
    }
    return [
        (owners.get(op.place.site), faults.gist(op), tuple(ref.dtype for ref in op.results)) for op in model.tape.ops()
    ]
