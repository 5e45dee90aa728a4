"""Notices a forward that hands a part of its work to another thread.

Torch shows each thread only its own operators, so the tape would take that part for a constant, and a check would
blame the gradient that it cannot explain.
"""

from torch import Tensor

from gradproof import _torch
from gradproof._report.words import listing
from gradproof._run.subject import Subject
from gradproof._shadow import graph

_WAY_OUT = "Torch does not show a check what another thread computes. Run that part in the calling thread."


def require_modules_seen(subject: Subject) -> None:
    """Raise `NotInterceptedError` if a module of the last forward ran in another thread."""
    if paths := list(dict.fromkeys(subject.sites.in_other_threads)):
        raise _torch.NotInterceptedError(f"The forward runs {listing(paths)} in another thread. {_WAY_OUT}")


def require_graph_seen(subject: Subject, with_gradient: list[Tensor]) -> None:
    """The same for plain operators. `with_gradient` are the leaves that the recorded backward reached.

    Their results look like tensors that the user computed before the check, except that each run makes new ones.
    """
    computed = {leaf.grad_fn for leaf in with_gradient if leaf.grad_fn is not None}
    if not computed:
        return
    subject.reset()
    with _torch.eager():
        outputs = subject.forward()  # in torch 2.8 a custom node lives only as long as they do
    if not computed <= graph.all_nodes([output.grad_fn for output in outputs]):
        raise _torch.NotInterceptedError(f"The forward computes a part of its result in another thread. {_WAY_OUT}")
