"""The format of `step.json`, apart from the classes in memory. docs/trace-format.md describes it for users.

Each `Field` ties a key on disk to an attribute in memory. Stored traces depend on the keys and their defaults, so
those never change; the attributes may. A new field needs a default, since old traces lack it and old readers skip it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradproof._run.model import Backward, Call, Description, MicroBatch, Port, Rank, Run, Weight
from gradproof._run.values import ShardPlace
from gradproof._traces.store.codec import (
    ANYTHING,
    COUNT,
    DTYPE,
    FLAG,
    SIZE,
    TENSOR,
    TEXT,
    DictOf,
    Field,
    ListOf,
    OneOf,
    OrNull,
    Record,
)

TENSORS_KEY = "tensors"
"""Beside the fields of `RUN` stands the table of tensors. Everywhere else a tensor is its number in that table."""


class Origin(NamedTuple):
    """The row of a step's table with which a tensor's data were written."""

    step: int
    row: int


@dataclass
class TensorEntry:
    """One row of the table of tensors.

    Attributes:
        file: The number of the `.safetensors` file that holds its data.
        sketch_digest: The digest of its sketch, if that is all that was kept.
        origin: Set if the same data had been written before. `file` is then one of that step's.
    """

    dtype: torch.dtype
    shape: list[int]
    digest: str
    norm: float
    non_finite: int
    file: int
    sketch_digest: str | None
    place: ShardPlace | None
    cuts: list[list[int]]
    origin: Origin | None = None


_PLACE = Record(
    ShardPlace,
    Field("shape", "shape", ListOf(COUNT)),
    Field("start", "start", ListOf(COUNT)),
    Field("term", "term", COUNT, 0),
    Field("divisor", "divisor", COUNT, 1),
)

_ORIGIN = Record(Origin, Field("step", "step", COUNT), Field("tensor", "row", COUNT))

TENSOR_ENTRY = Record(
    TensorEntry,
    Field("dtype", "dtype", DTYPE),
    Field("shape", "shape", ListOf(COUNT)),
    Field("digest", "digest", TEXT),
    Field("norm", "norm", SIZE),
    Field("bad", "non_finite", COUNT, 0),
    Field("shard", "file", COUNT, 0),
    Field("check", "sketch_digest", OrNull(TEXT), None),
    Field("place", "place", OrNull(_PLACE), None),
    Field("cuts", "cuts", ListOf(ListOf(COUNT)), []),
    Field("same_as", "origin", OrNull(_ORIGIN), None),
)

_PORT = Record(
    Port,
    Field("value", "value", TENSOR),
    Field("tracked", "requires_grad", FLAG, False),
    Field("gradient", "gradient", OrNull(TENSOR), None),
    Field("mixed", "mixed", FLAG, False),
)

_CALL = Record(
    Call,
    Field("site", "site", TEXT),
    Field("inputs", "inputs", DictOf(_PORT), {}),
    Field("outputs", "outputs", DictOf(_PORT), {}),
    Field("given", "input_layout", ANYTHING, None),
    Field("returned", "output_layout", ANYTHING, None),
    Field("mode", "grad_mode", OneOf("grad", "no_grad", "hidden"), "grad"),
    Field("autocast", "autocast", OrNull(DTYPE), None),
    Field("draws", "rng_digest", OrNull(TEXT), None),
    Field("compiled", "compiled", FLAG, False),
    Field("kinks", "has_kinks", FLAG, False),
    Field("jumps", "has_jumps", FLAG, False),
    Field("custom", "custom_backward", FLAG, False),
    Field("overwrites", "overwrites_gradient", FLAG, False),
    Field("casts_to", "coarsest_dtype", OrNull(DTYPE), None),
    Field("dead_ends", "dead_ends", OrNull(COUNT), None),
)
_CALL.fields.append(Field("children", "children", ListOf(_CALL), []))

_MICRO_BATCH = Record(
    MicroBatch,
    Field("batch", "inputs", DictOf(_PORT), {}),
    Field("given", "input_layout", ANYTHING, None),
    Field("calls", "calls", ListOf(_CALL), []),
    Field("training", "grad_enabled", FLAG, True),
    Field("random", "rng_states", DictOf(TENSOR), {}),
    Field("updated", "groups_updated", COUNT, 0),
    Field("train_mode", "train_mode", FLAG, False),
    Field("failed", "failed", FLAG, False),
)

_WEIGHT = Record(
    Weight,
    Field("names", "names", ListOf(TEXT)),
    Field("value", "value", TENSOR),
    Field("buffer", "buffer", FLAG, False),
    Field("trainable", "trainable", FLAG, False),
    Field("after", "after", OrNull(TENSOR), None),
    Field("gradient", "gradient", OrNull(TENSOR), None),
    Field("applied", "applied", OrNull(TENSOR), None),
    Field("applied_scale", "applied_scale", SIZE, 1.0),
    Field("group", "group", OrNull(COUNT), None),
    Field("stale", "stale", FLAG, False),
    Field("state", "optimizer_state", OrNull(DictOf(SIZE)), None),
)

_DESCRIPTION = Record(
    Description,
    Field("type", "type", TEXT, ""),
    Field("settings", "settings", DictOf(ANYTHING), {}),
    Field("source", "source", OrNull(TEXT), None),
)

_RANK = Record(
    Rank,
    Field("data", "data", COUNT, 0),
    Field("data_size", "data_size", COUNT, 1),
    Field("model", "model", COUNT, 0),
    Field("model_size", "model_size", COUNT, 1),
    Field("job", "job", TEXT, ""),
    Field("guessed", "guessed", FLAG, False),
)

_BACKWARD = Record(
    Backward,
    Field("accumulates", "accumulates", FLAG, False),
    Field("create_graph", "creates_graph", FLAG, False),
    Field("site", "site", OrNull(TEXT), None),
    Field("source", "source", OrNull(TEXT), None),
)

RUN = Record(
    Run,
    Field("number", "step", COUNT),
    Field("micro_batches", "micro_batches", ListOf(_MICRO_BATCH), []),
    Field("weights", "weights", ListOf(_WEIGHT), []),
    Field("modules", "modules", DictOf(_DESCRIPTION), {}),
    Field("aliases", "aliases", DictOf(TEXT), {}),
    Field("groups", "groups", ListOf(_DESCRIPTION), []),
    Field("environment", "environment", DictOf(ANYTHING), {}),
    Field("scale", "scale", SIZE, 1.0),
    Field("skips", "skips", ListOf(COUNT), []),
    Field("interrupted", "interrupted", FLAG, False),
    Field("notes", "notes", ListOf(TEXT), []),
    Field("rank", "rank", OrNull(_RANK), None),
    Field("unrecorded", "unrecorded", ListOf(TEXT), []),
    Field("blind_spots", "blind_spots", ListOf(TEXT), []),
    Field("first_step", "first_step", COUNT, 0),
    Field("backwards", "backwards", ListOf(_BACKWARD), []),
    Field("excluded_sites", "excluded_sites", ListOf(TEXT), []),
    Field("excluded_weights", "excluded_weights", ListOf(TEXT), []),
)
