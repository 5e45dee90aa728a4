"""Puts each operator on the tape as it passes torch's dispatcher.

A view leaves no entry, since a ref already says how a tensor lies in its buffer. Any other operator becomes an `Op`,
which a replay computes again. The exceptions are random operators and *foreign* ones, which torch does not ship or
cannot run in float64: the tape keeps their results, as `Load`s.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures, placement
from gradproof._run import progress
from gradproof._shadow import buffers, operators, products, python_values, room
from gradproof._shadow.functions import copy_call
from gradproof._shadow.operands import flatten, substitute
from gradproof._shadow.tape import Escape, Op, Place, Recall, Ref, StopGradient
from gradproof._shadow.writer import HiddenWrite, TapeWriter

aten = torch.ops.aten

_MASKING_DRAWS = ("native_dropout", "rrelu_with_noise")
"""Random operators that multiply their input by what they draw, and return that draw as their second result."""


@dataclass(slots=True)
class _OperatorCall:
    """One call of an operator that is not a view.

    Attributes:
        tensors: All tensors among its arguments, in order.
        written: Those that its schema says it changes in place.
        statistics: Batch norm's running statistics, which it also changes.
    """

    func: Any
    schema: _torch.Schema
    args: Any
    kwargs: dict[str, Any]
    place: Place
    foreign: bool
    tensors: list[Tensor]
    written: list[Tensor]
    statistics: list[Tensor]


@dataclass(slots=True)
class _OperatorReads:
    """What must be known of a call's tensors before it runs, since it may overwrite them.

    Attributes:
        refs: Each tensor on the tape.
        live: For each, whether it is live.
        cuts: The cut that each is read through, by its index, for those that have one.
        differentiable: Some live tensor is read through no cut, so the floating-point results are live too.
        non_finite: Those that hold NaN or infinity, when that is being traced.
        recall: A copy of a foreign call, with which to make it again.
    """

    refs: list[Ref]
    live: list[bool]
    cuts: dict[int, StopGradient]
    differentiable: bool
    non_finite: list[Ref]
    recall: Recall | None


@dataclass(slots=True)
class _OperatorResults:
    """The tensors that a call produced.

    Attributes:
        is_new: For each returned tensor, whether it has memory of its own, as opposed to that of an argument.
        changed: The new tensors, then the arguments that were written.
    """

    returned: list[Tensor]
    is_new: list[bool]
    changed: list[Tensor]


class OperatorWatcher(_torch.Mode):
    """The part of the recorder that sits in the dispatcher. It is the hottest code of every check."""

    def __init__(self, writer: TapeWriter) -> None:
        super().__init__()
        self._writer = writer
        self._tape = writer.tape
        self._options = writer.options
        self._meter = room.Meter()
        self._masks = operators.MaskSoftener()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        writer = self._writer
        kwargs = kwargs or {}
        tensors = flatten(args) + flatten(kwargs)
        if any(map(_torch.is_wrapper, tensors)):
            return NotImplemented  # the subclass unwraps itself, and we then see the operators on its plain tensors
        if writer.busy:
            return func(*args, **kwargs)
        writer.busy = True
        try:
            writer.flush()
            schema = _torch.schema(func)
            self._meet_arguments(schema, args, tensors)
            if schema.view and all(map(_torch.is_dense, tensors)):
                return self._record_view(func, schema, args, kwargs)
            return self._record_operator(self._describe(func, schema, args, kwargs, tensors))
        finally:
            writer.busy = False

    def _meet_arguments(self, schema: _torch.Schema, args: Any, tensors: list[Tensor]) -> None:
        """The first step for views and other operators alike."""
        if schema.name in _torch.CONTROL_FLOW:  # it should have run as plain Python
            _torch.HIGHER_ORDER_OPERATORS.require()
        if self._options.widen and not self._tape.compiled:
            self._tape.compiled = _torch.in_compiled_function()
        if schema.name == "lift_fresh":  # how `torch.tensor` shows its result to the dispatcher
            python_values.note_literal(self._writer, args[0])
        for tensor in tensors:
            self._writer.meet(tensor)

    def _record_view(self, func: Any, schema: _torch.Schema, args: Any, kwargs: Any) -> Any:
        writer = self._writer
        source = args[0]
        result = func(*args, **kwargs)
        views = flatten(result)
        for view in views:
            if view is not source:
                writer.new_views[view] = True
        if views and views[0].dtype.to_real() != source.dtype.to_real():  # bits mean something else in float64
            python_values.note_escape(writer, "view(dtype)", source)
        if writer.in_plain_forward():
            writer.cuts.viewed(source, views, detach=schema.name == "detach")
            writer.note_later(views, writer.place())
        return result

    def _describe(
        self, func: Any, schema: _torch.Schema, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> _OperatorCall:
        foreign = not schema.stock or schema.name in self._options.foreign
        written = operators.written_tensors(schema, args, kwargs)
        statistics = operators.running_statistics(schema, args, kwargs)
        return _OperatorCall(func, schema, args, kwargs, self._writer.place(), foreign, tensors, written, statistics)

    def _record_operator(self, call: _OperatorCall) -> Any:
        progress.reach(call.place.stack, backward=not self._writer.in_forward)
        self._prepare(call)
        reads = self._note_reads(call)
        result = self._run(call)
        returned = flatten(result)
        if not returned and not call.written:
            return result

        results = self._collect_results(call, returned)
        self._meter.add(results.changed, call.place.stack)
        random = operators.is_random(call.schema, call.args, call.kwargs)
        if random:
            self._note_draw(call, reads, results)
        op = self._make_op(call, reads, results)
        self._note_writes(call, op, reads, results)

        first_entry = len(self._tape.entries)
        if call.foreign or random:
            self._add_loads(call, op, reads, results)
        elif op.results:
            self._add_op(op, reads)
        if self._options.trace:
            self._trace_non_finite(first_entry, reads, results)
        if self._writer.in_plain_forward():
            self._await_node(call, op, results)
        return result

    # Before the operator runs

    def _prepare(self, call: _OperatorCall) -> None:
        writer = self._writer
        if call.schema.reads_scalar:
            python_values.note_escape(writer, "item", call.args[0])
        generator = call.kwargs.get("generator")
        if isinstance(generator, torch.Generator):
            writer.guard.keep_generator(generator)
        if writer.in_plain_forward():
            # The node of a C++ Function comes from no operator, so it is first seen on an argument of the next one.
            for tensor in call.tensors:
                if tensor.requires_grad and _torch.view_base(tensor) is None:
                    writer.read(tensor)
                    writer.note(tensor, call.place)

    def _note_reads(self, call: _OperatorCall) -> _OperatorReads:
        writer = self._writer
        ignores_values = call.schema.ignores_values
        if ignores_values:
            refs = list(map(writer.buffers.ref, call.tensors))
            live = [False] * len(refs)
        else:
            refs = list(map(writer.read, call.tensors))
            live = [ref.buffer.live for ref in refs]
        cuts = self._find_cuts(call, refs, live) if writer.in_forward else {}
        differentiable = live.count(True) > len(cuts)  # only a live tensor has a cut
        self._replace_with_constants(call, refs, live)

        reads = _OperatorReads(refs, live, cuts, differentiable, non_finite=[], recall=None)
        if self._options.trace and not ignores_values:
            reads.non_finite = _non_finite(call.tensors, refs)
        if differentiable and writer.in_forward:
            if call.foreign:
                reads.recall = copy_call(call.func, call.args, call.kwargs)
            self._note_altered_gradient(call, reads)
        return reads

    def _find_cuts(self, call: _OperatorCall, refs: list[Ref], live: list[bool]) -> dict[int, StopGradient]:
        """The live tensors that autograd does not follow into this call, by index."""
        writer = self._writer
        cuts = {}
        for index, tensor in enumerate(call.tensors):
            if live[index] and not _is_among(tensor, call.statistics):
                cut = writer.cuts.read(tensor, refs[index].buffer, writer.inside)
                if cut is not None:
                    cuts[index] = cut
        return cuts

    def _replace_with_constants(self, call: _OperatorCall, refs: list[Ref], live: list[bool]) -> None:
        """Change the refs that a replay must not compute itself: what decides a shape, and a harsh additive mask."""
        for index in operators.steering(call.schema, call.tensors):
            tensor = call.tensors[index]
            if _torch.is_dense(tensor):
                python_values.note_steering(self._writer, tensor)
                refs[index] = buffers.constant(tensor)
        if self._options.soften:
            mask = self._masks.soften(call.schema, call.tensors, refs, live)
            if mask is not None:
                refs[mask.argument] = buffers.constant(mask.values)
                self._tape.softened |= mask.hides_a_row

    def _note_altered_gradient(self, call: _OperatorCall, reads: _OperatorReads) -> None:
        """An option such as an embedding's `padding_idx` cuts a part of the first argument's gradient on purpose."""
        followed = self._writer.inside is None and torch.is_grad_enabled() and reads.live[0]
        if followed and 0 not in reads.cuts:
            altered = operators.altered_gradient(call.schema, call.args, call.kwargs)
            if altered is not None:
                reads.cuts[0] = self._writer.cuts.deliberate(altered.feature, altered.passes)

    def _run(self, call: _OperatorCall) -> Any:
        if self._options.widen and products.is_slow(call.func, call.args):
            self._tape.widened = True
            return products.widened(call.func, call.args, call.kwargs)
        return call.func(*call.args, **call.kwargs)

    # After it has run

    def _collect_results(self, call: _OperatorCall, returned: list[Tensor]) -> _OperatorResults:
        is_new = [not self._writer.buffers.knows(tensor) for tensor in returned]
        changed = [tensor for tensor, new in zip(returned, is_new, strict=True) if new] + call.written
        if changed and operators.is_uninitialised(call.schema):
            self._initialise(changed[0])
        return _OperatorResults(returned, is_new, changed)

    def _initialise(self, tensor: Tensor) -> None:
        """Fill the result of `torch.empty`, whose contents would otherwise differ from run to run."""
        if _torch.is_dense(tensor):
            poison = self._options.poison and measures.is_float(tensor.dtype)
            tensor.fill_(math.nan if poison else 0)

    def _note_draw(self, call: _OperatorCall, reads: _OperatorReads, results: _OperatorResults) -> None:
        """Offer a random draw to `Options.draws`, and list its live parameters if they get no gradient."""
        writer = self._writer
        if self._options.draws is not None:
            self._options.draws(call.schema, call.args, results.changed, call.place.site if writer.in_forward else None)
        if writer.in_plain_forward() and operators.drops_gradient(call.schema, reads.differentiable):
            for tensor, live in zip(call.tensors, reads.live, strict=True):
                if live and not _is_among(tensor, call.written):
                    self._tape.samples.append(Escape(call.schema.name, call.place, writer.mark(tensor)))

    def _make_op(self, call: _OperatorCall, reads: _OperatorReads, results: _OperatorResults) -> Op:
        """The call as the tape has it: with refs for its tensors, and the shadow's devices for its own."""
        table = self._writer.buffers
        outs = [
            table.ref(tensor, made=True) if new else None
            for tensor, new in zip(results.returned, results.is_new, strict=True)
        ]
        writes = list(map(table.ref, call.written + call.statistics))
        if call.schema.outs:  # an `out=` tensor may have been resized since it was read
            for tensor, ref in zip(call.written, writes, strict=False):
                reads.refs[_last_index(tensor, call.tensors)] = ref
        supply = iter(reads.refs)
        arguments = substitute((tuple(call.args), call.kwargs), Tensor, lambda _: next(supply))
        args, kwargs = substitute(arguments, torch.device, placement.device_for)
        node = self._writer.current_node()
        return Op(call.func, args, kwargs, reads.refs, writes, outs, tuple(reads.live), call.place, node)

    def _note_writes(self, call: _OperatorCall, op: Op, reads: _OperatorReads, results: _OperatorResults) -> None:
        """Bring the buffers that the call made or changed up to date."""
        writer = self._writer
        for ref in op.writes:
            ref.buffer.written = True
        if call.schema.name == "clone" and (op.reads[0].conj or op.reads[0].neg):
            writer.cuts.resolved.update(ref.buffer for ref in op.results)
        for tensor, ref in zip(results.changed + call.statistics, op.results, strict=True):
            writer.buffers.settle(tensor, ref.buffer)
            if reads.differentiable and measures.is_float(ref.dtype) and not _is_among(tensor, call.statistics):
                ref.buffer.live = True
                writer.cuts.wrote(tensor, ref.buffer, writer.inside)

    def _add_op(self, op: Op, reads: _OperatorReads) -> None:
        self._writer.add(op)
        # A cut value that only decides an index or a mask has no gradient to lose.
        if reads.cuts and any(measures.is_float(ref.dtype) for ref in op.results):
            for index, cut in reads.cuts.items():
                cut.reads.append((op, index))

    def _add_loads(self, call: _OperatorCall, op: Op, reads: _OperatorReads, results: _OperatorResults) -> None:
        """Keep the results of a random or foreign operator, since a replay cannot compute them."""
        writer = self._writer
        random = not call.foreign
        loads = [writer.load(ref, tensor) for ref, tensor in zip(op.results, results.changed, strict=False)]
        for load in loads:
            load.random = random
        if call.schema.name in _MASKING_DRAWS:
            _rewrite_as_product(op, call)
            writer.add(op)
        elif reads.differentiable:
            kind = "random operator" if random else "operator"
            write = HiddenWrite(f"the {kind} {call.schema.name}", reads.recall, random)
            for load in loads:
                if measures.is_float(load.ref.dtype):
                    writer.report_hidden_write(load, write)

    def _trace_non_finite(self, first_entry: int, reads: _OperatorReads, results: _OperatorResults) -> None:
        """If the call produced NaN or infinity, record for each of its entries which reads had some already."""
        floats = [tensor for tensor in results.changed if measures.is_float(tensor.dtype)]
        if not all(map(measures.all_finite, floats)):
            for position in range(first_entry, len(self._tape.entries)):
                self._tape.spoiled[position] = reads.non_finite

    def _await_node(self, call: _OperatorCall, op: Op, results: _OperatorResults) -> None:
        """Have the results noted as outputs of the node that autograd is about to make for this call."""
        if not torch.is_grad_enabled():
            self._writer.made_without_grad(op)
            return
        # A write into a view gives its base a new node too.
        bases = [base for base in map(_torch.view_base, call.written) if base is not None]
        self._writer.note_later(bases + results.returned + call.written, call.place, op)


def _rewrite_as_product(op: Op, call: _OperatorCall) -> None:
    """Make a dropout into `input * mask * scale`, so that a replay keeps the draw and still follows the input."""
    scale = 1.0
    if call.schema.name == "native_dropout" and call.args[1] < 1:
        scale = 1 / (1 - call.args[1])
    source = op.reads[0]
    mask = op.results[1]
    op.func = aten.native_dropout_backward.default  # which computes just that product
    op.args = (source, mask, scale)
    op.kwargs = {}
    op.reads = [source, mask]
    op.live = (op.live[0], False)
    op.writes = []
    op.outs = op.outs[:1]


def _non_finite(tensors: list[Tensor], refs: list[Ref]) -> list[Ref]:
    """The refs of the tensors that hold NaN or infinity."""
    pairs = zip(tensors, refs, strict=True)
    return [ref for tensor, ref in pairs if measures.is_float(ref.dtype) and not measures.all_finite(tensor)]


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    """By identity, since `in` would compare the values."""
    return bool(others) and any(tensor is other for other in others)


def _last_index(tensor: Tensor, others: list[Tensor]) -> int:
    return max(index for index, other in enumerate(others) if other is tensor)
