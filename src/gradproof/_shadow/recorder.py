"""Records one real run on a tape. The user's code keeps its own dtypes and memory throughout.

No single hook of torch shows all that happens in a run, so several watchers report to one `TapeWriter`:

    dispatch.py        each operator
    functions.py       the forward of each custom `autograd.Function`
    graph.py           the autograd graph, and the backward of each node
    cuts.py            `detach()`, `no_grad` and the other ways out of the graph
    python_values.py   values that go to Python or NumPy, or come from there

`tape.py` defines the words that they use: tape, buffer, ref, mark, live, opaque and steering.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._run.guard import Guard
from gradproof._run.sites import Sites
from gradproof._shadow import python_values
from gradproof._shadow.dispatch import OperatorWatcher
from gradproof._shadow.functions import FunctionWatcher
from gradproof._shadow.options import Options
from gradproof._shadow.tape import Mark
from gradproof._shadow.writer import TapeWriter

_NEEDED = (
    _torch.OPERATORS,
    _torch.NODE_HOOKS,
    _torch.MODULE_CALLS,
    _torch.GRAD_MODE,
    _torch.DETACH_IN_PLACE,
    _torch.NEW_PARAMETERS,
    _torch.EXITS,
)


class TapeRecorder(TapeWriter):
    """Writes what runs under `recording()` to `tape`. Call `end_forward` between the forward and the backward."""

    def __init__(self, guard: Guard, sites: Sites, options: Options) -> None:
        for interception in _NEEDED:  # now, so that no probe runs in the middle of a recording
            interception.require()
        super().__init__(guard, sites, options)
        self._node_hooks = ExitStack()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the operators of this thread."""
        thread = threading.get_ident()

        def on_exit(how: str, tensor: Tensor) -> Tensor:
            if threading.get_ident() == thread and not self.busy:
                with self.paused():
                    python_values.note_escape(self, how, tensor)
            return tensor

        with ExitStack() as stack:
            stack.enter_context(_torch.eager())
            # The watchers listen to this thread alone, and a GPU's backward would run on another.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.options.plain:
                stack.enter_context(_torch.plain_kernels())
            stack.enter_context(_torch.FUNCTIONS.installed_if_working(FunctionWatcher(self)))
            stack.enter_context(_torch.EXITS.installed(on_exit))
            stack.enter_context(self.cuts.watching())
            stack.enter_context(self._node_hooks)
            stack.enter_context(_torch.OPERATORS.installed(OperatorWatcher(self)))
            yield

    def end_forward(self, outputs: Sequence[Tensor]) -> list[Mark]:
        """Close the forward, and mark its outputs."""
        with self.paused():
            self.flush()
            for output in outputs:
                self.meet(output)
                self.note(output, self.place())
            marks = [self.mark(output, native=True) for output in outputs]
            self.graph.close(outputs, self._node_hooks, self.options)
        self.in_forward = False
        self.tape.forward_end = len(self.tape.entries)
        return marks

    def seed(self, tensor: Tensor) -> Mark:
        """Take a tensor as a cotangent: a gradient that the backward starts from."""
        with self.paused():
            self.buffers.ref(tensor, literal=True).buffer.live = True
        return self.mark(tensor)
