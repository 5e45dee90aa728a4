"""A row's output depends on no other row, and a position's prediction not on the token that it predicts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._report import Kind
from gradproof._run import tree
from gradproof._watch import dependence
from gradproof._watch.dependence import Change
from gradproof._watch.events import Forward
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law, NextToken
from gradproof._watch.rerun import CannotRerunError

_STEP = 1
"""The step whose forwards are run again. In step 0 lazy layers and compiled code are still being made."""

_MOST_FORWARDS = 6


class RowsAndPositionsStayApart(Law):
    """The reruns are in eval mode, so batch norm and what else mixes rows only in training is left alone."""

    title = "no row sees another, and no position its own label"
    untested = "No model had a batch of several rows among its inputs and outputs."

    def start(self) -> None:
        self._forwards: dict[int, Forward] = {}

    def after_forward(self, forward: Forward) -> None:
        if self.clock.step == _STEP and forward.builds_graph and len(self._forwards) < _MOST_FORWARDS:
            self._forwards.setdefault(id(forward.module), forward)

    def end_step(self) -> None:
        forwards, self._forwards = list(self._forwards.values()), {}
        for forward in forwards:
            try:
                self._test_rows(forward, forwards[0])
                if self.run.next_token is not None:
                    self._test_future(forward, self.run.next_token)
            except CannotRerunError as reason:
                self.untested = f"It was not tested, since {reason}."

    def _test_rows(self, forward: Forward, first: Forward) -> None:
        change = _other_rows(forward, axis=0)
        if change is None or (
            forward is not first and change.size not in (each.shape[0] for each in first.inputs if each.ndim)
        ):
            return
        effect = dependence.effect(forward, change)
        self.tested = self.tested or effect.first is not None
        if not effect.leaks or self._has_rows_on_second_axis(forward, effect.first):
            return
        module, keeps_state = dependence.locate(forward, change)
        if module is not None and (keeps_state or _torch.is_batch_norm(module)):  # statistics of the batch are meant
            return
        if getattr(module, "batch_first", True):
            advice = "Unless that is meant, check the dims of its views, softmaxes and means."
        else:
            advice = "It has batch_first=False, so it takes dim 0 for the sequence. Pass batch_first=True."
        self._tell(
            Kind.MIXES_ROWS,
            lambda name: f"The output for one row of the batch depends on the other rows, first in {name}. {advice}",
            forward,
            module,
        )

    def _has_rows_on_second_axis(self, forward: Forward, output: Tensor | None) -> bool:
        """Whether dim 0 is the sequence. Along dim 1 the model must then treat each index alone, and all alike."""
        labels = self.run.next_token
        if labels is not None and any(each.shape[:2] == labels.ids.shape for each in forward.inputs):
            return labels.axis == 0
        change = _other_rows(forward, axis=1)
        if change is None or output is None or change.size not in output.shape[:2]:
            return False
        effect = dependence.effect(forward, change)
        if effect.second is None or effect.leaks:
            return False
        axis = 1 if effect.second.shape[1:2] == (change.size,) else 0
        return not dependence.differs(effect.second.select(axis, 0), effect.second.select(axis, 1), forward)

    def _test_future(self, forward: Forward, labels: NextToken) -> None:
        ids = next((each for each in forward.inputs if each.shape == labels.ids.shape and each.equal(labels.ids)), None)
        # A prompt may be read in both directions, so the cut lies after the first position whose label counts.
        counted = labels.counted.movedim(labels.axis, 0)[:-1]
        places = counted.any(1).nonzero().flatten()
        if ids is None or not len(places):
            return
        place = int(places[len(places) // 2])
        change = _other_future(forward, ids, labels.axis, place)
        effect = dependence.effect(forward, change)
        if effect.first is None or effect.second is None:
            return
        self.tested = True
        first, second = (each.select(labels.axis, place)[counted[place]] for each in (effect.first, effect.second))
        if dependence.differs(first, second, forward):
            self._tell(
                Kind.SEES_FUTURE,
                lambda name: (
                    f"The prediction at position {place} depends on the token that it is to predict, first in {name}, "
                    "so the loss falls while nothing is learned. Check the causal mask and any convolution's padding."
                ),
                forward,
                dependence.locate(forward, change).module,
            )

    def _tell(self, kind: Kind, message: Callable[[str], str], forward: Forward, module: nn.Module | None) -> None:
        site = (None if module is None else self.run.registry.site(module)) or forward.site
        line = dependence.own_code(module) or forward.line
        self.tell(Problem(kind=kind, message=message, line=line, phase="forward", certain=False, sites=[site]))


def _other_rows(forward: Forward, axis: int) -> Change | None:
    """Each even row becomes a copy of the next, in all inputs alike, so that they stay valid."""
    tensors = [each for each in forward.inputs if each.ndim]
    if not tensors or tensors[0].ndim <= max(axis, 0) or (size := tensors[0].shape[axis]) < 2:
        return None
    if not all(_torch.is_dense(each) and _is_row_or_shared(each, tensors[0], axis) for each in tensors):
        return None
    source = (torch.arange(size) | 1).clamp(max=size - 1)

    def copy_rows(tensor: Tensor) -> Tensor:
        is_batch = tensor.ndim > axis and tensor.shape[axis] == size
        return tensor.detach().index_select(axis, source.to(tensor.device)) if is_batch else tensor

    def is_output(tensor: Tensor) -> bool:
        return size in tensor.shape[: axis + 1] and (axis == 0 or tensor.ndim > 2 or tensor.shape[0] != len(tensors[0]))

    inputs = tree.replace((forward.args, forward.kwargs), copy_rows)
    return Change(inputs=inputs, size=size, kept=slice(1, None, 2), is_output=is_output)


def _is_row_or_shared(tensor: Tensor, first: Tensor, axis: int) -> bool:
    """Not so for what links the rows of a graph: its edges, or a square matrix."""
    size = first.shape[axis]
    if tensor.shape == (size, size):
        return tensor.shape == first.shape
    return (
        size in tensor.shape[:2]
        or tensor.is_floating_point()
        or tensor.dtype == torch.bool
        or len(tensor) == 1
        or tensor.ndim == 1
    )


def _other_future(forward: Forward, ids: Tensor, axis: int, place: int) -> Change:
    """Each token after `place` becomes another of those that the batch holds."""
    known, ranks = ids.unique(return_inverse=True)
    later = (torch.arange(ids.shape[axis], device=ids.device) > place).unsqueeze(1 - axis)
    changed = torch.where(later, known[(ranks + 1) % len(known)], ids)
    inputs = tree.replace((forward.args, forward.kwargs), lambda tensor: changed if tensor is ids else tensor)
    return Change(
        inputs=inputs,
        size=ids.shape[axis],
        kept=slice(place + 1),
        is_output=lambda tensor: tensor.ndim == 3 and tensor.shape[:2] == ids.shape,
    )
