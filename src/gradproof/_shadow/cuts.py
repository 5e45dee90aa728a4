"""Notices, while recording, where values that depend on a checked tensor are used behind autograd's back."""

import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._run import frames
from gradproof._shadow.tape import Buffer, Node, Place, StopGradient, Tape


class _Alias(NamedTuple):
    cut: StopGradient
    unpacked: bool
    """Made in a backward, where autograd detaches a saved tensor and then attaches it again."""


class CutWatcher:
    """Decides for each read of a live tensor whether autograd follows it, and if not, why.

    Attributes:
        resolved: Copies that torch makes of a conjugate view, below autograd, for an operator that cannot read one.
    """

    def __init__(self, tape: Tape, place: Callable[[], Place]) -> None:
        self.resolved: set[Buffer] = set()
        self._tape = tape
        self._place = place
        self._cuts: dict[tuple[str, Place], StopGradient] = {}
        self._aliases = _torch.WeakIdKeyDictionary()
        self._no_grad: Place | None = None
        self._made_in: dict[Buffer, Node] = {}
        self._arguments: set[Buffer] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Also see `no_grad`, `detach_()` and `nn.Parameter(tensor)`, which do not reach the dispatcher."""
        with (
            _torch.GRAD_MODE.installed(self._grad_mode_switched),
            _torch.DETACH_IN_PLACE.installed(lambda tensor: self.viewed(tensor, [tensor], detach=True)),
            _torch.NEW_PARAMETERS.installed(self._parameter_made),
        ):
            yield

    def _grad_mode_switched(self, enabled: bool) -> None:
        if enabled:
            self._no_grad = None
        elif torch.is_grad_enabled():
            self._no_grad = self._place()

    def _parameter_made(self, data: Tensor, parameter: Tensor) -> None:
        if data.requires_grad:
            self._aliases[parameter] = _Alias(self._cut("nn.Parameter()", self._place(), keep=False), False)

    def enter(self, arguments: set[Buffer]) -> None:
        """A custom forward begins, whose backward answers for these buffers."""
        self._arguments = arguments

    def viewed(self, source: Tensor, views: list[Tensor], *, detach: bool) -> None:
        """Remember views that have left the graph."""
        alias = self._aliases.get(source)
        if source.requires_grad and (detach or self._switched_off()):
            cut = self._cut("detach" if detach else "no_grad", self._place(), keep=False)
            alias = _Alias(cut, _torch.running_node() is not None)
        elif alias is not None and detach and _torch.running_node() is not None:
            alias = alias._replace(unpacked=True)  # autograd detaches an output to save it, and again to unpack it
        if alias is not None:
            for view in views:
                self._aliases[view] = alias

    def is_alias(self, tensor: Tensor) -> bool:
        """Whether the tensor left the graph during this run."""
        return tensor in self._aliases

    def wrote(self, tensor: Tensor, buffer: Buffer, inside: Node | None) -> None:
        """An operator put live values into `tensor`."""
        if inside is not None:
            self._made_in[buffer] = inside
        elif torch.is_grad_enabled():
            self._aliases.pop(tensor, None)

    def returned(self, tensor: Tensor) -> None:
        """A custom forward returns this tensor, so it joins the graph even if it is a detached alias."""
        self._aliases.pop(tensor, None)

    def read(self, tensor: Tensor, buffer: Buffer, inside: Node | None) -> StopGradient | None:
        """The cut that this read of a live tensor goes through, if any."""
        running = _torch.running_node()
        if running is not None and _torch.function_of(running) is None:
            return None  # torch's own backward formulas account for the constants that they read
        alias: _Alias | None = self._aliases.get(tensor)
        if alias is not None and not (alias.unpacked and tensor.requires_grad):
            return self._keep(alias.cut)
        if inside is not None:
            if buffer in self._arguments or self._made_in.get(buffer) is inside:
                return None
            return self._cut("captured", inside.place if buffer.key is None else self._place())
        if self._switched_off():
            return self._cut("no_grad", self._no_grad or self._place())
        if tensor.requires_grad or not torch.is_grad_enabled() or buffer in self.resolved:
            return None
        if buffer in self._made_in:
            return self._cut("saved" if running is not None else "non-differentiable", self._place())
        return self._cut("alias" if buffer.key is not None else "unknown", self._place())

    def deliberate(self, feature: str, passes: Callable[[Tensor], Tensor]) -> StopGradient:
        """A cut for an operator that alters its gradient on purpose."""
        cut = StopGradient("option", self._place(), documented=feature, passes=passes)
        self._tape.cuts.append(cut)
        return cut

    def _switched_off(self) -> bool:
        """Whether the user's Python, as opposed to a kernel's C++, has switched gradients off."""
        if torch.is_grad_enabled():
            self._no_grad = None
        return self._no_grad is not None or torch.is_inference_mode_enabled()

    def _cut(self, how: str, place: Place, *, keep: bool = True) -> StopGradient:
        if (how, place) not in self._cuts:
            text = linecache.getline(*place.line) if place.line else ""
            name = ".data" if how == "detach" and ".data" in text and "detach" not in text else how
            self._cuts[how, place] = StopGradient(name, place, documented=_documented())
        return self._keep(self._cuts[how, place]) if keep else self._cuts[how, place]

    def _keep(self, cut: StopGradient) -> StopGradient:
        if not cut.reads and cut not in self._tape.cuts:
            self._tape.cuts.append(cut)
        return cut


def _documented() -> str | None:
    for file, function in frames.torch_callers():
        feature = _torch.deliberate_cut(file, function)
        if feature:
            return feature
    return None
