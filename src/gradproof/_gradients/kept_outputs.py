"""Finds results that a forward leaves on a module instead of returning them, such as a router's auxiliary loss."""

from torch import Tensor, nn

from gradproof import _torch
from gradproof._run.subject import KeptOutput, Subject
from gradproof._shadow import graph
from gradproof._shadow.recording import Recording


def find(subject: Subject, recording: Recording) -> list[KeptOutput]:
    """The attributes and buffers that lead to a weight or a custom backward which the outputs do not lead to.

    Any other is only an activation that is kept to be looked at.
    """
    if subject.loss is not None or not _leaves_something_out(recording):
        return []
    subject.reset()
    first_number = _torch.last_node_number() + 1
    with _torch.eager():
        outputs = subject.forward()  # in torch 2.8 a custom node lives only as long as they do
    reached = graph.all_nodes([output.grad_fn for output in outputs])
    found = []
    for path, module in subject.sites.modules().items():
        for key, value in [*_torch.plain_attributes(module).items(), *module.named_buffers(recurse=False)]:
            if _is_new_result(value, first_number) and any(map(_matters, graph.all_nodes([value.grad_fn]) - reached)):
                found.append(KeptOutput(f"{path}.{key}".removeprefix("."), module, key))
    return found


def _leaves_something_out(recording: Recording) -> bool:
    """Whether the forward used a weight or ran a custom node that the backward did not reach."""
    tape = recording.tape
    ops = tape.ops(range(tape.forward_end))
    in_graph = set(tape.nodes)
    if any(op.node is not None and op.node not in in_graph for op in ops):
        return True
    unreached = {leaf.value.ref.buffer for leaf in recording.leaves if leaf.gradient is None}
    return bool(unreached) and any(ref.buffer in unreached for op in ops for ref in op.reads)


def _is_new_result(value: object, first_number: int) -> bool:
    if not isinstance(value, Tensor) or value.grad_fn is None:
        return False
    return _torch.node_number(value.grad_fn) >= first_number


def _matters(node: graph.TorchNode) -> bool:
    return _torch.is_custom(node) or isinstance(_torch.leaf_of(node), nn.Parameter)
