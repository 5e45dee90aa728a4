"""Each call of a module on the tape: its span, and the tensors that went in and came out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from gradproof import _torch
from gradproof._run import tree
from gradproof._run.nested import Nested
from gradproof._shadow.tape import Edge, Mark

if TYPE_CHECKING:
    from gradproof._shadow.recorder import Recorder


class Port(NamedTuple):
    """A tensor at the boundary of a call, with its real values. It has an `edge` if it requires a gradient."""

    mark: Mark
    edge: Edge | None


@dataclass(eq=False)
class Call(Nested):
    """One call site in one run. The root of a plain function has no module.

    Attributes:
        recomputed: Checkpointing ran its module again in the backward.
    """

    site: str
    module: nn.Module | None
    parent: "Call | None"
    inputs: dict[str, Port] = field(default_factory=dict)
    outputs: dict[str, Port] = field(default_factory=dict)
    children: "list[Call]" = field(default_factory=list)
    span: range = range(0)
    recomputed: bool = False

    @property
    def path(self) -> str:
        """The module's path, without the number of the call."""
        return self.site.partition("#")[0]

    @property
    def type(self) -> str:
        """The name of the module's class."""
        return "function" if self.module is None else type(_torch.unwrapped(self.module)).__name__


class CallWatcher:
    """The part of the recorder that sits around modules. `root` is set once the subject has been called."""

    def __init__(self, recorder: "Recorder") -> None:
        self.root: Call | None = None
        self._recorder = recorder
        self._open: Call | None = None

    def around(self, site: str, module: nn.Module | None, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make one call, and record it."""
        if _torch.in_transform():
            return run(*args, **kwargs)
        entries, parent = self._recorder.tape.entries, self._open
        call = Call(site, module, parent, self._ports(tree.tensors(args, "args") + tree.tensors(kwargs, "kwargs")))
        if parent is None:
            self.root = call
        else:
            parent.children.append(call)
        start, self._open = len(entries), call
        try:
            result = run(*args, **kwargs)
        finally:
            self._open = parent
        call.outputs = self._ports(tree.tensors(result, "output"))
        call.span = range(start, len(entries))
        return result

    def _ports(self, tensors: list[tuple[str, Tensor]]) -> dict[str, Port]:
        recorder, ports = self._recorder, {}
        with recorder.paused():
            recorder.flush()
            for name, tensor in tensors:
                if _torch.is_dense(tensor) and tensor.numel():
                    recorder.meet(tensor)
                    tracked = tensor.requires_grad and recorder.inside is None
                    if tracked:
                        recorder.note(tensor, recorder.place())
                    edge = recorder.graph.edge(tensor) if tracked else None
                    ports[name] = Port(recorder.mark(tensor, native=True), edge)
        return ports
