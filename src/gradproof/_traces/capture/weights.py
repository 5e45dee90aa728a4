"""The parameters and buffers of a recorded step, with their gradients and the optimizer's settings."""

import functools
import math
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._run import sites, sketch
from gradproof._run.model import Description, Run, Weight
from gradproof._run.sites import names_by_tensor
from gradproof._run.staging import Staged, Staging
from gradproof._run.values import Value
from gradproof._traces.capture.scope import Scope

_NOT_SETTINGS = {"params", "foreach", "fused", "capturable", "differentiable"}
"""Keys of a parameter group that do not change what the optimizer computes."""

SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_MOST_SPARSE_ELEMENTS = 2**26

_MEASURED_WEIGHTS, _MEASURED_ELEMENTS = 4, 2**16
"""So much of each group's state is measured. A state that was not loaded is missing throughout."""

_LARGEST_SIZE = torch.finfo(torch.float32).max


class WeightWatcher:
    """Fills in `step.weights` and `step.groups`. What needs a tensor's values follows when the `results` come."""

    def __init__(self, scope: Scope, step: Run, store: Callable[..., Value | None], results: Staging) -> None:
        self._scope, self._step, self._store, self._results = scope, step, store, results
        self._weights: dict[Tensor, Weight] = {}
        self._roots: set[str] = set()
        self._lazy = False
        self._states: dict[Tensor, dict[str, float]] = {}

    def find(self) -> None:
        """Store the weights that have not been met yet."""
        if self._roots == self._scope.sites.roots.keys() and not self._lazy:
            return
        self._roots, self._lazy = set(self._scope.sites.roots), False
        known = {weight.name for weight in self._step.weights} | {*self._step.unrecorded, *self._step.excluded_weights}
        for tensor, each in names_by_tensor(self._scope.sites.roots).items():
            if nn.parameter.is_lazy(tensor):
                self._lazy = True
            elif each[0] not in known and self._wanted(each):
                self._add(tensor, each)
            elif each[0] not in known:
                self._step.excluded_weights.append(each[0])

    def before_backward(self) -> None:
        """The step's first backward begins."""
        for tensor, weight in self._with_gradients():
            assert tensor.grad is not None
            self._when_read(_torch.local(tensor.grad).any(), functools.partial(_set_stale, weight))

    def after_backward(self, final: bool) -> None:
        """Another backward may follow, so a sketch will do, unless no optimizer is to come."""
        for tensor, weight in self._with_gradients():
            if weight.group is not None:  # its optimizer has stepped, so this gradient is a by-product
                continue
            weight.trainable = True
            if final:
                weight.gradient = weight.applied = self._store(tensor.grad)
            else:
                weight.gradient = self._store(tensor.grad, False)

    def measure_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep enough of an optimizer's state to tell whether a resumed run has loaded it."""
        for group in optimizer.param_groups:
            trained = [tensor for tensor in group["params"] if tensor.requires_grad]
            for tensor in trained[:: max(1, math.ceil(len(trained) / _MEASURED_WEIGHTS))]:
                sizes = self._states[tensor] = {}
                for key, part in optimizer.state.get(tensor, {}).items():
                    if (size := _size(part)) is not None:
                        self._when_read(size, functools.partial(_set_size, sizes, str(key)))

    def undo_update(self, groups: int) -> None:
        """Forget the optimizer's groups from this number on, since their step raised."""
        del self._step.groups[groups:]
        for weight in self._step.weights:
            if weight.group is not None and weight.group >= groups:
                weight.group = weight.applied = weight.gradient = None

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Store an optimizer's settings, and the gradients that it is about to get."""
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
        for group in optimizer.param_groups:
            self._step.groups.append(self._describe_group(optimizer, group))
            for tensor in group["params"]:
                if (weight := self._weights.get(tensor)) is None:
                    self._note_parameter_outside_model(tensor)
                else:
                    weight.group, weight.optimizer_state = len(self._step.groups) - 1, self._states.get(tensor)
                    if tensor.grad is not None:
                        self._store_applied_gradient(tensor, weight, 1.0 if scale is None else scale)

    def finish(self) -> None:
        """Store the weights as the step leaves them."""
        # Found again by name, since a buffer may have been replaced.
        now = {names[0]: tensor for tensor, names in names_by_tensor(self._scope.sites.roots).items()}
        for tensor, weight in self._weights.items():
            tensor = now.get(weight.name, tensor)
            if list(tensor.shape) == weight.value.full_shape:
                weight.after = self._store(tensor)
            if weight.applied is weight.gradient and weight.group is None:
                weight.applied_scale = self._step.scale
        for tensor, weight in self._with_gradients():
            if weight.applied is None and weight.gradient is not None:
                self._store_applied_gradient(tensor, weight, self._step.scale)

    def _add(self, tensor: Tensor, names: list[str]) -> None:
        value = None if is_huge_when_dense(tensor) else self._store(tensor)
        if value is None:
            self._step.unrecorded.append(names[0])
            return
        self._weights[tensor] = Weight(names, value, not isinstance(tensor, nn.Parameter), tensor.requires_grad)
        self._step.weights.append(self._weights[tensor])

    def _note_parameter_outside_model(self, tensor: Tensor) -> None:
        text = "The optimizer also trains tensors outside the model, which were not recorded."
        records_all = self._scope.include is None and not self._scope.exclude
        if records_all and text not in self._step.notes and _torch.is_dense(tensor):
            self._step.notes.append(text)

    def _describe_group(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Description:
        """A setting may be a tensor on the device, as `lr` is for a step that is compiled or captured."""
        keys = [key for key in optimizer.defaults if key in group and key not in _NOT_SETTINGS]
        settings = {key: self._staged_setting(group[key]) for key in keys}
        description = Description(type(optimizer).__name__)
        self._results.then(lambda: description.settings.update(plain(settings)))
        return description

    def _staged_setting(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._staged_setting(part) for part in value]
        if isinstance(value, Tensor) and value.numel() == 1:
            return self._results.keep_number(value) if _torch.is_dense(value) else float(value)
        return value

    def _store_applied_gradient(self, tensor: Tensor, weight: Weight, scale: Tensor | float) -> None:
        weight.applied = self._store(tensor.grad)
        self._when_read(scale, functools.partial(_settle_applied, weight, weight.applied, self._step.scale))

    def _when_read(self, number: Tensor | float, use: Callable[[float], None]) -> None:
        """Hand a number to `use` when the results have come, among which it is if it lies in a tensor."""
        if isinstance(number, Tensor) and _torch.is_dense(number):
            staged = self._results.keep_number(number)
            self._results.then(lambda: use(float(staged.array)))
        else:
            self._results.then(functools.partial(use, float(number)))

    def _with_gradients(self) -> list[tuple[Tensor, Weight]]:
        return [
            (tensor, weight)
            for tensor, weight in self._weights.items()
            if not weight.buffer and tensor.grad is not None and list(tensor.grad.shape) == weight.value.full_shape
        ]

    def _wanted(self, names: list[str]) -> bool:
        """A weight is included with any module around it, and excluded with the one that holds it."""
        scope = self._scope
        owners = [name.rpartition(".")[0] for name in names]
        around = [".".join(name.split(".")[:length]) for name in names for length in range(name.count(".") + 2)]
        if scope.include is not None and not any(scope.sites.matches(path, scope.include) for path in around):
            return False
        named = any(fnmatchcase(name, glob) for name in names for glob in scope.exclude)
        return not (named or any(scope.sites.matches(owner, scope.exclude) for owner in owners))


def is_huge_when_dense(tensor: Tensor) -> bool:
    """A trace holds a sparse tensor as a dense one, which for a graph's adjacency matrix may not fit in memory."""
    return tensor.layout in SPARSE_LAYOUTS and tensor.numel() > _MOST_SPARSE_ELEMENTS


def _size(part: Any) -> Tensor | float | None:
    """Of one entry of an optimizer's state: a count as it is, and a tensor's mean magnitude at its start."""
    if isinstance(part, Tensor) and _torch.is_dense(local := _torch.local(part)) and local.numel():
        return sketch.packed(local).view(-1)[:_MEASURED_ELEMENTS].float().abs().mean()
    return abs(part) if isinstance(part, int | float) and abs(part) < _LARGEST_SIZE else None


def _set_size(sizes: dict[str, float], key: str, size: float) -> None:
    if size < _LARGEST_SIZE:
        sizes[key] = size


def _set_stale(weight: Weight, any_nonzero: float) -> None:
    weight.stale = bool(any_nonzero)


def _settle_applied(weight: Weight, applied: Value | None, backward_scale: float, scale: float) -> None:
    """The gradient that the optimizer got, times `scale`, may also serve as the one that the backward left."""
    weight.applied_scale = scale
    if applied is None:
        return
    if weight.gradient is None:  # no backward was seen, so this stands in for it unless it has been unscaled
        weight.gradient = applied if scale == backward_scale else None
    elif weight.gradient.digest == applied.digest:  # nothing was clipped, and this one is kept whole
        weight.gradient = applied


def plain(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that JSON can hold. A path tells about the machine, and is left out."""

    def simple(value: Any) -> Any:
        if isinstance(value, tuple | list):
            parts = [simple(part) for part in value]
            return parts if len(parts) <= 16 and ... not in parts else ...
        if isinstance(value, Staged):
            return float(value.array)
        if isinstance(value, Tensor):
            return float(value) if value.numel() == 1 else ...
        if isinstance(value, str):
            return str(value) if len(value) <= 100 and os.sep not in value else ...
        return value if value is None or isinstance(value, bool | int | float) else ...

    return {key: sites.as_json(found) for key, value in settings.items() if (found := simple(value)) is not ...}
