"""The state of a recording in progress, and the steps by which its watchers put a tensor on the tape.

There are four such steps, each with its own question:

    meet   Is this tensor older than the run, and is its gradient one to check?
    read   Which ref is it, and has anything written to it that the dispatcher did not see?
    mark   Let a replay look at it, as it is at this moment.
    note   Which node of the autograd graph is it an output of?
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures, placement
from gradproof._run import frames, memory, scratch
from gradproof._run.guard import Guard
from gradproof._run.sites import Sites
from gradproof._shadow.buffers import BufferTable, whole_vector
from gradproof._shadow.cuts import CutWatcher
from gradproof._shadow.graph import GraphWatcher
from gradproof._shadow.options import Options
from gradproof._shadow.tape import Buffer, Entry, Load, Mark, Node, Op, Place, Recall, Ref, Tape


class HiddenWrite(NamedTuple):
    """Why the tape cannot compute some floating-point values, and how to call their kernel again, if one can."""

    reason: str
    recall: Recall | None = None
    random: bool = False


class _PendingResults(NamedTuple):
    """The results of the last operator. Autograd attaches its node to them only after the dispatcher returns."""

    tensors: list[Tensor]
    place: Place
    op: Op | None


class TapeWriter:
    """One tape while it is being written.

    Attributes:
        in_forward: The backward has not begun.
        inside: The node of the custom Function whose forward is running, if one is.
        first_foreign_call: The first operator from outside torch that wrote live values in that forward.
        busy: Our own code is running, so its operators must stay off the tape.
        new_views: The views that the run itself made.
    """

    def __init__(self, guard: Guard, sites: Sites, options: Options) -> None:
        self.guard = guard
        self.options = options
        self.tape = Tape()
        self.buffers = BufferTable(guard, options.careful)
        self.graph = GraphWatcher(self.tape, self.mark)
        self.cuts = CutWatcher(self.tape, sites, self.place)

        self.in_forward = True
        self.inside: Node | None = None
        self.first_foreign_call: Recall | None = None
        self.busy = False
        self.new_views = _torch.WeakIdKeyDictionary()

        self._sites = sites
        self._real_values: dict[Ref, scratch.Kept] = {}
        self._shelf = scratch.Shelf()
        self._pending: _PendingResults | None = None
        # A node written in C++ shows only once its forward is over. These two keep what it will need to know.
        self._unclaimed_writes: dict[Buffer, HiddenWrite] = {}
        self._made_at: dict[Buffer, Place] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep our own work off the tape."""
        was_busy = self.busy
        self.busy = True
        try:
            with _torch.unobserved():
                yield
        finally:
            self.busy = was_busy

    # Where the run is

    def place(self) -> Place:
        """Where the run is now. A backward is at the call site of its forward."""
        node = self.graph.running()
        line = frames.current_line()
        if node is None:
            return Place(self._sites.stack, line)
        return Place(node.place.stack, line or node.place.line)

    def in_plain_forward(self) -> bool:
        """Whether the run is in the forward and outside any custom Function, so that autograd follows each operator."""
        return self.in_forward and self.inside is None

    def current_node(self) -> Node | None:
        """The node whose custom forward, or whose backward, is running."""
        return self.inside or self.graph.running()

    def custom_node(self) -> Node | None:
        """The custom node whose forward or backward is running."""
        node = self.inside
        if node is None and not self.in_forward:
            node = self.graph.running()
        return node if node is not None and node.custom else None

    # Tensors

    def knows(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory is on the tape."""
        return self.buffers.knows(tensor)

    def meet(self, tensor: Tensor) -> None:
        """Take in a tensor that may be older than the run."""
        known = self.buffers.knows(tensor)
        buffer = self.buffers.ref(tensor).buffer
        if not known and not buffer.whole:
            self._notice_borrowed_memory(tensor)
        older_than_run = buffer.key is not None
        if older_than_run and tensor.requires_grad and self.in_forward and id(tensor) not in self.graph.leaves:
            self._add_if_leaf(tensor, buffer)

    def _notice_borrowed_memory(self, tensor: Tensor) -> None:
        """A storage that cannot be resized belongs to another library, which may have computed what it holds."""
        node = self.custom_node()
        if node is not None and not tensor.untyped_storage().resizable():
            node.make_opaque("memory that torch did not allocate")

    def _add_if_leaf(self, tensor: Tensor, buffer: Buffer) -> None:
        """Check the gradient of this tensor, or of the one that it views, if that existed before the run."""
        base = _torch.view_base(tensor)
        root = base if base is not None and base.requires_grad else tensor
        computed_in_run = not root.is_leaf and _torch.node_number(root.grad_fn) >= self.graph.first
        if computed_in_run or root in self.new_views or self.cuts.is_alias(root) or self._is_throwaway(root):
            return
        buffer.live = True
        self.graph.add_leaf(root)

    def _is_throwaway(self, leaf: Tensor) -> bool:
        """Whether a leaf belongs to a graph that a custom forward or a backward builds for itself."""
        nested = self.inside is not None or _torch.running_node() is not None
        return nested and not isinstance(leaf, nn.Parameter)

    def read(self, tensor: Tensor, *, force: bool = False) -> Ref:
        """The tensor on the tape, after loading whatever was written to it behind the dispatcher.

        A small view of a large buffer is searched for such writes only now and then, unless `force` is set.
        """
        ref = self.buffers.ref(tensor)
        buffer = ref.buffer
        if self.buffers.changed(tensor, buffer, force=force, in_custom_node=self.custom_node() is not None):
            load = self.load(whole_vector(buffer), memory.flat(tensor.untyped_storage(), buffer.dtype))
            buffer.written = True
            if buffer.dtype.is_floating_point:
                self.report_hidden_write(load, HiddenWrite("a write through a raw pointer"))
        return ref

    def mark(self, tensor: Tensor, *, native: bool = False) -> Mark:
        """Let replays see the tensor as it is now; with `native`, keep its real values too."""
        with self.paused():
            mark = self._mark_with_values(tensor) if native else Mark(self.buffers.ref(tensor))
        self.add(mark)
        return mark

    def _mark_with_values(self, tensor: Tensor) -> Mark:
        ref = self.read(tensor, force=True)
        if ref.buffer.written or ref not in self._real_values:  # marks of a tensor that never changes share one copy
            moved = placement.moved(tensor.detach())
            self._real_values[ref] = self._shelf.put(moved, copy=moved.device == tensor.device)
        return Mark(ref, self._real_values[ref])

    # Nodes

    def note(self, tensor: Tensor, place: Place, op: Op | None = None) -> None:
        """Mark a tensor as the output of its node. If opaque code wrote the tensor, that node is opaque."""
        if not tensor.requires_grad:
            return
        node = self.graph.note(tensor, place, op)
        if node is None:
            return
        if node.custom and not node.forward:  # a C++ node is first seen where its result is used
            node.place = self._made_at.pop(self.buffers.ref(tensor).buffer, node.place)
        if self._unclaimed_writes:
            self._claim_hidden_write(node, self.read(tensor).buffer)

    def _claim_hidden_write(self, node: Node, output: Buffer) -> None:
        write = self._unclaimed_writes.pop(output, None)
        if write is not None:
            node.opaque = write.reason
            node.random = write.random
            node.recall = write.recall
            output.live = True

    def note_later(self, tensors: list[Tensor], place: Place, op: Op | None = None) -> None:
        """Keep the results of an operator for the next `flush`, since they have no node yet."""
        self._pending = _PendingResults(tensors, place, op)

    def flush(self) -> None:
        """Note the results of the last operator, now that autograd has attached its node to them."""
        pending = self._pending
        if pending is not None:
            self._pending = None
            for tensor in pending.tensors:
                self.note(tensor, pending.place, pending.op)

    def made_without_grad(self, op: Op) -> None:
        """Remember where an operator ran with gradients off, since that may be the forward of a C++ node."""
        for ref in op.outs:
            if ref is not None:
                self._made_at[ref.buffer] = op.place

    def report_hidden_write(self, load: Load, write: HiddenWrite) -> None:
        """Make the node opaque that answers for these values, now or when it shows."""
        node = self.custom_node()
        if node is not None:
            node.make_opaque(write.reason, random=write.random)
            self.first_foreign_call = self.first_foreign_call or write.recall
        elif self.in_forward:
            self._unclaimed_writes[load.ref.buffer] = write
            self.tape.hidden_writes.append(load)

    # Entries

    def load(self, ref: Ref, tensor: Tensor) -> Load:
        """Keep a tensor's real values, for a replay to put into `ref`."""
        load = Load(ref, placement.copied(tensor), self.place(), self.current_node())
        self.add(load)
        if self.options.trace and measures.is_float(ref.dtype) and not measures.all_finite(tensor):
            self.tape.spoiled[load.position] = []
        return load

    def add(self, entry: Entry) -> None:
        """Append an entry to the tape."""
        entry.position = len(self.tape.entries)
        self.tape.entries.append(entry)
