"""A vectorised renorm in C++, built right and with its blend swapped. It needs a compiler and ninja.

gradproof op renorm examples/renorm/kernel.py:right
gradproof op renorm examples/renorm/kernel.py:swapped
"""

import functools
import platform
from pathlib import Path

import torch
from torch.utils.cpp_extension import load


@functools.cache
def build(name, *flags):
    vector = ["-mavx"] if platform.machine() in ("x86_64", "AMD64") else []
    source = str(Path(__file__).with_name("renorm.cpp"))
    load(name, [source], extra_cflags=["-O2", *vector, *flags], is_python_module=False)
    return getattr(torch.ops, name).renorm


def forward_only(kernel):
    return lambda x, p, dim, maxnorm: kernel(x.detach(), p, dim, maxnorm)


def __getattr__(name):
    """Build on first use, so that each command compiles only what it checks."""
    if name not in ("right", "swapped"):
        raise AttributeError(name)
    return forward_only(build(f"renorm_{name}", *["-DSWAP_BLEND"] * (name == "swapped")))
