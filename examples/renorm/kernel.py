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


def right(x, p, dim, maxnorm):
    return build("renorm_right")(x.detach(), p, dim, maxnorm)  # it has no backward


def swapped(x, p, dim, maxnorm):
    return build("renorm_swapped", "-DSWAP_BLEND")(x.detach(), p, dim, maxnorm)
