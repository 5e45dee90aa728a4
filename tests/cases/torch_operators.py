"""Torch's operators under the catalogue's names, and the cases in which torch 2.13 is wrong on a CPU."""

import math

import torch
import torch.nn.functional as F

HALVES = [torch.bfloat16, torch.float16]


def rope(x, cos, sin, interleaved=False):
    """Torch has no such operator, so this turns pairs as complex numbers."""

    def pairs(t):
        return t.unflatten(-1, (t.shape[-1] // 2, 2)) if interleaved else torch.stack(t.tensor_split(2, -1), -1)

    wide = torch.promote_types(x.dtype, torch.float32)
    (a, b), angle = pairs(x.to(wide)).unbind(-1), torch.complex(*(pairs(t.to(wide))[..., 0] for t in (cos, sin)))
    product = torch.complex(a, b) * angle
    turned = torch.stack([product.real, product.imag], -1)  # in torch 2.8, `view_as_real` refuses some gradients
    return (turned if interleaved else turned.mT).flatten(-2).to(x.dtype)


OPERATORS = {
    "attention": F.scaled_dot_product_attention,
    "cross_entropy": F.cross_entropy,
    "embedding_bag": F.embedding_bag,
    "gelu": F.gelu,
    "layer_norm": F.layer_norm,
    "log_softmax": F.log_softmax,
    "matmul": torch.matmul,
    "renorm": torch.renorm,
    "rms_norm": F.rms_norm,
    "rope": rope,
    "softmax": F.softmax,
    "swiglu": lambda gate, up: F.silu(gate) * up,
}


def long_table_sums(case):
    """Many lookups add into each row of the table's gradient."""
    lookups = case["bags"] * case["length"]
    return _in_half_backward(case, "args[1]") and lookups >= 16 * case["rows"]


def long_parameter_sums(case):
    """Many rows add into the gradient of the weight or the bias."""
    shape = (*(2, 3)[: case["ndim"] - 2], case["rows"], case["width"])[-case["ndim"] :]
    rows = math.prod(shape[: -case["normalized_dims"]])
    return _in_half_backward(case, "args[2]", "args[3]") and rows >= 32


def nearly_constant_rows(case):
    """The mean is far above the spread: by design, or by chance in a row of two. The bias does not depend on it."""
    return _in_half_backward(case, "args[0]", "args[2]") and (case["mean"] != 0 or case["width"] == 2)


def _in_half_backward(case, *tensors):
    return case["dtype"] in HALVES and case["phase"] == "backward" and case["at_fault"] in tensors


KNOWN = {
    "cross_entropy": {
        "the sum of the losses overflows": {"dtype": torch.float16, "reduction": "mean", "phase": "forward"},
        "so does that over the classes": {"dtype": torch.float16, "label_smoothing": 0.1, "phase": "forward"},
    },
    "embedding_bag": {"the table's gradient is summed in half precision": long_table_sums},
    "layer_norm": {
        "the parameters' gradients are summed in half precision": long_parameter_sums,
        "the saved mean is rounded to half precision": nearly_constant_rows,
    },
    "renorm": {"powers of the norm overflow": {"dtype": torch.float16, "phase": "backward", "magnitude": [0.01, 100]}},
}
