"""No position's answer depends on a later one."""

from collections.abc import Iterator

from gradproof._invariants import look_ahead
from gradproof._invariants.dependence import Dependence
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.properties.base import Property
from gradproof._invariants.trials import Job, Part, Trial, UntestableError

_EVERY_CUT_UP_TO = 32


class Causal(Property):
    """A leak from one position shows only at a cut between the two, so a short input is cut everywhere."""

    name = "causal"
    advice = "Check the causal mask, the padding of convolutions, and any statistic over the positions."
    axis = "position"

    def why_not_promised(self) -> str | None:
        target = self.target
        if target.hf is not None:
            return None if target.hf.is_causal else "the model's config does not say that it is causal"
        flags = (vars(module).get(flag) for module in target.model.modules() for flag in ("is_causal", "causal"))
        said = [flag for flag in flags if isinstance(flag, bool)]
        return None if target.options.decode or (said and all(said)) else "nothing says that the model is causal"

    def start(self) -> Inputs:
        inputs = self.target.ordered_inputs
        self.require_positions(inputs)
        layout = self.target.layout(inputs)
        if not layout.has_positions:
            raise UntestableError("no output has an entry for each position")
        # A model may build its mask in another way once there is padding.
        by_length = sorted(range(inputs.rows), key=lambda row: len(inputs.real_positions(row)))
        rows = [by_length[-1], by_length[len(by_length) // 2 - 1]] if inputs.is_padded else [0]
        return inputs if layout.rows_error else inputs.take_rows(list(dict.fromkeys(rows)))

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        whole, length, rows = Job(inputs), inputs.length, range(inputs.rows)
        first = min(min(inputs.real_positions(row), default=length) for row in rows) + 1
        few = sorted(
            cut for cut in {first, first + 2, length // 3 | 1, length // 2, length - 1} if first <= cut < length
        )
        is_long = length > _EVERY_CUT_UP_TO
        suspects = look_ahead.suspects(self.target.runner, self.target.layout(inputs), inputs) if is_long else []
        for cut in sorted({*few, *suspects}):
            part = Part(rows, range(cut))
            what = f"between a run on the first {cut} and a run on all {length} positions"
            prefix = Job(inputs.take_positions(range(cut)))
            yield Trial(what, prefix, whole, Part(rows), part, with_pooled=False, is_optional=True)
        for cut in sorted({*few[1:], *suspects}) if is_long else range(first, length):
            part, varied = Part(rows, range(cut)), Job(inputs.with_other_data(positions=range(cut, length)))
            yield Trial(f"with the data from position {cut} on", whole, varied, part, part, with_pooled=False)

    def may_depend(self, trial: Trial, output: int, source: int) -> bool:
        return source <= output

    def describe(self, comparer: Comparer, outcome: Outcome, dependence: Dependence | None) -> str | None:
        if dependence is None:
            return None
        if not dependence.leaks:
            return "It depends on the number of later positions, and not on their data."
        output, source = dependence.main_leak
        return f"Position {output} depends on position {source}."
