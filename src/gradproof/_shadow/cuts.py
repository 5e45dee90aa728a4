"""Notices, while recording, where live values are used behind autograd's back.

Such a place is a *cut*: the result depends on the value, but no gradient flows back through it. `x.detach() * w` is
the plainest. A cut is put on the tape only once something reads through it, so a `detach()` that is never used is no
cut. Until then we remember the detached tensor as an *alias*: one that shares a live buffer but has left the graph.
"""

import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._run import frames
from gradproof._run.sites import Sites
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

    def __init__(self, tape: Tape, sites: Sites, place: Callable[[], Place]) -> None:
        self.resolved: set[Buffer] = set()
        self._tape = tape
        self._sites = sites
        self._place = place
        self._cuts: dict[tuple[str, Place], StopGradient] = {}
        self._aliases = _torch.WeakIdKeyDictionary()
        self._no_grad_at: Place | None = None  # where the user's Python switched gradients off, while they are off
        self._made_in: dict[Buffer, Node] = {}  # the custom forward that computed each buffer
        self._first_order: dict[Buffer, Place] = {}  # results of a backward, within the forward, that made no graph
        self._arguments: set[Buffer] = set()  # of the custom forward that is running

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
            self._no_grad_at = None
        elif torch.is_grad_enabled():  # of nested `no_grad` blocks, the outermost is the cut
            self._no_grad_at = self._place()

    def _parameter_made(self, data: Tensor, parameter: Tensor) -> None:
        if data.requires_grad:
            self._aliases[parameter] = _Alias(self._cut_at("nn.Parameter()", self._place()), unpacked=False)

    def enter(self, arguments: set[Buffer]) -> None:
        """A custom forward begins, whose backward answers for these buffers."""
        self._arguments = arguments

    def viewed(self, source: Tensor, views: list[Tensor], *, detach: bool) -> None:
        """Remember views that leave the graph here, and views of a tensor that had left it."""
        alias = self._aliases.get(source)
        if source.requires_grad and (detach or self._user_switched_off()):
            cut = self._cut_at("detach" if detach else "no_grad", self._place())
            alias = _Alias(cut, unpacked=_torch.running_node() is not None)
        elif alias is None:
            return
        elif detach and _torch.running_node() is not None:
            alias = alias._replace(unpacked=True)  # autograd detaches an output to save it, and again to unpack it
        for view in views:
            self._aliases[view] = alias

    def is_alias(self, tensor: Tensor) -> bool:
        """Whether the tensor left the graph during this run."""
        return tensor in self._aliases

    def wrote(self, tensor: Tensor, buffer: Buffer, inside: Node | None) -> None:
        """An operator put live values into `tensor`, within the custom forward `inside` if that is given."""
        if inside is not None:
            self._made_in[buffer] = inside
        elif torch.is_grad_enabled():  # an in-place operator draws an alias back into the graph
            self._aliases.pop(tensor, None)
        elif not self._tape.forward_end and _torch.running_node() is not None:
            self._first_order[buffer] = Place(self._sites.stack, frames.current_line())

    def returned(self, tensor: Tensor) -> None:
        """A custom forward returns this tensor, so it joins the graph even if it is a detached alias."""
        self._aliases.pop(tensor, None)

    def read(self, tensor: Tensor, buffer: Buffer, inside: Node | None) -> StopGradient | None:
        """The cut that this read of a live tensor goes through, if any. That cut is then on the tape."""
        running = _torch.running_node()
        if running is not None and _torch.function_of(running) is None:
            return None  # torch's own backward formulas account for the constants that they read
        alias: _Alias | None = self._aliases.get(tensor)
        cut: StopGradient | None
        if alias is not None and not (alias.unpacked and (tensor.requires_grad or buffer in self._first_order)):
            cut = alias.cut
        elif inside is not None:
            cut = self._cut_in_custom_forward(buffer, inside)
        else:
            cut = self._cut_in_plain_code(tensor, buffer, in_backward=running is not None)
        if cut is not None:
            self._put_on_tape(cut)
        return cut

    def _cut_in_custom_forward(self, buffer: Buffer, node: Node) -> StopGradient | None:
        """Gradients are always off here. The backward can only return them for the Function's own arguments."""
        if buffer in self._arguments or self._made_in.get(buffer) is node:
            return None
        return self._cut_at("captured", node.place if buffer.key is None else self._place())

    def _cut_in_plain_code(self, tensor: Tensor, buffer: Buffer, in_backward: bool) -> StopGradient | None:
        if self._user_switched_off():
            return self._cut_at("no_grad", self._no_grad_at or self._place())
        if tensor.requires_grad or not torch.is_grad_enabled() or buffer in self.resolved:
            return None
        # The tensor is live and requires no gradient, though we did not see it leave the graph.
        if buffer in self._first_order:
            return self._cut_at("create_graph", self._first_order[buffer])
        if buffer in self._made_in:
            how = "saved" if in_backward else "non-differentiable"
        else:
            how = "unknown" if buffer.key is None else "alias"
        return self._cut_at(how, self._place())

    def deliberate(self, feature: str, passes: Callable[[Tensor], Tensor]) -> StopGradient:
        """A cut for an operator that alters its gradient on purpose."""
        cut = StopGradient("option", self._place(), documented=feature, passes=passes)
        self._tape.cuts.append(cut)
        return cut

    def _user_switched_off(self) -> bool:
        """Whether the user's Python, as opposed to a kernel's C++, has switched gradients off."""
        if torch.is_grad_enabled():
            self._no_grad_at = None
        return self._no_grad_at is not None or torch.is_inference_mode_enabled()

    def _cut_at(self, how: str, place: Place) -> StopGradient:
        """The one cut of this kind at this place."""
        if (how, place) not in self._cuts:
            name = ".data" if how == "detach" and _is_spelled_data(place) else how
            self._cuts[how, place] = StopGradient(name, place, documented=_documented_feature())
        return self._cuts[how, place]

    def _put_on_tape(self, cut: StopGradient) -> None:
        if not cut.reads and cut not in self._tape.cuts:  # one with reads is there already, which saves the search
            self._tape.cuts.append(cut)


def _is_spelled_data(place: Place) -> bool:
    """`x.data` reaches the dispatcher as a detach, so only the source tells which of the two the user wrote."""
    source = linecache.getline(place.line.file, place.line.number) if place.line else ""
    return ".data" in source and "detach" not in source


def _documented_feature() -> str | None:
    """The feature of torch that is making a cut on purpose at this moment, if one is."""
    for file, function in frames.torch_callers():
        feature = _torch.deliberate_cut(file, function)
        if feature:
            return feature
    return None
