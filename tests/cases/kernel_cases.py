"""Kernels with one planted fault each. `make(buggy)` returns `(kernel, reference, samples)`.

KERNELS maps a name to `make`, the kind of the finding, and words that its message must hold.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

from tests.cases.awkward_cases import custom


def draw(*shape, seed=0, grad=False):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_(grad)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def packed(x):
    """What a kernel sees that takes a tensor's address for packed memory."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


def wide_rows_only(buggy):
    def kernel(x):
        y = x.tanh()
        if buggy and x.shape[-1] >= 16:
            y[..., 11] *= 1.001
        return y

    return kernel, torch.tanh, [(draw(4, 6),)]


def one_combiner(buggy):
    def reference(x, combiner):
        return x.sum(0) if combiner == "sum" else x.mean(0)

    def kernel(x, combiner):
        return (wide(x).sum(0) / (1 if combiner == "sum" else len(x) + buggy)).to(x.dtype)

    return kernel, reference, [(draw(9, 5), "sum"), (draw(9, 5), "mean")]


def strides_ignored(buggy):
    return (lambda a, b: a * (packed(b) if buggy else b)), torch.mul, [(draw(6, 10), draw(6, 10, seed=1))]


def offset_ignored(buggy):
    return (lambda x: x.as_strided(x.shape, x.stride(), 0 if buggy else None).exp()), torch.exp, [(draw(6, 10),)]


def tiny_outputs(buggy):
    return (lambda x: x.exp() * (1.01 if buggy else 1)), torch.exp, [(draw(8, 20) - 40,)]


def one_quiet_row(buggy):
    x = draw(8, 64) * torch.logspace(0, -14, 8)[:, None]
    return (lambda x: 3 * (x.masked_fill(x.abs() < 1e-11, 0) if buggy else x)), (lambda x: x * 3), [(x,)]


def input_used_as_scratch(buggy):
    return (lambda x: (x if buggy else x.clone()).mul_(2) + 1), (lambda x: 2 * x + 1), [(draw(5, 7),)]


def writes_past_the_end(buggy):
    def kernel(x):
        if buggy and x.numel() and x.is_contiguous():
            x.as_strided((x.numel() + 1,), (1,))[-1] = 0
        return -x

    return kernel, torch.neg, [(draw(5, 7),)]


def unwritten_zeros(buggy):
    def kernel(x):
        out = torch.empty_like(x) if buggy else torch.zeros_like(x)
        out[x > 0] = x[x > 0]
        return out

    return kernel, torch.relu, [(draw(64, 1024),)]


def reused_output(buggy):
    buffers = {}

    def kernel(x):
        out = buffers.setdefault((x.shape, x.dtype), torch.empty(x.shape, dtype=x.dtype)).copy_(x.sin())
        return out if buggy else out.clone()

    return kernel, torch.sin, [(draw(5, 7),)]


def accumulator_not_reset(buggy):
    sums = {}

    def kernel(x):
        total = sums.setdefault((len(x), x.dtype), x.new_zeros(len(x)))
        return (total if buggy else total.zero_()).add_(x.sum(1)).clone()

    return kernel, (lambda x: x.sum(1)), [(draw(5, 7),)]


def cached_by_shape(buggy):
    cache = {}
    return (
        (lambda x: cache.setdefault((x.shape, x.dtype), x.cos()).clone() if buggy else x.cos()),
        torch.cos,
        [(draw(5, 7),)],
    )


def squeezed(buggy):
    return (lambda x: x.sum(1, keepdim=True).squeeze(*(() if buggy else (1,)))), (lambda x: x.sum(1)), [(draw(5, 7),)]


def left_in_float32(buggy):
    return (lambda x: wide(x).sigmoid().to(wide(x).dtype if buggy else x.dtype)), torch.sigmoid, [(draw(5, 7),)]


def halves_rounded_up(buggy):
    x = (draw(16, 16) * 8).round() / 2
    return (lambda x: (x + 0.5).floor() if buggy else x.round()), torch.round, [(x,)]


