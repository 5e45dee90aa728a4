"""The trials of a Hugging Face model's cache. Each of these ways has shown a fault that the others miss."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from gradproof._invariants.inputs import Inputs, stacked
from gradproof._invariants.properties.base import SEVERAL_ROWS
from gradproof._invariants.properties.padding import padded
from gradproof._invariants.target import Target
from gradproof._invariants.trials import Job, Part, Trial, UntestableError
from gradproof._sources import hf_drivers

CHUNKS = "for chunks of two or more"
_GENERATE, _POSITIONS, _PADDING = "in generate()", "with position_ids", "with left padding"
_SHORT = 12
_STEPS = 4


def trials(target: Target, inputs: Inputs) -> Iterator[Trial]:
    """The whole length is used once, for the sake of sliding windows."""
    assert target.hf is not None
    output = target.layout(inputs).first_with(lambda axes: axes.sequence)
    if output is None or inputs.data.is_floating_point():
        raise UntestableError("no output has an entry for each token")
    key, long = output.split("'")[1], _without_tables(target, inputs.real_rows(2))
    short = long.take_positions(range(min(long.length, _SHORT)))
    one, length = short.first_rows(1), short.length
    singles = range(max(length - _STEPS, 1), length + 1)
    if target.hf.cache is not None:
        yield _in_pieces(target, one, key, range(1, min(length, 2 * _STEPS) + 1))
        yield _in_pieces(target, long.first_rows(1), key, range(max(long.length - _STEPS, 1), long.length + 1))
        yield _in_pieces(target, short, key, singles)
        yield _in_pieces(target, one, key, sorted({(length + 1) // 3, 2 * length // 3 + 1, length} - {0, length + 1}))
        if not target.hf.is_two_sided and target.first_position is not None:
            yield _in_pieces(target, target.with_positions(one), key, singles)
    if target.hf.generates:
        yield _generating(target, one)
        yield _generating(target, short)
    if (batch := _left_padded(target, short)) is not None:
        if target.hf.cache is not None:
            yield _in_pieces(target, batch, key, singles)
        if target.hf.generates:
            yield _generating(target, batch)


def _without_tables(target: Target, inputs: Inputs) -> Inputs:
    """And without special tokens, at which `generate` would stop or pad."""
    assert target.hf is not None
    is_special = torch.isin(inputs.data, torch.tensor(list(target.hf.tokens.ids), device=inputs.data.device))
    ordinary = inputs.data[~is_special]
    data = inputs.data.masked_fill(is_special, int(ordinary[0])) if len(ordinary) else inputs.data.clone()
    if target.hf.is_two_sided:  # all rows start with one token
        data[:, 0] = data[0, 0]
    return inputs.with_tensor(inputs.main, data).without("mask").without("positions")


def _left_padded(target: Target, rows: Inputs) -> Inputs | None:
    """A batch as `generate` usually gets it. None if that is known to go wrong in a single pass too."""
    assert target.hf is not None
    missing = (rows.length - _STEPS) // 2
    if target.hf.is_two_sided or "padding" in target.broken or missing < 1 or not target.takes(target.options.mask):
        return None
    rows = target.with_mask(rows)
    shorter = padded(
        rows.take_rows([1]).take_positions(range(missing, rows.length)), missing, 0, target.hf.tokens.padding
    )
    return target.with_positions(stacked([rows.first_rows(1), shorter]))


def _keyword(name: str) -> str:
    return name.split("'")[1]


def _traits(inputs: Inputs) -> list[str]:
    holds = {SEVERAL_ROWS: inputs.rows > 1, _PADDING: inputs.is_padded}
    return [trait for trait, is_so in holds.items() if is_so]


def _in_pieces(target: Target, inputs: Inputs, key: str, ends: range | list[int]) -> Trial:
    assert target.hf is not None
    inputs = inputs.take_positions(range(ends[-1]))
    along = [_keyword(name) for name in inputs.tensors if inputs.axes[name].sequence]
    # Attention's mask covers the cache too. A recurrent model has only the piece to mask.
    growing = [_keyword(inputs.mask)] if inputs.mask and target.hf.has_attention else []
    options = {"ends": list(ends), "sliced": [name for name in along if name not in growing], "growing": growing}
    varied = (
        replace(inputs, kwargs=inputs.kwargs | {"cache_position": None}) if target.takes("cache_position") else inputs
    )
    has_chunks = any(end - start > 1 for start, end in itertools.pairwise(ends))
    traits = (
        _traits(inputs)
        + ([CHUNKS] if has_chunks else [])
        + ([_POSITIONS] if inputs.positions and not inputs.is_padded else [])
    )
    job = Job(varied, hf_drivers.in_pieces, options | {"cache": target.hf.cache, "key": key})
    return Trial(f"between one pass and pieces that end at {list(ends)}", Job(inputs), job, traits=tuple(traits))


def _generating(target: Target, inputs: Inputs) -> Trial:
    """It is forced to pick the given tokens, so that its logits can be held to those of one pass."""
    assert target.hf is not None
    if inputs.mask is None and not target.hf.is_two_sided and target.takes(target.options.mask):
        inputs = target.with_mask(inputs)
    prompt = max(inputs.length - _STEPS, 1)
    options = {"prompt": prompt, "tokens": _keyword(inputs.main), "mask": _keyword(inputs.mask) if inputs.mask else ""}
    rows = range(inputs.rows)
    return Trial(
        f"between one pass and generate() after a prompt of {prompt}",
        Job(inputs.take_positions(range(inputs.length - 1))),  # the last token is picked, and never read
        Job(inputs, hf_drivers.generated, options),
        Part(rows, range(prompt - 1, inputs.length - 1)),
        Part(rows),
        traits=(*_traits(inputs), _GENERATE),
    )
