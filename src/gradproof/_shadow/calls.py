"""The calls of a model as a `Run` whose tensors are on the tape, so that the shadow can replay any of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import tree
from gradproof._run.capture import Boundary, Capture, Modes
from gradproof._run.model import Call, CodeLine, MicroBatch, Port, Run
from gradproof._run.values import Value
from gradproof._shadow.recorder import TapeRecorder
from gradproof._shadow.tape import Edge, Load, Mark, Node, Op, Tape


@dataclass(eq=False, repr=False, kw_only=True)
class TapedPort(Port):
    """A port that also knows its place on the tape, and in the autograd graph if it requires a gradient.

    Attributes:
        base_edge: If it is a view of another tensor, that one's place in the graph.
        is_reshape: It has all the elements of that tensor, in the same order.
    """

    mark: Mark
    edge: Edge | None
    base_edge: Edge | None = None
    is_reshape: bool = False

    @property
    def gets_gradient(self) -> bool:
        return self.edge is not None and self.edge.number in self.edge.node.grad_outputs


@dataclass(eq=False, repr=False, kw_only=True)
class TapedCall(Call):
    """A call that also knows its module, if it is not a plain function, and its positions on the tape.

    Attributes:
        recomputed: Checkpointing ran its module again in the backward.
    """

    module: nn.Module | None = None
    span: range = range(0)
    recomputed: bool = False


class State(NamedTuple):
    """As the result of a call, this stands for those of its tensors that the run has changed so far, by name.

    Attributes:
        replaced: They have taken the place of another tensor, or of none.
        kept: They were there before the run, and count only if something has written to them.
    """

    replaced: dict[str, Tensor]
    kept: dict[str, Tensor]


def mark_of(port: Port) -> Mark:
    """Where a port of a taped run is on the tape."""
    assert isinstance(port, TapedPort)
    return port.mark


def edge_of(port: Port) -> Edge | None:
    """Where a port of a taped run is in the autograd graph."""
    assert isinstance(port, TapedPort)
    return port.edge


def gradient_edges(ports: Sequence[Port], calls: Sequence[Call | None]) -> list[Edge | None]:
    """The edges that the gradients of one tensor take in several runs. For an output, give the `calls` that return it.

    Once a view is changed in place, autograd sends the gradient past it to its base. `nn.Linear` returns such a view.
    """
    taped = [port for port in ports if isinstance(port, TapedPort)]
    bases = [_bypassing_edge(port, call) for port, call in zip(taped, calls, strict=True)]
    layouts = {(ref.shape, ref.stride, ref.offset, ref.buffer.size) for ref in (port.mark.ref for port in taped)}
    are_alike = all(bases) and len(layouts) == 1
    return [
        base if base and (are_alike or port.is_reshape) else port.edge for port, base in zip(taped, bases, strict=True)
    ]


def _bypassing_edge(port: TapedPort, call: Call | None) -> Edge | None:
    base = port.base_edge
    if base is None or port.gets_gradient or not port.mark.ref.buffer.written:
        return None
    return base if call is None or call.site in base.node.place.stack else None


def span_of(call: Call) -> range:
    """The tape positions of a taped call's forward."""
    assert isinstance(call, TapedCall)
    return call.span


