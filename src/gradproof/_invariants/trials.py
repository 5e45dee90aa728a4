"""Jobs and trials, as data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gradproof._invariants import drivers
from gradproof._invariants.inputs import Inputs

Driver = Callable[..., Any]


class UntestableError(Exception):
    """A property or a trial cannot be tested on this model. Its text says why, and what to pass."""


@dataclass(frozen=True, eq=False)
class Job:
    """`driver(model, args, kwargs, **options)`.

    Attributes:
        options: Plain data, other `Inputs`, or the user's own functions.
        prepare: Gets the model in its real dtypes, with `prepare_options`, and returns the model to run.
        has_gradients: It runs a backward. Otherwise gradients are off.
        real_draws: Its random numbers are real ones, from the check's seed. Otherwise they are constants.
    """

    inputs: Inputs
    driver: Callable[..., Any] = drivers.forward
    options: Mapping[str, Any] = field(default_factory=dict)
    prepare: Callable[..., Any] | None = None
    prepare_options: Mapping[str, Any] = field(default_factory=dict)
    has_gradients: bool = False
    real_draws: bool = False


class Part(NamedTuple):
    """Some rows and positions of the outputs. None is all of them."""

    rows: Sequence[int] | None = None
    positions: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class Trial:
    """Two jobs whose outputs must agree in some parts.

    Attributes:
        what: Ends the sentence "The output changes ...".
        with_pooled: Outputs that have no positions must agree as well.
        excuse: Why a failure may be by design, and what to do then.
        must_read: The varied job only counts if the model reads this argument.
        at_most: What a failure can be, even where the property is expected.
        is_optional: The model need not accept the varied job, so an error there is not worth a note.
        is_proof: False if it varies too little for the property to count as tested by it.
    """

    what: str
    plain: Job
    varied: Job
    plain_part: Part = field(default_factory=Part)
    varied_part: Part = field(default_factory=Part)
    traits: tuple[str, ...] = ()
    with_pooled: bool = True
    excuse: str | None = None
    must_read: str | None = None
    at_most: Literal["finding", "warning", "note"] = "finding"
    is_optional: bool = False
    is_proof: bool = True
