"""A softmax in Triton, forward and backward. Without a GPU it runs in Triton's interpreter.

gradproof op softmax examples/triton_softmax.py:right
gradproof op softmax examples/triton_softmax.py:zero_padded
"""

import functools
import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import triton
import triton.language as tl


@triton.jit
def forward_kernel(x, y, rows, width, PADDING: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    places, inside = tl.minimum(row, rows - 1) * width + column, column < width
    scores = tl.where(inside, tl.load(x + places, mask=inside).to(tl.float32), PADDING)
    powers = tl.exp(scores - tl.max(scores, 1)[:, None])
    tl.store(y + places, powers / tl.sum(powers, 1)[:, None], mask=inside & (row < rows))


@triton.jit
def backward_kernel(y, dy, dx, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    places, inside = row * width + column, (row < rows) & (column < width)
    p = tl.load(y + places, mask=inside, other=0.0).to(tl.float32)
    g = tl.load(dy + places, mask=inside, other=0.0).to(tl.float32)
    tl.store(dx + places, p * (g - tl.sum(p * g, 1)[:, None]), mask=inside)


def launch(kernel, *tensors, **constants):
    width = tensors[0].shape[-1]
    if tensors[0].numel():
        rows, block = tensors[0].numel() // width, triton.next_power_of_2(width)
        together = min(triton.next_power_of_2(rows), max(1, 4096 // block))
        kernel[(triton.cdiv(rows, together),)](*tensors, rows, width, **constants, ROWS=together, BLOCK=block)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, padding):
        x = x.contiguous()
        y = torch.empty_like(x)
        launch(forward_kernel, x, y, PADDING=padding)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        launch(backward_kernel, y, dy.contiguous(), dx)
        return dx, None


def softmax(x, dim, padding):
    return Softmax.apply(x.movedim(dim, -1), padding).movedim(-1, dim)


right = functools.partial(softmax, padding=float("-inf"))
zero_padded = functools.partial(softmax, padding=0.0)  # the lanes past the end of a row then join its sum