class TapeCapture(Capture[TapedCall]):
    """Marks each call's tensors on the recorder's tape, with their real values."""

    def __init__(self, recorder: TapeRecorder) -> None:
        super().__init__(Run(micro_batches=[MicroBatch()]))
        self._recorder = recorder

    def around(self, site: str, module: nn.Module | None, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make one call, and capture it."""
        if _torch.in_transform():
            return run(*args, **kwargs)
        call, depth = TapedCall(site, module=module), len(self.open_calls)
        entries = self._recorder.tape.entries
        try:
            self.enter(call, module, Modes.now(), args, kwargs)
            start = len(entries)
            result = run(*args, **kwargs)
            self.leave(result)
        finally:
            self.unwind(depth)
        call.span = range(start, len(entries))
        return result

    def finish(self, recomputed: set[str | None]) -> Run:
        """The run, with what the tape shows of each call's own code. `recomputed` are the paths that ran again."""
        batch = self.run.micro_batches[0]
        batch.inputs = batch.calls[0].inputs
        calls = {call.site: call for call in batch.walk() if isinstance(call, TapedCall)}
        for call in calls.values():
            call.recomputed = call.path in recomputed
        _describe_own_code(calls, self._recorder.tape)
        return self.run

    def take_inputs(self, args: Any, kwargs: Any) -> Boundary:
        return self._marked(tree.argument_tensors(args, kwargs))

    def take_outputs(self, result: Any) -> Boundary:
        boundary = self._marked(self._changed(result) if isinstance(result, State) else tree.tensors(result, "output"))
        ports = [port for port in boundary.ports.values() if isinstance(port, TapedPort)]
        self._recorder.graph.measured.update(
            edge.node for port in ports for edge in (port.edge, port.base_edge) if edge
        )
        return boundary

    def _changed(self, state: State) -> list[tuple[str, Tensor]]:
        with self._recorder.paused():
            return [*state.replaced.items(), *(each for each in state.kept.items() if self._was_written(each[1]))]

    def _was_written(self, tensor: Tensor) -> bool:
        recorder = self._recorder
        if not _torch.is_dense(tensor) or not recorder.knows(tensor):
            return False
        # A search for writes through a raw pointer reads the whole tensor, which is too slow for all parameters.
        ref = recorder.buffers.ref(tensor) if isinstance(tensor, nn.Parameter) else recorder.read(tensor, force=True)
        has_new_memory = ref.buffer.key is None and tensor.is_leaf  # as after `tensor.data = other`
        return ref.buffer.written or has_new_memory

    def _marked(self, tensors: list[tuple[str, Tensor]]) -> Boundary:
        with self._recorder.paused():
            self._recorder.flush()
            return Boundary({name: self._port(t) for name, t in tensors if _torch.is_dense(t) and t.numel()})

    def _port(self, tensor: Tensor) -> TapedPort:
        recorder, edge = self._recorder, None
        recorder.meet(tensor)
        if tensor.requires_grad and recorder.inside is None:  # within a custom Function there is no graph
            recorder.note(tensor, recorder.place())
            edge = recorder.graph.edge(tensor)
        mark = recorder.mark(tensor, native=True)
        assert mark.kept is not None
        value = Value(tensor.dtype, list(tensor.shape), mark.kept.tensor)
        port = TapedPort(value, requires_grad=edge is not None, mark=mark, edge=edge)
        if edge is not None and (base := _torch.view_base(tensor)) is not None and base.dtype == tensor.dtype:
            port.base_edge, port.is_reshape = recorder.graph.edge(base), _is_reshape(tensor, base)
        return port


def _is_reshape(view: Tensor, base: Tensor) -> bool:
    return view.is_contiguous() and base.is_contiguous() and view.numel() == base.numel()


def _describe_own_code(calls: dict[str, TapedCall], tape: Tape) -> None:
    for entry in tape.entries[: tape.forward_end]:
        if isinstance(entry, Op) and entry.place.site in calls:
            _note_dtypes(calls[entry.place.site], entry)
        elif isinstance(entry, Load) and entry.random and entry.place.site in calls:
            calls[entry.place.site].draws_random = True
    for node in tape.nodes:
        if node.place.site in calls:
            _note_node(calls[node.place.site], node)
    stops = _stop_gradients(tape)
    for site, call in calls.items():
        call.stop_gradients = stops.get(site, [])
        call.dead_ends = call.dead_ends or 0


def _stop_gradients(tape: Tape) -> dict[str, list[CodeLine]]:
    """By call site. One whose values nothing reads stops no gradient."""
    found: dict[str, list[CodeLine]] = {}
    for cut in tape.cuts:
        if cut.reads:
            source = None if cut.place.line is None else str(cut.place.line)
            found.setdefault(cut.place.site, []).append(CodeLine(cut.documented or cut.how, source))
    return found


def _note_node(call: Call, node: Node) -> None:
    call.custom_backward |= node.custom
    if node.grad_outputs and not node.custom and not node.leaf:  # the backward ran it
        call.dead_ends = (call.dead_ends or 0) + sum(edge is None for edge in node.inputs)


def _note_dtypes(call: Call, op: Op) -> None:
    for ref in op.results:
        if ref.dtype is not call.coarsest_dtype and measures.is_coarser(ref.dtype, call.coarsest_dtype):
            call.coarsest_dtype = ref.dtype
            call.coarsest_source = None if op.place.line is None else str(op.place.line)
