"""Values that cross between torch and Python while a run is recorded.

A replay runs none of the user's Python, so whatever Python computes from a tensor is a constant on the tape. The
checks must know of each such crossing, or they would take that constant for the truth.
"""

from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._shadow.tape import Escape
from gradproof._shadow.writer import TapeWriter

_COPYING_EXITS = ("item", "tolist")
"""These give Python a copy. Every other exit gives it the tensor's address, through which it may also write."""


def note_literal(writer: TapeWriter, tensor: Tensor) -> None:
    """A tensor was made from Python or NumPy values, as by `torch.tensor`."""
    if writer.knows(tensor):
        return
    writer.buffers.ref(tensor, literal=True)
    if writer.options.calls and measures.is_float(tensor.dtype):
        writer.tape.literals.append(writer.mark(tensor, native=True))
    node = writer.custom_node()
    if node is not None and tensor.is_floating_point():
        node.literal_eps = max(node.literal_eps, measures.eps(tensor.dtype))


def note_escape(writer: TapeWriter, how: str, tensor: Tensor) -> None:
    """A tensor's values leave torch, through a method such as `item`, `numpy` or `data_ptr`."""
    if not _torch.is_dense(tensor) or _torch.in_transform():
        return
    writer.meet(tensor)
    ref = writer.read(tensor, force=how != "item")  # a loop may call `item` on each element of a large tensor
    if how not in _COPYING_EXITS:
        writer.buffers.expose(ref.buffer)
    if not measures.is_float(ref.dtype):
        note_steering(writer, tensor)
        return
    if writer.options.calls:
        writer.tape.exits.append(writer.mark(tensor))
    if ref.buffer.live:
        _note_live_escape(writer, how, tensor)


def _note_live_escape(writer: TapeWriter, how: str, tensor: Tensor) -> None:
    """A custom node has its own backward for what it computes outside torch. Elsewhere a gradient may be lost."""
    node = writer.custom_node()
    if node is not None:
        node.make_opaque(f"{how}()" if how.isidentifier() else how)
    elif writer.in_forward:
        writer.tape.escapes.append(Escape(how, writer.place(), writer.mark(tensor)))


def note_steering(writer: TapeWriter, tensor: Tensor) -> None:
    """A mask or a count decides a shape or a Python branch, which a replay cannot decide anew."""
    node = writer.custom_node()
    wanted = node is not None or writer.options.calls
    if not wanted or measures.is_float(tensor.dtype):
        return
    mark = writer.mark(tensor, native=True)
    writer.tape.steering.append(mark)
    if node is not None:
        node.steering.append(mark)
