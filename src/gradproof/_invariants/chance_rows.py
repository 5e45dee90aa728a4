"""Tells an argument that has rows from one that is as long as the batch by chance, like the means of three channels."""

import itertools
from contextlib import suppress

from gradproof._invariants.inputs import Inputs
from gradproof._invariants.runner import Runner
from gradproof._invariants.trials import Job
from gradproof._run.user_code import SubjectError

_MOST_READINGS = 32
_FEW_ROWS = 5


def settled(runner: Runner, inputs: Inputs) -> Inputs:
    """The first reading under which the model takes and returns another number of rows. Or else the one given."""
    companions = inputs.companions
    if not companions:
        return inputs
    rows = inputs.rows + 1 if inputs.rows <= _FEW_ROWS else _FEW_ROWS
    choices = (each for count in range(len(companions) + 1) for each in itertools.combinations(companions, count))
    for whole in itertools.islice(choices, _MOST_READINGS):
        reading = inputs.with_whole(whole)
        with suppress(SubjectError):
            outputs = runner.run(Job(reading.take_rows([row % inputs.rows for row in range(rows)]))).outputs
            if not whole or any(rows in output.shape for output in outputs.values()):
                return reading
    return inputs
