"""A row's answer depends on no other row, nor on its place, nor on the size of the batch."""

from collections.abc import Iterator

from gradproof._invariants.dependence import Dependence
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.locate import Culprit
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.properties.base import Property
from gradproof._invariants.trials import Job, Part, Trial
from gradproof._report import GradproofError

_MOST_ROWS_ALONE = 8


class Batch(Property):
    """Each row alone shows any of the three. The other trials serve a model that needs its batch size."""

    name = "batch"
    advice = "Look for a mean, a softmax, a scale, a reshape or an expert's capacity that crosses the rows."
    axis = "row"

    def start(self) -> Inputs:
        inputs, options = self.target.inputs, self.target.options
        error = self.target.layout(inputs).rows_error
        if error is not None and (options.batch_dim != 0 or self.target.expects(self.name)):
            raise GradproofError(
                f"batch_dim={options.batch_dim} does not seem to be the rows of {inputs.main}, of shape "
                f"{list(inputs.data.shape)}: with one more of them the model raises {error}. Give the dim of the rows."
            )
        if inputs.rows > 1 or error is not None:
            return inputs
        return inputs.take_rows([0, 0]).with_other_data(rows=[1])

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        whole, rows, first = Job(inputs), list(range(inputs.rows)), Part([0])
        if inputs.rows < 2:
            return
        for row in dict.fromkeys(rows[: _MOST_ROWS_ALONE - 1] + rows[-1:]):
            what = f"between a row alone and as row {row} of a batch of {inputs.rows}"
            yield Trial(what, Job(inputs.take_rows([row])), whole, first, Part([row]), is_optional=True)
        yield Trial("with the data in the other rows", whole, Job(inputs.with_other_data(rows[1:])), first, first)
        order = rows[1:] + rows[:1]
        yield Trial("with the order of the rows", whole, Job(inputs.take_rows(order)), Part(order), Part(rows))

    def may_depend(self, trial: Trial, output: int, source: int) -> bool:
        return output == source

    def describe(self, comparer: Comparer, outcome: Outcome, dependence: Dependence | None) -> str | None:
        if dependence is None:
            return None
        if not dependence.leaks:
            return "It depends on the row's place, the batch size or the other rows' masks, and not on their data."
        output, source = dependence.main_leak
        return f"Row {output} depends on row {source}."

    def advise(self, outcome: Outcome, culprit: Culprit) -> str:
        if getattr(culprit.module, "batch_first", True):
            return self.advice
        return (
            "It has batch_first=False, so it takes dim 0 for the positions. Give it batch_first=True, or if the input "
            "has time first, check with batch_dim=1 and sequence_dim=0."
        )
