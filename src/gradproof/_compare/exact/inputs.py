"""Gives two models the same inputs, each in its own dtype, and the same gradients to start their backwards from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._compare.exact import first_call, sparse_state
from gradproof._compare.exact.compared_subject import ComparedSubject
from gradproof._compare.exact.models import main_weight
from gradproof._compare.roles import Both, Role, for_both
from gradproof._numerics import measures, placement
from gradproof._numerics.tolerances.masks import MILD_MASK_LEVEL
from gradproof._run import tree, user_code
from gradproof._run.guard import Guard
from gradproof._run.outputs import float_outputs
from gradproof._run.subject import Subject

_FLOAT16_SCALE = 1 / 64
"""A gradient of size 1 at every output may overflow float16 by itself."""

Part = tuple[Subject, str]
"""A whole model, and the call site within it that is being compared."""


class Task(NamedTuple):
    """What to compare: two functions, and what to call them with.

    Attributes:
        within: Set if they are parts of models.
        real_positions: Set to leave padded positions out. It is True at the others, for each row of the batch.
        returned_writes: Set to start the backward from these written arguments, and not from the outputs.
        constants: The inputs that are left without a gradient. The others get one, even if they require none.
    """

    functions: Both[Callable[..., Any]]
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    seed: int
    loss: Callable[[Any], Any] | None = None
    within: Both[Part | None] = Both(None, None)
    real_positions: Tensor | None = None
    returned_writes: tuple[str, ...] = ()
    constants: frozenset[str] = frozenset()


def subjects(task: Task, guard: Guard) -> Both[ComparedSubject]:
    """Both models, ready to be recorded."""
    added = {id(tensor) for tensor in added_gradients(task).values()}

    def make(role: Role) -> ComparedSubject:
        function = task.functions[role]
        args, kwargs = _adapted(task.inputs, function, task.functions[role.other], added)
        if task.within[role] is not None:
            guard.keep(function)  # this need not be the guard that knows the whole model
        subject = ComparedSubject(function, args, kwargs, guard, task.seed, loss=task.loss, within=task.within[role])
        subject.role, subject.real_positions = f"The {role}", task.real_positions
        subject.returned_writes = task.returned_writes
        return subject

    both = for_both(make)
    _share_cotangents(both)
    return both


def _adapted(inputs: Any, model: Any, other: Any, added: set[int]) -> Any:
    """A copy of the inputs for one model. Those in the other model's dtype, or on its device, follow this one."""
    mine, theirs = main_weight(model), main_weight(other)

    def adapt(tensor: Tensor) -> Tensor:
        result = tensor.detach().clone()
        if mine is not None and theirs is not None:
            if tensor.dtype == theirs.dtype != mine.dtype:
                result = measures.cast(placement.moved(result), mine.dtype)  # either device may lack float64
            result = result.to(mine.device if tensor.device == theirs.device else tensor.device)
        return result.requires_grad_(tensor.requires_grad or id(tensor) in added)

    return tree.snapshot(inputs, adapt)


def added_gradients(task: Task) -> dict[str, Tensor]:
    """The inputs that get a gradient which the user did not ask for, by name."""
    args, kwargs = task.inputs
    named = tree.argument_tensors(args, kwargs) if torch.is_grad_enabled() else []
    return {
        name: tensor
        for name, tensor in named
        if name not in task.constants and not tensor.requires_grad and _holds_values(tensor)
    }


def without_added_gradients(task: Task) -> Task:
    """The task on its inputs as they were given."""
    return task._replace(constants=task.constants.union(added_gradients(task)))


def _holds_values(tensor: Tensor) -> bool:
    """Whether it is real data, whose gradient means something. An additive mask is not."""
    return measures.is_float(tensor.dtype) and _torch.is_dense(tensor) and measures.peak(tensor) < -MILD_MASK_LEVEL


def _share_cotangents(subjects: Both[ComparedSubject]) -> None:
    """Choose the outputs that both models have, and one incoming gradient for each."""
    outputs = subjects.map(_outputs)
    names = _shared_outputs(outputs)
    shared = [Both(outputs.reference[ours], outputs.candidate[theirs]) for ours, theirs in names]
    cotangents = [_cotangent(both, subjects.reference) for both in shared]
    for role, subject in zip(Role, subjects, strict=True):
        subject.selection = [name[role] for name in names]
        likes = [outputs[role][name] for name in subject.selection]
        # First the device and then the dtype, since the cotangent's own device may lack float64.
        subject.cotangents = [each.to(like.device).to(like.dtype) for each, like in zip(cotangents, likes, strict=True)]


def _outputs(subject: ComparedSubject) -> dict[str, Tensor]:
    """Make the first run, and leave what it showed with the subject."""
    subject.reset()
    before = sparse_state.copies(subject.state(subject.args, subject.kwargs))
    try:
        result, subject.first = first_call.call(subject)
    except user_code.SubjectError as error:
        if not _torch.is_in_place_on_leaf(error):
            raise
        subject.copy_arguments = True
        result, subject.first = first_call.call(subject)
    subject.sparse = sparse_state.SparseState(before, sparse_state.copies(subject.state(subject.args, subject.kwargs)))
    return {name: output.detach() for name, output in float_outputs(result)}


def _shared_outputs(outputs: Both[dict[str, Tensor]]) -> list[Both[str]]:
    """Outputs of one name, or else of one shape."""
    spare = [name for name in outputs.reference if name not in outputs.candidate]
    found = []
    for name, output in outputs.candidate.items():
        options = [name] if name in outputs.reference else spare
        ours = next((option for option in options if _are_alike(outputs.reference[option], output)), None)
        if ours is not None:
            spare = [other for other in spare if other != ours]
            found.append(Both(ours, name))
    return found


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.is_complex() == b.is_complex()


def _cotangent(outputs: Both[Tensor], reference: Subject) -> Tensor:
    """1 for a loss, or else random values that every dtype holds exactly. 0 wherever either output is infinite."""
    output, is_loss = outputs.candidate, reference.loss is not None
    values = torch.ones_like(output) if is_loss else measures.random_signed_sizes(output, reference.generator)
    values = measures.real(values).bfloat16().float()
    if output.is_complex():
        values = torch.view_as_complex(values)
    if not is_loss and any(each.dtype == torch.float16 for each in outputs):
        values = values * _FLOAT16_SCALE
    finite = outputs.map(lambda each: (each.float() if each.itemsize == 1 else each).isfinite())  # float8 has no test
    return torch.where(finite.candidate & finite.reference.to(output.device), values, 0)
