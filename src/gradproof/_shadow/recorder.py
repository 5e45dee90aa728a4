"""Records one real run on a tape. The user's code keeps its own dtypes and memory throughout."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures, placement
from gradproof._run import frames, memory
from gradproof._run.guard import Guard
from gradproof._run.sites import Sites
from gradproof._shadow import buffers, operators, products
from gradproof._shadow.cuts import CutWatcher
from gradproof._shadow.functions import FunctionWatcher, recall
from gradproof._shadow.graph import Graph
from gradproof._shadow.options import Options
from gradproof._shadow.tape import (
    Entry,
    Escape,
    Load,
    Mark,
    Node,
    Op,
    Place,
    Recall,
    Ref,
    StopGradient,
    Tape,
    flatten,
    substitute,
)

aten = torch.ops.aten

_NEEDED = (
    _torch.OPERATORS,
    _torch.NODE_HOOKS,
    _torch.MODULE_CALLS,
    _torch.GRAD_MODE,
    _torch.DETACH_IN_PLACE,
    _torch.NEW_PARAMETERS,
    _torch.EXITS,
)


class Recorder(_torch.Mode):
    """Writes what runs under `recording()` to `tape`. Call `end_forward` between the forward and the backward."""

    def __init__(self, guard: Guard, sites: Sites, options: Options) -> None:
        super().__init__()
        for interception in _NEEDED:  # now, so that no probe runs in the middle of a recording
            interception.require()
        self.tape = Tape()
        self.graph = Graph(self.tape, self.mark)
        self.cuts = CutWatcher(self.tape, self.place)
        self.functions = FunctionWatcher(self)
        self.inside: Node | None = None
        self.in_forward = True
        self._guard, self._sites, self._options = guard, sites, options
        self._buffers = buffers.Buffers(guard)
        self._pending: tuple[list[Tensor], Place, Op | None] | None = None
        self._unseen: dict[Any, tuple[str, Recall | None]] = {}
        self._natives: dict[Ref, Tensor] = {}
        self._new_views = _torch.WeakIdKeyDictionary()
        self._made_at: dict[Any, Place] = {}
        self._hooks = ExitStack()
        self._busy = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the operators of this thread."""
        thread = threading.get_ident()

        def escaped(how: str, tensor: Tensor) -> Tensor:
            if threading.get_ident() == thread and not self._busy:
                with self.paused():
                    self._escape(how, tensor)
            return tensor

        with ExitStack() as stack:
            stack.enter_context(_torch.eager())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self._options.plain:
                stack.enter_context(_torch.plain_kernels())
            stack.enter_context(_torch.FUNCTIONS.installed_if_working(self.functions))
            stack.enter_context(_torch.EXITS.installed(escaped))
            stack.enter_context(self.cuts.watching())
            stack.enter_context(self._hooks)
            stack.enter_context(_torch.OPERATORS.installed(self))
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep our own work off the tape."""
        before, self._busy = self._busy, True
        try:
            with _torch.unobserved():
                yield
        finally:
            self._busy = before

    def end_forward(self, outputs: Sequence[Tensor]) -> list[Mark]:
        """Close the forward, and mark its outputs."""
        with self.paused():
            self.flush()
            for output in outputs:
                self.meet(output)
                self.note(output, self.place())
            marks = [self.mark(output, native=True) for output in outputs]
            self.graph.close(outputs, self._hooks, self._options)
        self.in_forward, self.tape.forward_end = False, len(self.tape.entries)
        return marks

    def seed(self, tensor: Tensor) -> Mark:
        """Take a tensor as a gradient that the backward starts from."""
        with self.paused():
            self._buffers.ref(tensor, literal=True).buffer.live = True
        return self.mark(tensor)

    def place(self) -> Place:
        """Where the run is now. A backward is at the call site of its forward."""
        node, line = self.graph.running(), frames.current_line()
        return Place(self._sites.stack, line) if node is None else Place(node.place.stack, line or node.place.line)

    def mark(self, tensor: Tensor, *, native: bool = False) -> Mark:
        """Let replays see the tensor as it is now; with `native`, keep its real values too."""
        with self.paused():
            ref = self.read(tensor, force=True) if native else self._buffers.ref(tensor)
            if native and (ref.buffer.written or ref not in self._natives):
                self._natives[ref] = placement.copied(tensor)
            mark = Mark(ref, self._natives[ref] if native else None)
        self._add(mark)
        return mark

    def knows(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory is on the tape."""
        return self._buffers.knows(tensor)

    def meet(self, tensor: Tensor) -> None:
        """Take in a tensor that may be older than the run."""
        known = self._buffers.knows(tensor)
        buffer = self._buffers.ref(tensor).buffer
        if not known and not buffer.whole and self._custom() and not tensor.untyped_storage().resizable():
            self._opaque("memory that torch did not allocate")
        if buffer.key is None or not tensor.requires_grad or not self.in_forward or id(tensor) in self.graph.leaves:
            return
        base = _torch.view_base(tensor)
        root = base if base is not None and base.requires_grad else tensor
        old = root.is_leaf or _torch.node_number(root.grad_fn) < self.graph.first
        if old and root not in self._new_views and not self.cuts.is_alias(root) and self.functions.may_be_leaf(root):
            buffer.live = True
            self.graph.add_leaf(root)

    def read(self, tensor: Tensor, *, force: bool = False) -> Ref:
        """The tensor on the tape, after loading whatever was written to it behind the dispatcher."""
        ref = self._buffers.ref(tensor)
        if self._buffers.changed(tensor, ref.buffer, force=force):
            load = self._load(buffers.everything(ref.buffer), memory.flat(tensor.untyped_storage(), ref.buffer.dtype))
            ref.buffer.written = True
            if ref.buffer.dtype.is_floating_point:
                self._unseen_write(load, "a write through a raw pointer", None)
        return ref

    def flush(self) -> None:
        """Mark the results of the last operator, now that autograd has attached its node to them."""
        if self._pending is not None:
            (tensors, place, op), self._pending = self._pending, None
            for tensor in tensors:
                self.note(tensor, place, op)

    def note(self, tensor: Tensor, place: Place, op: Op | None = None) -> None:
        """Mark a tensor as the output of its node, and pass on what is known against its buffer."""
        node = self.graph.note(tensor, place, op) if tensor.requires_grad else None
        if node is not None and node.custom and not node.forward:  # a C++ node is first seen where its result is used
            node.place = self._made_at.pop(self._buffers.ref(tensor).buffer, node.place)
        if node is not None and self._unseen:
            buffer = self.read(tensor).buffer
            if buffer in self._unseen:
                node.opaque, node.recall = self._unseen.pop(buffer)
                buffer.live = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = flatten(args) + flatten(kwargs)
        if any(map(_torch.is_wrapper, tensors)):
            return NotImplemented
        if self._busy:
            return func(*args, **kwargs)
        self._busy = True
        try:
            self.flush()
            return self._dispatch(func, _torch.schema(func), args, kwargs, tensors)
        finally:
            self._busy = False

    def _dispatch(self, func: Any, info: _torch.Schema, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if info.name in _torch.CONTROL_FLOW:  # it should have run as plain Python
            _torch.HIGHER_ORDER_OPERATORS.require()
        if self._options.widen and not self.tape.compiled:
            self.tape.compiled = _torch.in_compiled_function()
        if info.name == "lift_fresh":
            self._literal(args[0])
        for tensor in tensors:
            self.meet(tensor)
        if info.view and all(map(_torch.is_dense, tensors)):
            return self._view(func, info, args, kwargs)
        if info.reads_scalar:
            self._escape("item", args[0])
        if isinstance(kwargs.get("generator"), torch.Generator):
            self._guard.keep_generator(kwargs["generator"])
        return self._operator(func, info, args, kwargs, tensors)

    def _view(self, func: Any, info: _torch.Schema, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        views = flatten(result)
        self._new_views.update({view: True for view in views if view is not args[0]})
        if views and views[0].dtype.to_real() != args[0].dtype.to_real():
            self._escape("view(dtype)", args[0])
        if self.in_forward and self.inside is None:
            self.cuts.viewed(args[0], views, detach=info.name == "detach")
            self._pending = views, self.place(), None
        return result

    def _operator(self, func: Any, info: _torch.Schema, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        place, foreign = self.place(), not info.stock or info.name in self._options.foreign
        if self.in_forward and self.inside is None:
            for tensor in tensors:
                if _torch.view_base(tensor) is None and tensor.requires_grad:
                    self.read(tensor)
                    self.note(tensor, place)
        blind = info.ignores_values
        reads = [self._buffers.ref(tensor) if blind else self.read(tensor) for tensor in tensors]
        statistics = operators.running_statistics(info, args, kwargs)
        written = flatten([info.argument(name, args, kwargs) for name in info.written])
        live = [ref.buffer.live and not blind for ref in reads]
        cuts = self._cuts_of(tensors, reads, live, statistics)
        follows = any(flag and i not in cuts for i, flag in enumerate(live))
        self._pin(info, tensors, reads, live)
        spoiled = self._spoiled(tensors, reads) if self._options.trace and not blind else []
        again = recall(func, args, kwargs) if foreign and follows and self.in_forward else None
        if follows and self.in_forward and self.inside is None and torch.is_grad_enabled() and live[0]:
            option = operators.altered_gradient(info, args, kwargs)
            if option is not None and 0 not in cuts:
                cuts[0] = self.cuts.deliberate(*option)

        slow = self._options.widen and products.is_slow(func, args)
        self.tape.widened |= slow
        result = products.widened(func, args, kwargs) if slow else func(*args, **kwargs)

        returned = flatten(result)
        if not returned and not written:
            return result
        made = [not self._buffers.knows(tensor) for tensor in returned]
        changed = [tensor for tensor, new in zip(returned, made, strict=True) if new] + written
        if operators.is_uninitialised(info) and changed and _torch.is_dense(changed[0]):
            changed[0].fill_(math.nan if self._options.poison and measures.is_float(changed[0].dtype) else 0)
        random = operators.is_random(info, args, kwargs)
        if random and self._options.draws is not None:
            self._options.draws(info, args, changed, self.in_forward)
        if random and self.in_forward and self.inside is None and operators.drops_gradient(info, follows):
            given = [t for t, flag in zip(tensors, live, strict=True) if flag and not any(t is w for w in written)]
            self.tape.samples += [Escape(info.name, place, self.mark(tensor)) for tensor in given]
        outs = [self._buffers.ref(t, made=True) if new else None for t, new in zip(returned, made, strict=True)]
        writes = [self._buffers.ref(tensor) for tensor in written + statistics]
        for tensor, ref in zip(written, writes, strict=False):
            if info.outs:  # an `out=` tensor may have been resized
                reads[max(i for i, other in enumerate(tensors) if other is tensor)] = ref
        supply = iter(reads)
        tape_args, tape_kwargs = substitute((tuple(args), kwargs), Tensor, lambda _: next(supply))
        tape_args, tape_kwargs = substitute((tape_args, tape_kwargs), torch.device, placement.device_for)
        op = Op(func, tape_args, tape_kwargs, reads, writes, outs, tuple(live), place, self._node())
        for ref in writes:
            ref.buffer.written = True
        if info.name == "clone" and (reads[0].conj or reads[0].neg):
            self.cuts.resolved.update(ref.buffer for ref in op.results)
        for tensor, ref in zip(changed + statistics, op.results, strict=True):
            self._buffers.settle(tensor, ref.buffer)
            if follows and measures.is_float(ref.dtype) and not any(tensor is other for other in statistics):
                ref.buffer.live = True
                self.cuts.wrote(tensor, ref.buffer, self.inside)

        first = len(self.tape.entries)
        if foreign or random:
            self._unrepeatable(op, info, args, changed, again if foreign else None, follows)
        elif op.results:
            self._add(op)
            if any(measures.is_float(ref.dtype) for ref in op.results):
                for index, cut in cuts.items():
                    cut.reads.append((op, index))
        if self._options.trace and any(not measures.all_finite(t) for t in changed if measures.is_float(t.dtype)):
            self.tape.spoiled.update(dict.fromkeys(range(first, len(self.tape.entries)), spoiled))
        if self.in_forward and self.inside is None:
            if not torch.is_grad_enabled():
                self._made_at.update({ref.buffer: place for ref in outs if ref is not None})
            bases = [base for tensor in written if (base := _torch.view_base(tensor)) is not None]
            self._pending = (bases + returned + written if torch.is_grad_enabled() else []), place, op
        return result

    def _cuts_of(
        self, tensors: list[Tensor], reads: list[Ref], live: list[bool], skip: list[Tensor]
    ) -> dict[int, StopGradient]:
        if not self.in_forward:
            return {}
        found = {
            index: self.cuts.read(tensor, ref.buffer, self.inside)
            for index, (tensor, ref) in enumerate(zip(tensors, reads, strict=True))
            if live[index] and not any(tensor is other for other in skip)
        }
        return {index: cut for index, cut in found.items() if cut is not None}

    def _pin(self, info: _torch.Schema, tensors: list[Tensor], reads: list[Ref], live: list[bool]) -> None:
        """Replace the reads that a replay must not compute itself."""
        for index in operators.steering(info, tensors):
            if _torch.is_dense(tensors[index]):
                self._steer(tensors[index])
                reads[index] = buffers.constant(tensors[index])
        softened = operators.softened_mask(info, tensors, live) if self._options.soften else None
        if softened is not None:
            reads[softened[0]] = buffers.constant(softened[1])
            self.tape.softened = True

    def _spoiled(self, tensors: list[Tensor], reads: list[Ref]) -> list[Ref]:
        pairs = zip(tensors, reads, strict=True)
        return [ref for tensor, ref in pairs if measures.is_float(ref.dtype) and not measures.all_finite(tensor)]

    def _unrepeatable(
        self, op: Op, info: _torch.Schema, args: Any, changed: list[Tensor], again: Recall | None, follows: bool
    ) -> None:
        """Keep the results of a random or foreign operator, since a replay cannot compute them."""
        loads = [self._load(ref, tensor) for ref, tensor in zip(op.results, changed, strict=False)]
        random = info.stock and info.name not in self._options.foreign
        for load in loads:
            load.random = random
        if info.name == "native_dropout" or info.name == "rrelu_with_noise":
            # The draw is a mask, and the result follows the input.
            scale = 1 / (1 - args[1]) if info.name == "native_dropout" and args[1] < 1 else 1.0
            source, mask = op.reads[0], op.results[1]
            op.func, op.args, op.kwargs = aten.native_dropout_backward.default, (source, mask, scale), {}
            op.reads, op.writes, op.outs, op.live = [source, mask], [], op.outs[:1], (op.live[0], False)
            self._add(op)
        elif follows:
            for load in loads:
                if measures.is_float(load.ref.dtype):
                    self._unseen_write(load, f"{'the random' if random else 'the'} operator {info.name}", again)

    def _unseen_write(self, load: Load, why: str, again: Recall | None) -> None:
        if self._custom():
            self._opaque(why)
            self.functions.saw_operator(again)
        elif self.in_forward:
            self._unseen[load.ref.buffer] = why, again
            self.tape.hidden_writes.append(load)

    def _literal(self, tensor: Tensor) -> None:
        if not self._buffers.knows(tensor):
            self._buffers.ref(tensor, literal=True)
            if self._options.calls and measures.is_float(tensor.dtype):
                self.tape.literals.append(self.mark(tensor, native=True))
            if (node := self._custom()) is not None and tensor.is_floating_point():
                node.literal_eps = max(node.literal_eps, measures.eps(tensor.dtype))

    def _escape(self, how: str, tensor: Tensor) -> None:
        if not _torch.is_dense(tensor) or _torch.in_transform():
            return
        self.meet(tensor)
        ref = self.read(tensor, force=how != "item")
        if how not in ("item", "tolist"):
            self._buffers.expose(ref.buffer)
        if self._options.calls and measures.is_float(ref.dtype):
            self.tape.exits.append(self.mark(tensor))
        if not measures.is_float(ref.dtype):
            self._steer(tensor)
        elif ref.buffer.live and self._custom():
            self._opaque(f"{how}()" if how.isidentifier() else how)
        elif ref.buffer.live and self.in_forward:
            self.tape.escapes.append(Escape(how, self.place(), self.mark(tensor)))

    def _steer(self, tensor: Tensor) -> None:
        node = self._custom()
        if (node is not None or self._options.calls) and not measures.is_float(tensor.dtype):
            self.tape.steering.append(self.mark(tensor, native=True))
            if node is not None:
                node.steering.append(self.tape.steering[-1])

    def _node(self) -> Node | None:
        return self.inside or self.graph.running()

    def _custom(self) -> Node | None:
        """The custom node whose forward or backward is running."""
        node = self.inside or (None if self.in_forward else self.graph.running())
        return node if node is not None and node.custom else None

    def _opaque(self, why: str) -> None:
        if (node := self._custom()) is not None:
            node.opaque = node.opaque or why

    def _load(self, ref: Ref, tensor: Tensor) -> Load:
        load = Load(ref, placement.copied(tensor), self.place(), self._node())
        self._add(load)
        if self._options.trace and measures.is_float(ref.dtype) and not measures.all_finite(tensor):
            self.tape.spoiled[load.position] = []
        return load

    def _add(self, entry: Entry) -> None:
        entry.position = len(self.tape.entries)
        self.tape.entries.append(entry)
