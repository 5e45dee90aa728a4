"""Long sweeps, of which `make test` runs a part and `make test-all` the whole."""

import pytest


def seeds(few, many):
    """Runs a test twice, with `seeds` as a range: the first `few`, and as a heavy test the rest up to `many`."""
    parts = [range(few), pytest.param(range(few, many), marks=pytest.mark.heavy)]
    return pytest.mark.parametrize("seeds", parts, ids=["few", "many"])


def one_in(stride, cases, start=0):
    """The cases for `parametrize`, with all but every `stride`-th marked as heavy. A tuple is several arguments."""
    return [
        case if number % stride == start else pytest.param(*_arguments(case), marks=pytest.mark.heavy)
        for number, case in enumerate(cases)
    ]


def _arguments(case):
    return case if isinstance(case, tuple) else (case,)