def sum_in_half(buggy):
    def kernel(x):
        total = (x if buggy else wide(x)).new_zeros(x.shape[1])
        for block in x.split(2):
            total = total + block.to(total.dtype).sum(0)
        return total.to(x.dtype)

    return kernel, (lambda x: x.sum(0)), [(draw(40, 6).abs(),)]


def state_in_half(buggy):
    def running(x, widen):
        total = widen(x[0])
        for row in x[1:]:
            total = total + row
        return total.to(x.dtype)

    x = draw(300, 6).abs().bfloat16()
    return (lambda x: running(x, torch.clone) if buggy else x.sum(0)), (lambda x: running(x, wide)), [(x,)]


def tanh_for_erf(buggy):
    def kernel(x):
        return F.gelu(x, approximate="tanh") if buggy else 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))

    return kernel, F.gelu, [(3 * draw(8, 33, grad=True),)]


def wrong_eps(buggy):
    def kernel(x, shape, weight):
        h = wide(x)
        h = (h - h.mean(-1, keepdim=True)) / (h.var(-1, correction=0, keepdim=True) + (1e-6 if buggy else 1e-5)).sqrt()
        return (h * weight).to(x.dtype)

    def reference(x, shape, weight):
        return F.layer_norm(wide(x), shape, wide(weight)).to(x.dtype)

    return kernel, reference, [(draw(6, 48, grad=True), (48,), draw(48, seed=1, grad=True))]


def square_only(buggy):
    def kernel(a, b):
        k = min(a.shape) if buggy else a.shape[1]
        return a[:, :k] @ b[:k]

    return kernel, torch.matmul, [(draw(12, 12), draw(12, 12, seed=1))]


