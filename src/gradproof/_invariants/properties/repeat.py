"""The answer does not depend on earlier calls, of any length or mode."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from gradproof._invariants import drivers
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.locate import Culprit
from gradproof._invariants.outcomes import Outcome
from gradproof._invariants.properties.base import Property
from gradproof._invariants.trials import Job, Trial, UntestableError

_LONG = 64
_LONGEST = 1024
_RANDOM = "with the random seed, in eval mode"


class Repeat(Property):
    """It is judged in eval mode, since in training a model is meant to draw and to keep statistics."""

    name = "repeat"
    advice = "Look there for a cache, a buffer or an attribute that a call changes and the next one reads."
    wakes_zeros = False
    counts_draws = True

    def start(self) -> Inputs:
        return self.target.few_rows()

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        seeded = Job(inputs, drivers.in_eval_mode, real_draws=True)
        yield Trial(_RANDOM, seeded, replace(seeded, options={"other_seed": True}))
        plain = Job(inputs, drivers.in_eval_mode)
        yield _after("a call with other data", plain, inputs.with_other_data(), is_optional=False)
        yield _after("a call with more rows", plain, inputs.take_rows([0, *range(inputs.rows)]).with_other_data([0]))
        if inputs.length > 1 and self.target.layout(inputs).length_error is None:
            yield from self._length_trials(plain)
        if inputs.length > 1:
            yield from self._table_trials(plain)
        if (decode := self.target.options.decode) is not None and not inputs.kwargs:
            yield _after("decode=", plain, inputs, driver=drivers.decoded, options={"decode": decode})
        for what, earlier in (("train() and eval()", None), ("a call in train mode", inputs.with_other_data())):
            varied = Job(inputs, drivers.after_training, {"earlier": earlier})
            yield Trial(f"after {what}", plain, varied, is_optional=True)

    def _table_trials(self, plain: Job) -> Iterator[Trial]:
        """For a mask or angles that are cached by their shape alone."""
        inputs, places = plain.inputs, torch.arange(plain.inputs.length).expand(plain.inputs.rows, -1)
        if self.target.takes(self.target.options.mask) or inputs.mask is not None:
            with suppress(UntestableError):
                masked, third = self.target.with_mask(inputs), max(inputs.length // 3, 1)
                is_real = places >= third if 0 in inputs.real_positions(0) else places < inputs.length - third
                yield _after("a call with another mask", plain, masked.with_table(masked.mask or "", is_real))
        if self.target.first_position is not None:
            yield _after("a call with other positions", plain, self.target.with_positions(inputs, places // 2))

    def _length_trials(self, plain: Job) -> Iterator[Trial]:
        inputs = plain.inputs
        row = inputs.real_row()
        half = row.take_positions(range(max(row.length // 2, 1)))
        yield _after("a shorter call", plain, half)
        yield _after("a longer call", Job(half, drivers.in_eval_mode), row)
        # A model may refuse the longest, and change its ways only beyond the user's length.
        lengths = [inputs.length + 1, min(max(4 * inputs.length, _LONG), max(_LONGEST, inputs.length + 1))]
        for length in lengths if self.target.hf else sorted({*lengths, 2 * inputs.length}):
            longer = row.take_positions([position % row.length for position in range(length)])
            if longer.positions is not None:
                longer = self.target.with_positions(longer, torch.arange(length)[None])
            yield _after(f"a longer call, of {length} positions", plain, longer)

    def excuse(self, outcome: Outcome, culprit: Culprit) -> str | None:
        return None

    def advise(self, outcome: Outcome, culprit: Culprit) -> str:
        if outcome.trial.what == _RANDOM:
            return (
                "Unless that is meant, draw only if self.training, and give fused attention dropout_p=0 in eval mode."
            )
        return self.advice


def _after(
    what: str,
    plain: Job,
    earlier: Inputs,
    driver: Callable[..., Any] = drivers.forward,
    options: dict[str, Any] | None = None,
    is_optional: bool = True,
) -> Trial:
    varied = Job(plain.inputs, drivers.after_a_call, {"earlier": earlier, "driver": driver, "options": options or {}})
    return Trial(f"after {what}", plain, varied, is_optional=is_optional)
