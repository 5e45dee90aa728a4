"""The gradient does not depend on how the batch is split into micro-batches."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from gradproof._invariants import drivers, locate
from gradproof._invariants.dependence import Dependence
from gradproof._invariants.inputs import Axes, Inputs, keyword_name
from gradproof._invariants.locate import Culprit
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.properties.base import Property
from gradproof._invariants.trials import Job, Trial, UntestableError
from gradproof._sources import hf_drivers

_MOST_ROWS = 8
_HF_LENGTH = 32
_IGNORED = -100


class Accumulation(Property):
    """The plain job is the user's own function too, with the whole batch as one micro-batch."""

    name = "accumulation"
    advice = (
        "Sum the loss of each micro-batch and divide it by the number of rows or tokens in the whole batch. Call "
        "neither zero_grad() nor a clip between micro-batches."
    )
    follows_from = ("batch",)

    def why_not_promised(self) -> str | None:
        hf = self.target.hf
        if not any(weight.requires_grad for weight in self.target.model.parameters()):
            return "no weight requires a gradient"
        if self.target.options.accumulate is not None or (hf is not None and hf.counts_items):
            return None
        return "it needs accumulate= (--accumulate)"

    def start(self) -> Inputs:
        if reason := self.why_not_promised():
            raise UntestableError(reason)
        inputs = self.target.given_inputs.first_rows(_MOST_ROWS)
        if self.target.options.accumulate is None:
            return _with_uneven_labels(self.target.inputs)
        if not inputs.args:
            raise UntestableError("accumulate= gets only args, which is empty. Pass the batch there")
        inputs = inputs if inputs.rows > 1 else inputs.take_rows([0, 0]).with_other_data(rows=[1])
        self.target.runner.run(self._job(inputs, []))  # an error on the user's own inputs is theirs to see
        return inputs

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        rows = inputs.rows
        whole, splits = self._job(inputs, []), [range(1, rows), [rows // 2], [1]]
        for cuts in dict.fromkeys(map(tuple, splits if rows > 1 else [])):
            sizes = [end - start for start, end in itertools.pairwise([0, *cuts, rows])]
            traits = () if len(set(sizes)) == 1 else ("for micro-batches of unequal size",)
            yield Trial(
                f"between one batch and micro-batches of {sizes} rows", whole, self._job(inputs, cuts), traits=traits
            )

    def _job(self, inputs: Inputs, cuts: tuple[int, ...] | list[int]) -> Job:
        batches = [inputs.take_rows(range(start, end)) for start, end in itertools.pairwise([0, *cuts, inputs.rows])]
        accumulate = self.target.options.accumulate
        if accumulate is None:
            return Job(inputs, hf_drivers.accumulated_like_trainer, {"micro_batches": batches}, has_gradients=True)
        return Job(
            inputs, drivers.accumulated, {"accumulate": accumulate, "micro_batches": batches}, has_gradients=True
        )

    def locate(self, comparer: Comparer, outcome: Outcome) -> Culprit:
        return locate.in_training(comparer, outcome)

    def describe(self, comparer: Comparer, outcome: Outcome, dependence: Dependence | None) -> str | None:
        if self.target.options.accumulate is not None:
            return None
        return "Trainer passes this model num_items_in_batch, and then adds up the losses without dividing."


def _with_uneven_labels(inputs: Inputs) -> Inputs:
    """A mean of means is right only where all rows have as many labels."""
    rows = inputs.real_rows(2)
    rows = rows.take_positions(range(min(rows.length, _HF_LENGTH)))
    if rows.data.is_floating_point() or rows.length < 3:
        raise UntestableError("it needs accumulate=, or at least three tokens in input_ids")
    labels = rows.data.clone()
    labels[1] = labels[1].masked_fill(torch.arange(rows.length, device=labels.device) > rows.length // 2, _IGNORED)
    return replace(
        rows, kwargs=rows.kwargs | {"labels": labels}, axes={**rows.axes, keyword_name("labels"): Axes(0, (1,))}
    )
