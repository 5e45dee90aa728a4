"""Makes a node of the graph, or the whole subject, into something that can be run again on other inputs."""

from contextlib import nullcontext

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._gradients.quadrature import OpaqueKernel
from gradproof._numerics import measures
from gradproof._run import user_code
from gradproof._run.subject import Results, Subject
from gradproof._shadow.operands import flatten, substitute
from gradproof._shadow.recording import Recording
from gradproof._shadow.replay import overwrite
from gradproof._shadow.tape import Edge, Node, Recall


def of_subject(subject: Subject, recording: Recording) -> OpaqueKernel:
    """The whole subject as a kernel. Its inputs are the leaves, which are changed in place under the guard."""
    subject.guard.reset()

    def run(values: dict[int, Tensor], cotangents: list[Tensor]) -> Results:
        def set_leaves() -> None:
            for number, value in values.items():
                overwrite(subject.leaves[number].data, value)

        return subject.seeded(cotangents).run(set_leaves)

    inputs = [leaf.detach().clone() for leaf in subject.leaves]
    return OpaqueKernel(inputs, subject.cotangents or [], run, measures.eps(recording.lowest_dtype))


def of_node(subject: Subject, node: Node, recall: Recall) -> OpaqueKernel:
    """One node as a kernel, on the arguments that it had in the run."""
    call = _RepeatedCall(subject, recall)
    outputs = [output.detach() for output in call.forward({})[0]]
    dtypes = [tensor.dtype for tensor in call.inputs + outputs]
    if recall.autocast:
        _, autocast_dtype = recall.autocast
        dtypes.append(autocast_dtype)
    return OpaqueKernel(call.inputs, _cotangents(subject, node, outputs), call.run, max(map(measures.eps, dtypes)))


def input_edges(node: Node, recall: Recall, kernel: OpaqueKernel) -> list[Edge | None]:
    """Where in the graph the gradient of each input of a node's kernel goes."""
    edges = [edge for edge in node.inputs if edge is not None]
    by_id = dict(zip(map(id, _differentiable_arguments(recall)), edges, strict=False))
    return [by_id.get(id(tensor)) for tensor in kernel.inputs]


class _RepeatedCall:
    """Makes a recorded call again. Its `inputs` are the distinct dense arguments that require a gradient."""

    def __init__(self, subject: Subject, recall: Recall) -> None:
        self._subject = subject
        self._recall = recall
        distinct = {id(tensor): tensor for tensor in _differentiable_arguments(recall) if _torch.is_dense(tensor)}
        self.inputs = list(distinct.values())

    def forward(self, values: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs that require a gradient, and the new leaves that stand for the inputs."""
        recall = self._recall
        leaves = {id(tensor): _new_leaf(tensor, values.get(number)) for number, tensor in enumerate(self.inputs)}
        # The kernel gets copies, since it may work in place.
        args, kwargs = substitute((recall.args, recall.kwargs), Tensor, lambda arg: leaves.get(id(arg), arg).clone())
        self._subject.guard.reseed()
        with torch.autocast(*recall.autocast) if recall.autocast else nullcontext():
            result = user_code.forward(recall.function, args, kwargs)
        return [output for output in flatten(result) if output.requires_grad], list(leaves.values())

    def run(self, values: dict[int, Tensor], cotangents: list[Tensor]) -> Results:
        """One forward and backward. If the outputs have other shapes than the cotangents, there are no gradients."""
        outputs, leaves = self.forward(values)
        kept = [output.detach().clone() for output in outputs]
        if [output.shape for output in outputs] != [cotangent.shape for cotangent in cotangents]:
            return Results(kept, [])
        return Results(kept, user_code.backward(outputs, [cotangent.clone() for cotangent in cotangents], leaves))


def _differentiable_arguments(recall: Recall) -> list[Tensor]:
    return [tensor for tensor in flatten((recall.args, recall.kwargs)) if tensor.requires_grad]


def _new_leaf(tensor: Tensor, value: Tensor | None) -> Tensor:
    """A leaf with the tensor's layout, and with its values unless others are given."""
    leaf = tensor.detach() if value is None else tensor.detach().clone().copy_(value)
    return leaf.requires_grad_()


def _cotangents(subject: Subject, node: Node, outputs: list[Tensor]) -> list[Tensor]:
    """Random ones, which weigh all outputs alike, unless the check is about one row of the Jacobian."""
    in_run = [node.grad_outputs.get(number) for number in sorted(node.outputs)]
    cotangents = []
    for position, output in enumerate(outputs):
        mark = in_run[position] if position < len(in_run) else None
        if mark is None or mark.native is None:  # an output that the run never used may have no backward at all
            cotangents.append(torch.zeros_like(output))
            continue
        if subject.one_row:
            cotangent = measures.dense(mark.native).to(output.device)
        else:
            cotangent = measures.random_signed_sizes(output, subject.generator)
        cotangents.append(torch.where(output.isfinite(), cotangent, 0).contiguous())
    return cotangents
