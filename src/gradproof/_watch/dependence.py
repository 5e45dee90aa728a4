"""Whether a forward's output depends on something that it should not, and in which module that begins.

Two reruns differ in one thing: some rows, some positions, or the seed. What should not notice must then be equal.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._numerics.tolerances import training as rules
from gradproof._run import frames
from gradproof._run.frames import Line
from gradproof._watch.events import Forward, tensors_in
from gradproof._watch.rerun import CannotRerunError, rerun


@dataclass(frozen=True)
class Change:
    """How the second rerun differs from the first.

    Attributes:
        inputs: Its args and kwargs.
        size: The length of the axis along which they differ, and `kept` the places on it where they do not.
        is_output: Picks the tensors that count as the result, among all that modules return. The last one is taken.
    """

    other_seed: bool = False
    inputs: tuple[Any, Any] | None = None
    size: int = 0
    kept: slice = field(default_factory=lambda: slice(None))
    is_output: Callable[[Tensor], bool] = lambda tensor: True

    def unchanged_part(self, tensor: Tensor) -> Tensor | None:
        """What should be equal in both reruns. No axis is known for sure, so it cuts all of the right length."""
        if not _torch.is_dense(tensor) or not tensor.is_floating_point() or not tensor.numel():
            return None
        if self.other_seed:
            return tensor.clone()
        index = tuple(self.kept if length == self.size else slice(None) for length in tensor.shape)
        return tensor[index].clone() if self.size in tensor.shape else None


class Effect(NamedTuple):
    """The result of both reruns, or None if no tensor counts as one, and whether its unchanged part differs."""

    first: Tensor | None
    second: Tensor | None
    leaks: bool


def effect(forward: Forward, change: Change) -> Effect:
    """Raises `CannotRerunError`."""
    first, second = (_results(forward, change, varied) for varied in (False, True))
    leaks = _any_differ(list(map(change.unchanged_part, first)), list(map(change.unchanged_part, second)), forward)
    return Effect(first[0], second[0], leaks) if first and second else Effect(None, None, False)


def _results(forward: Forward, change: Change, varied: bool) -> list[Tensor]:
    """Those of the model, or else of the last module that has any: a model may return only its loss."""
    last: list[Tensor] = []

    def around(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        parts = result[:1] if isinstance(result, tuple) and isinstance(module, nn.RNNBase) else result
        found = [each for each in tensors_in(parts) if _torch.is_dense(each) and each.is_floating_point()]
        last[:] = list(filter(change.is_output, found)) or last
        return result

    _run(forward, change, varied, around)
    return last if change.other_seed else last[:1]


def _run(forward: Forward, change: Change, varied: bool, around: _torch.Around) -> None:
    seed = int(varied and change.other_seed)
    rerun(forward, inputs=change.inputs if varied else None, seed=seed, in_eval=not change.other_seed, around=around)


def differs(first: Tensor | None, second: Tensor | None, forward: Forward) -> bool:
    """Whether two tensors are further apart than rounding explains."""
    if first is None or second is None or first.shape != second.shape:
        return False
    dtypes = [first.dtype, *forward.autocast.values(), *(each.dtype for each in forward.module.parameters())]
    eps = measures.eps(measures.coarsest(dtype for dtype in dtypes if dtype.is_floating_point))
    first, second = measures.finite(first), measures.finite(second)
    return measures.distance(first, second) > rules.leak(eps) * measures.norm(first)


class _Call(NamedTuple):
    module: nn.Module
    parent: nn.Module | None
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    keeps_state: bool


class Culprit(NamedTuple):
    """A module, if one can be named, and whether its call changed a tensor of its own, such as a running mean."""

    module: nn.Module | None = None
    keeps_state: bool = False


def locate(forward: Forward, change: Change) -> Culprit:
    """The first module to return something that should not have changed. If it was given that, its caller."""
    try:
        calls, varied = _calls(forward, change, False), _calls(forward, change, True)
    except CannotRerunError:
        return Culprit()
    for first, second in zip(calls, varied, strict=False):
        took_other_branch = first.module is not second.module
        if took_other_branch or _any_differ(first.outputs, second.outputs, forward):
            was_given = took_other_branch or _any_differ(first.inputs, second.inputs, forward)
            module = first.parent if was_given else first.module
            return Culprit(module, any(call.keeps_state for call in calls if call.module is module))
    return Culprit()


def _any_differ(first: list[Tensor | None], second: list[Tensor | None], forward: Forward) -> bool:
    return any(differs(*pair, forward) for pair in zip(first, second, strict=False))


def _state(module: nn.Module) -> list[tuple[int, int]]:
    """Changes when a buffer is written to, or a tensor attribute that was there is replaced."""
    values = [*module.buffers(recurse=False), *_torch.plain_attributes(module).values()]
    return [
        (id(each), _torch.version(each)) for each in values if isinstance(each, Tensor) and each.is_floating_point()
    ]


def _calls(forward: Forward, change: Change, varied: bool) -> list[_Call]:
    """In the order in which they return."""
    calls: list[_Call] = []
    running: list[nn.Module] = []

    def around(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inputs = list(map(change.unchanged_part, tensors_in((args, kwargs))))
        state = _state(module)
        running.append(module)
        try:
            result = call(*args, **kwargs)
        finally:
            running.pop()
        outputs = list(map(change.unchanged_part, tensors_in(result)))
        calls.append(_Call(module, running[-1] if running else None, inputs, outputs, _state(module) != state))
        return result

    _run(forward, change, varied, around)
    return calls


def own_code(module: nn.Module | None) -> Line | None:
    """The `forward` of a module, if the user wrote it."""
    line = None if module is None else frames.definition(type(module).forward)
    return line if line is not None and frames.is_own(line.file) else None