def backward_drops_tail(buggy):
    def backward(x, g):
        result = g * x.cos()
        if buggy:
            result[len(x) // 8 * 8 :] = 0
        return result

    return custom(torch.sin, backward), torch.sin, [(draw(16, 5),)]


def backward_ignores_strides(buggy):
    return custom(torch.sin, lambda x, g: (packed(g) if buggy else g) * x.cos()), torch.sin, [(draw(6, 5, grad=True),)]


def backward_overwrites(buggy):
    def backward(x, g):
        return (g.data if buggy else g.clone()).mul_(x.cos()).clone()

    return custom(torch.sin, backward), torch.sin, [(draw(6, 5, grad=True),)]


def weight_detached(buggy):
    samples = [(draw(6, 5, grad=True), draw(5, seed=1, grad=True))]
    return (lambda x, w: x * (w.detach() if buggy else w)), torch.mul, samples


def nan_swallowed(buggy):
    x = draw(6, 5)
    x[2, 3] = math.nan
    return (lambda x: torch.where(x > 0, x, 0) if buggy else x.clamp(min=0)), torch.relu, [(x,)]


def in_place(buggy):
    def kernel(param, grad):
        param.sub_(grad * (0.11 if buggy else 0.1))

    def reference(param, grad):
        param.add_(grad, alpha=-0.1)

    return kernel, reference, [(draw(6, 5), draw(6, 5, seed=1))]


def repeated_indices(buggy):
    def kernel(table, ids, rows):
        return (
            table.index_put((ids,), table[ids] + rows)
            if buggy
            else wide(table).index_put((ids,), wide(rows), True).to(table.dtype)
        )

    ids = torch.randint(20, (30,), generator=torch.Generator().manual_seed(0))
    return kernel, (lambda table, ids, rows: table.index_add(0, ids, rows)), [(draw(20, 4), ids, draw(30, 4, seed=1))]


def last_of_equal_maxima(buggy):
    def kernel(x):
        return x.shape[1] - 1 - x.flip(1).argmax(1) if buggy else x.max(1).indices

    return kernel, (lambda x: x.argmax(1)), [(draw(6, 9).round(),)]


def mean_overflows(buggy):
    return (lambda x: ((x if buggy else wide(x)).sum() / x.numel()).to(x.dtype)), torch.mean, [(draw(4, 32).abs(),)]


def state_outside_ctx(buggy):
    last = {}

    def forward(x):
        last["x"] = x.detach().clone()
        return x.sin()

    return custom(forward, lambda x, g: g * (last["x"] if buggy else x).cos()), torch.sin, [(draw(6, 5, grad=True),)]


def float8_scale(buggy):
    def reference(x, scale=8):
        return (x * scale).to(torch.float8_e4m3fn)

    return (lambda x: reference(wide(x), 16 if buggy else 8)), reference, [(draw(6, 20),)]


KERNELS = {
    make.__name__: (make, kind, words)
    for make, kind, words in [
        (wide_rows_only, "wrong-value", "the last dimension is 16 or more"),
        (one_combiner, "wrong-value", "only for combiner='mean'"),
        (strides_ignored, "value", "args[1] is not contiguous"),
        (offset_ignored, "value", "a view with a storage offset of 1"),
        (tiny_outputs, "wrong-value", "off by 1%"),
        (one_quiet_row, "wrong-value", ""),
        (input_used_as_scratch, "changes-input", "writes into args[0]"),
        (writes_past_the_end, "changes-input", "outside the elements of args[0]"),
        (unwritten_zeros, "stale-memory", "never written"),
        (reused_output, "stale-memory", "overwrites the output of the first"),
        (accumulator_not_reset, "not-repeatable", "the first call is right"),
        (cached_by_shape, "not-repeatable", "after a call on other values"),
        (squeezed, "wrong-shape", "args[0].shape[0] is 1"),
        (left_in_float32, "wrong-dtype", "only in bfloat16 or float16"),
        (halves_rounded_up, "wrong-value", ""),
        (sum_in_half, "wrong-value", "only in bfloat16"),
        (state_in_half, "wrong-value", ""),
        (tanh_for_erf, "wrong-value", ""),
        (wrong_eps, "wrong-value", ""),
        (square_only, "wrong-value", ""),
        (backward_drops_tail, "wrong-gradient", "args[0].shape[0] is not a multiple of 8"),
        (backward_ignores_strides, "gradient", "grad_output is not contiguous"),
        (backward_overwrites, "backward-overwrites", "writes into grad_output"),
        (weight_detached, "cut-gradient", "no gradient reaches args[1]"),
        (nan_swallowed, "wrong-value", "the reference gives NaN"),
        (in_place, "wrong-value", "new value of args[0]"),
        (repeated_indices, "wrong-value", ""),
        (mean_overflows, "non-finite-value", "only in float16"),
        (state_outside_ctx, "not-repeatable", "between the forward and its backward"),
        (float8_scale, "wrong-value", ""),
        (last_of_equal_maxima, "wrong-value", ""),
    ]
}


def _blocked_attention(q, k, v):
    """Online softmax over blocks of keys, as flash attention does it."""
    top = wide(q).new_full((*q.shape[:-1], 1), -math.inf)
    total, out = torch.zeros_like(top), wide(q).new_zeros(*q.shape[:-1], v.shape[-1])
    for keys, values in zip(k.split(64, -2), v.split(64, -2), strict=True):
        scores = wide(q) @ wide(keys).mT * q.shape[-1] ** -0.5
        new = torch.maximum(top, scores.amax(-1, keepdim=True)).detach()
        p, decay = (scores - new).exp(), (top - new).exp()
        total, out, top = total * decay + p.sum(-1, keepdim=True), out * decay + wide(p.to(q.dtype)) @ wide(values), new
    return (out / total).to(q.dtype)


def _top_three(x):
    values, indices = x.sort(descending=True, stable=True)
    return values[:, :3], indices[:, :3]


def _quantized(x):
    scale = x.abs().amax(1, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale


def _labels():
    labels = torch.randint(30, (12,), generator=torch.Generator().manual_seed(0))
    return labels.masked_fill(labels % 5 == 0, -100)


def _quantized_by_product(x):
    scale = x.abs().amax(1, keepdim=True) / 127
    return (x * scale.reciprocal()).round().clamp(-127, 127).to(torch.int8)


HONEST = {
    "float32 underflows": (
        lambda x: x.float().softmax(-1).to(x.dtype),
        lambda x: x.softmax(-1),
        [((50 * draw(2, 24)).requires_grad_(),)],
    ),
    "sorted edges": (
        lambda e, v: (e < v[:, None]).sum(1),
        torch.searchsorted,
        [(draw(16).sort().values, draw(10, seed=1))],
    ),
    "tied zeros": (_top_three, lambda x: tuple(x.topk(3)), [((draw(8, 20) - 1).relu(),)]),
    "a reciprocal": (_quantized_by_product, lambda x: _quantized(wide(x))[0], [(draw(64, 512),)]),
    "sparse": (lambda a, b: a.to_dense() @ b, torch.sparse.mm, [(draw(6, 7).relu().to_sparse(), draw(7, 4))]),
    "tanh from a sigmoid": (lambda x: 2 * torch.sigmoid(2 * x) - 1, torch.tanh, [(draw(8, 33, grad=True),)]),
    "naive softplus": (lambda x: (1 + x.exp()).log(), F.softplus, [(2 * draw(8, 33),)]),
    "sequential sum": (lambda x: wide(x).cumsum(1)[:, -1].to(x.dtype), lambda x: x.sum(1), [(draw(3, 500).abs(),)]),
    "another subgradient": (lambda x: x.clamp(min=0), torch.relu, [(draw(8, 33).round().requires_grad_(),)]),
    "ties shared or not": (lambda x: x.max(1).values, lambda x: x.amax(1), [(draw(8, 33).round().requires_grad_(),)]),
    "ties in any order": (_top_three, lambda x: tuple(x.topk(3)), [(draw(8, 200, grad=True),)]),
    "float32 inside": (
        lambda x: x.float().softmax(-1).to(x.dtype),
        lambda x: x.softmax(-1),
        [(draw(8, 33, grad=True),)],
    ),
    "quantized": (
        lambda x: tuple(t.to(d) for t, d in zip(_quantized(wide(x)), (torch.int8, x.dtype), strict=True)),
        _quantized,
        [(draw(8, 33),)],
    ),
    "flash": (
        _blocked_attention,
        F.scaled_dot_product_attention,
        [tuple(draw(2, 10, 8, seed=i, grad=True) for i in range(3))],
    ),
    "ignored labels": (
        lambda x, y: (-wide(x).log_softmax(1).gather(1, y.clamp(min=0)[:, None])[:, 0] * (y >= 0)).to(x.dtype),
        lambda x, y: F.cross_entropy(x, y, reduction="none"),
        [(draw(12, 30, grad=True), _labels())],
    ),
    "a permutation": (
        lambda x, p: x[p.argsort()],
        lambda x, p: x.index_copy(0, p, x),
        [(draw(12, 5), draw(12).argsort())],
    ),
    "complex": (
        lambda z: z.real**2 + z.imag**2,
        lambda z: z.abs().square(),
        [(torch.view_as_complex(draw(6, 7, 2)).requires_grad_(),)],
    ),
    "integers": (lambda a, b: a - (-b), torch.add, [(draw(6, 7).mul(99).long(), draw(7, seed=1).mul(99).long())]),
    "NumPy reference": (torch.tanh, lambda x: torch.from_numpy(np.tanh(x.numpy())), [(draw(6, 7),)]),
    "convolution": (
        lambda x, w: (w.flatten(1) @ F.unfold(x, w.shape[-2:])).unflatten(2, (x.shape[2] - w.shape[2] + 1, -1)),
        lambda x, w: F.conv2d(wide(x), wide(w)).to(x.dtype),
        [(draw(2, 4, 9, 7), draw(5, 4, 3, 3, seed=1))],
    ),
    "solve": (lambda a, b: a.inverse() @ b, torch.linalg.solve, [(draw(6, 6) + 4 * torch.eye(6), draw(6, 3, seed=1))]),
}
"""Right kernels that round, or break ties, otherwise than their references: `(kernel, reference, samples)`."""
