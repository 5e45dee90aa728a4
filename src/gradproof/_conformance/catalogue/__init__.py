"""Common operators, each with a reference and the inputs to sweep. The first value of an option is the usual one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradproof._conformance.catalogue import inputs, references
from gradproof._report import GradproofError


class CatalogueEntry(NamedTuple):
    """The fields of an `OpSpec`."""

    reference: Callable[..., Any]
    inputs: Callable[..., Any]
    sizes: dict[str, int]
    options: dict[str, list[Any]]
    specials: tuple[float, ...] = (0.0,)


_ROWS = {"rows": 5, "width": 24}
_NDIM = {"ndim": [2, 1, 3, 4]}
_SOFTMAX: dict[str, list[Any]] = {"dim": [-1, 0, 1], **_NDIM, "magnitude": [1, 50]}
_NORM: dict[str, list[Any]] = {
    "weight": [True, False],
    "eps": [1e-5, 0.1],
    "normalized_dims": [1, 2],
    **_NDIM,
    "magnitude": [1, 0.003, 300],
}
_BAGS = {"rows": 11, "width": 24, "bags": 7, "length": 4}
_LOOKUP: dict[str, list[Any]] = {
    "form": ["offsets", "rows", "offsets with empty bags"],
    "padding_idx": [None, 0, -1],
    "index_dtype": [torch.int64, torch.int32],
    "sparse": [False, True],
}

ENTRIES = {
    "attention": CatalogueEntry(
        references.attention,
        inputs.attention,
        {"batch": 2, "heads": 2, "queries": 9, "width": 16},
        {
            "is_causal": [False, True],
            "mask": [None, "boolean", "additive", "with an empty row"],
            "groups": [1, 2],
            "keys": ["as many", "more", "fewer"],
            "scale": [None, 0.1],
            "magnitude": [1, 6],
        },
    ),
    "cross_entropy": CatalogueEntry(
        references.cross_entropy,
        inputs.cross_entropy,
        {"rows": 7, "classes": 24},
        {
            "reduction": ["mean", "sum", "none"],
            "ignored": [None, -100, 0],
            "label_smoothing": [0.0, 0.1],
            "weight": [False, True],
            "target": ["indices", "probabilities"],
            "ndim": [2, 3, 4],
            "magnitude": [1, 50],
        },
        (0.0, -math.inf),
    ),
    "embedding_bag": CatalogueEntry(
        references.embedding_bag,
        inputs.embedding_bag,
        _BAGS,
        {"mode": ["sum", "mean", "max"], "weighted": [False, True], "include_last_offset": [False, True], **_LOOKUP},
    ),
    "gelu": CatalogueEntry(
        references.gelu,
        inputs.gelu,
        _ROWS,
        {"approximate": ["none", "tanh"], **_NDIM, "magnitude": [1, 0.001, 30]},
        (0.0, math.nan),
    ),
    "layer_norm": CatalogueEntry(
        references.layer_norm, inputs.layer_norm, _ROWS, {"bias": [True, False], "mean": [0, 30], **_NORM}
    ),
    "log_softmax": CatalogueEntry(references.log_softmax, inputs.softmax, _ROWS, _SOFTMAX, (0.0, -math.inf, math.nan)),
    "matmul": CatalogueEntry(
        references.matmul,
        inputs.matmul,
        {"m": 9, "k": 24, "n": 10},
        {
            "operands": [
                "matrices",
                "batches",
                "batch and matrix",
                "broadcast batches",
                "matrix and vector",
                "vector and matrix",
                "vectors",
            ],
            "signs": ["mixed", "positive"],
        },
    ),
    "renorm": CatalogueEntry(
        references.renorm,
        inputs.renorm,
        {"slices": 5, "length": 6},
        {"p": [2, 1, 3, math.inf], "dim": [0, 1, -1], "ndim": [2, 3, 4], "magnitude": [1, 0.01, 100]},
    ),
    "rms_norm": CatalogueEntry(references.rms_norm, inputs.rms_norm, _ROWS, _NORM),
    "rope": CatalogueEntry(
        references.rope,
        inputs.rope,
        {"batch": 2, "heads": 3, "positions": 5, "width": 16},
        {"interleaved": [False, True], "tables": ["shared", "for each row"]},
    ),
    "softmax": CatalogueEntry(references.softmax, inputs.softmax, _ROWS, _SOFTMAX, (0.0, -math.inf, math.nan)),
    "swiglu": CatalogueEntry(
        references.swiglu, inputs.swiglu, _ROWS, {**_NDIM, "magnitude": [1, 0.001, 50]}, (0.0, math.nan)
    ),
    "weighted_embedding_bag": CatalogueEntry(
        references.weighted_embedding_bag,
        inputs.weighted_embedding_bag,
        _BAGS,
        {"combiner": ["mean", "sum", "sqrtn", "max"], "weights": ["positive", None, "of both signs"], **_LOOKUP},
    ),
}


def find(name: str) -> CatalogueEntry:
    """The entry of an operator."""
    if name not in ENTRIES:
        raise GradproofError(f"The catalogue has no {name!r}. It has {', '.join(ENTRIES)}.")
    return ENTRIES[name]
