"""Torch's operators under the catalogue's names, and the cases in which torch 2.13 is wrong on a CPU."""

import torch
import torch.nn.functional as F

HALVES = [torch.bfloat16, torch.float16]


def rope(x, cos, sin, interleaved=False):
    """Torch has no such operator, so this turns pairs as complex numbers."""

    def pairs(t):
        return t.unflatten(-1, (t.shape[-1] // 2, 2)) if interleaved else torch.stack(t.tensor_split(2, -1), -1)

    wide = torch.promote_types(x.dtype, torch.float32)
    (a, b), angle = pairs(x.to(wide)).unbind(-1), torch.complex(*(pairs(t.to(wide))[..., 0] for t in (cos, sin)))
    turned = torch.view_as_real(torch.complex(a, b) * angle)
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

KNOWN = {
    "cross_entropy": {
        "the sum of the losses overflows": {"dtype": torch.float16, "reduction": "mean", "phase": "forward"},
        "so does that over the classes": {"dtype": torch.float16, "label_smoothing": 0.1, "phase": "forward"},
    },
    "embedding_bag": {"the table's gradient is summed in half precision": {"dtype": HALVES, "phase": "backward"}},
    "layer_norm": {"sums and the saved mean are in half precision": {"dtype": HALVES, "phase": "backward"}},
    "renorm": {"powers of the norm overflow": {"dtype": torch.float16, "phase": "backward", "magnitude": [0.01, 100]}},
}
