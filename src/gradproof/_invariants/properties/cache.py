"""The answer is the same when it is computed piece by piece."""

import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from gradproof._invariants import drivers, outcomes
from gradproof._invariants.dependence import Dependence
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.outcomes import Comparer, OtherShapeError, Outcome
from gradproof._invariants.properties import hf_cache
from gradproof._invariants.properties.base import SEVERAL_ROWS, Property
from gradproof._invariants.runner import Result
from gradproof._invariants.trials import Job, Trial, UntestableError
from gradproof._report import GradproofError
from gradproof._report.words import counted
from gradproof._run.user_code import SubjectError


class Cache(Property):
    """The user's `decode` chooses its own pieces. For Hugging Face, `hf_cache.py` tries several ways."""

    name = "cache"
    advice = "Check what this call keeps from piece to piece, and the offsets of its mask and positions."
    follows_from = ("batch", "causal")
    axis = "position"

    def why_not_promised(self) -> str | None:
        hf = self.target.hf
        if self.target.options.decode is not None or (hf is not None and hf.is_causal and (hf.cache or hf.generates)):
            return None
        return "the model has no cache" if hf else "it needs decode= (--decode)"

    def start(self) -> Inputs:
        if reason := self.why_not_promised():
            raise UntestableError(reason)
        inputs = self.target.ordered_inputs
        self.require_positions(inputs)
        if self.target.options.decode is None:
            return inputs
        # `decode` gets only the keywords that it names, but may have closed over the others.
        named = inspect.signature(self.target.options.decode).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in named.values())
        self._keywords = [key for key in inputs.kwargs if takes_all or key in named]
        ways = [inputs, inputs.without("mask").without("positions")] if self._hides_tables(inputs) else [inputs]
        return next((way for way in ways[:-1] if self._first_outcome(way).holds), None) or self._checked(ways[-1])

    def _hides_tables(self, inputs: Inputs) -> bool:
        passed = self._for_decode(inputs).tensors
        return any(name is not None and name not in passed for name in (inputs.mask, inputs.positions))

    def _first_outcome(self, inputs: Inputs) -> Outcome:
        try:
            return Comparer(self.target.runner, self.target.layout(inputs)).run(self._trial(inputs))
        except OtherShapeError as error:
            raise GradproofError(f"decode= must return the whole output, as the model does, but {error}.") from error

    def _checked(self, inputs: Inputs) -> Inputs:
        """An error in `decode` on the user's own inputs is theirs to see."""
        self._first_outcome(inputs)
        return inputs

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        if self.target.options.decode is None:
            yield from hf_cache.trials(self.target, inputs)
            return
        if inputs.rows > 1 and not self._hides_tables(inputs):
            yield replace(self._trial(inputs.take_rows([0])), is_optional=True)
        yield self._trial(inputs)

    def _for_decode(self, inputs: Inputs) -> Inputs:
        return replace(inputs, kwargs={key: value for key, value in inputs.kwargs.items() if key in self._keywords})

    def _trial(self, inputs: Inputs) -> Trial:
        passed = self._for_decode(inputs)
        passed = replace(passed, mask=passed.mask if passed.mask in passed.tensors else None)
        varied = Job(passed, drivers.decoded, {"decode": self.target.options.decode})
        traits = (SEVERAL_ROWS,) if inputs.rows > 1 else ()
        return Trial("between one pass and decode=", Job(inputs), varied, traits=traits)

    def require_reached(self, outcome: Outcome) -> None:
        """Some layer must never have got the whole input, or else nothing was taken from a cache."""
        whole, in_pieces = (_largest_inputs(each) for each in (outcome.plain, outcome.varied))
        if not any(size < whole.get(module, 0) for module, size in in_pieces.items()):
            raise UntestableError("every module gets the whole input at some time, so no cache was used")

    def may_depend(self, trial: Trial, output: int, source: int) -> bool:
        return source <= output

    def describe(self, comparer: Comparer, outcome: Outcome, dependence: Dependence | None) -> str | None:
        position = _first_wrong_position(comparer, outcome)
        if position is None:
            return None
        sentence = f"It first differs at position {position}"
        piece = self._piece_around(outcome, position)
        if piece is None:
            return f"{sentence}."
        sentence += f", in a piece of {len(piece)} that follows {counted(piece.start, 'cached position')}"
        if self.target.options.decode is not None and len(piece) > 1 and 0 < piece.start == position:
            with suppress(SubjectError, UntestableError):
                if comparer.run(self._trial(outcome.trial.plain.inputs.take_positions(range(piece.start + 1)))).holds:
                    return f"{sentence}, and only {hf_cache.CHUNKS}."
        return f"{sentence}."

    def _piece_around(self, outcome: Outcome, position: int) -> range | None:
        """By the calls of a module whose inputs add up to the whole."""
        inputs = outcome.trial.plain.inputs
        axis = inputs.axes[inputs.main].sequence[0]
        lengths: dict[object, list[int]] = {}
        for call in (call for call in outcome.varied.calls if len(call.shape) > axis):
            lengths.setdefault(call.module, []).append(call.shape[axis])
        start = 0
        for length in next((each for each in lengths.values() if len(each) > 1 and sum(each) == inputs.length), []):
            if position < start + length:
                return range(start, start + length)
            start += length
        return None


def _largest_inputs(result: Result) -> dict[object, int]:
    sizes: dict[object, int] = {}
    for call in result.calls:
        sizes[call.module] = max(sizes.get(call.module, 0), math.prod(call.shape))
    return sizes


def _first_wrong_position(comparer: Comparer, outcome: Outcome) -> int | None:
    pair, axes = outcome.worst, comparer.layout.axes[outcome.worst.name]
    if not axes.sequence:
        return None
    errors = outcomes.element_errors(pair.expected, pair.got, outcomes.typical_size(pair.expected))
    wrong = (errors > outcome.tolerance).movedim(axes.sequence[0], 0).reshape(errors.shape[axes.sequence[0]], -1).any(1)
    positions = outcome.trial.plain_part.positions or range(len(wrong))
    return positions[int(wrong.nonzero()[0])]
