"""The model under check, with all that the properties need to know of it."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._invariants import chance_rows, input_axes, outcomes, output_axes
from gradproof._invariants.input_axes import Naming
from gradproof._invariants.inputs import Inputs, keyword_name, named_tensors
from gradproof._invariants.output_axes import Layout
from gradproof._invariants.runner import Result, Runner
from gradproof._invariants.trials import Job, UntestableError
from gradproof._numerics import measures
from gradproof._numerics.tolerances import invariants as rules
from gradproof._report import GradproofError
from gradproof._run.user_code import SubjectError
from gradproof._sources import hf_promises

POSITIONS = "position_ids"
DEFAULT_MASK = "attention_mask"
_PROBE_LENGTH = 16
_LONG_ROW = 64


@dataclass(frozen=True)
class Options:
    """The user's arguments, as `check_invariants` documents them."""

    expect: tuple[str, ...] | None
    batch_dim: int
    sequence_dim: int
    mask: str
    decode: Callable[..., Any] | None
    accumulate: Callable[..., Any] | None
    make_model: Callable[[], Any] | None
    loss: Callable[[Any], Any] | None
    allow: tuple[str, ...]


class Target:
    """A model and its inputs.

    Attributes:
        hf: What it promises, if it is one of Hugging Face's.
        inputs: The arguments, with the positions that the mask is about.
        given_inputs: The same as the user gave them, for the user's own functions.
        small_inputs: A part of them, on which the model is known to run.
        broken: The properties that have failed so far.
        why_inexact: Why it runs in its own dtypes, if it does.
    """

    def __init__(self, runner: Runner, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> None:
        self.runner = runner
        self.model = runner.model
        self.options = options
        self.hf = hf_promises.read(self.model)
        self.broken: set[str] = set()
        self.why_inexact: str | None = None
        self._parameters = _parameters(self.model if self.hf is None else self.hf.model)
        self._layouts: dict[str, Layout] = {}
        self.inputs = self.given_inputs = self._describe(args, kwargs)
        runner.is_exact = False  # until it is known that the model bears float64
        if self.hf is not None:
            self.inputs = self._describe((), self._as_keywords(args, kwargs))
        else:
            self.inputs = self.given_inputs = chance_rows.settled(runner, self.inputs)
        self.small_inputs = self._choose_arithmetic()

    def expects(self, name: str) -> bool:
        """Whether the user asked for a property by name."""
        return name in (self.options.expect or ())

    def takes(self, keyword: str) -> bool:
        """Whether the forward names this parameter."""
        return keyword in self._parameters

    def name_of(self, keyword: str, args: tuple[Any, ...]) -> str:
        """The name that a parameter's tensor has among the inputs."""
        index = self._parameters.index(keyword) if self.takes(keyword) else len(args)
        return f"args[{index}]" if index < len(args) else keyword_name(keyword)

    # The inputs

    def _as_keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Without labels, whose loss is a mean over the batch, and without a cache."""
        named = dict(zip(self._parameters, args, strict=False)) | kwargs
        if self.hf is not None and self.hf.is_two_sided and "labels" in named and "decoder_input_ids" not in named:
            named["decoder_input_ids"] = named["labels"].clamp(min=0)
        named = {key: value for key, value in named.items() if key not in ("labels", "return_dict")}
        return named | ({"use_cache": False} if self.takes("use_cache") or (self.hf and self.hf.cache) else {})

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        mask, positions = self.name_of(self.options.mask, args), self.name_of(POSITIONS, args)
        tensors = {name: each for name, each in named_tensors(args, kwargs).items() if each.ndim}
        preferred = [] if self.hf is None else [keyword_name(str(self.hf.model.main_input_name))]
        main = next(
            (name for name in [*preferred, *tensors] if name in tensors and name not in (mask, positions)), None
        )
        if main is None:
            raise GradproofError("The arguments hold no tensor with a batch of data. Pass one, as in args=(x,).")
        sequence_dim: int | None = self.options.sequence_dim
        if self.hf is not None and "pixel_values" in main:
            sequence_dim = None
        elif self.hf is not None and mask in tensors and tensors[main].shape[1] != tensors[mask].shape[-1]:
            sequence_dim = -1  # a spectrogram
        elif tensors[main].ndim == 1 and (self.options.batch_dim, sequence_dim) == (0, 1):
            sequence_dim = None
        naming = Naming(main, mask, positions, lambda name: not self._is_for_decoder(name))
        inputs = input_axes.describe(args, kwargs, naming, self.options.batch_dim, sequence_dim)
        if not inputs.data.numel():
            raise GradproofError(f"{main} is empty, so there is nothing to vary. Pass a batch of real inputs.")
        return inputs

    def _is_for_decoder(self, name: str) -> bool:
        return self.hf is not None and name.startswith("kwargs['decoder_")

    @functools.cached_property
    def ordered_inputs(self) -> Inputs:
        """The arguments, with the positions that come one after another: the decoder's, where there are two sides."""
        args, kwargs = self.inputs.args, self.inputs.kwargs
        if self.hf is not None and self.hf.is_two_sided and "decoder_input_ids" in kwargs:
            ids, mask, positions = (keyword_name(f"decoder_{each}") for each in ("input_ids", DEFAULT_MASK, POSITIONS))
            return input_axes.describe(args, kwargs, Naming(ids, mask, positions, self._is_for_decoder), 0, 1)
        if self.layout(self.inputs).has_positions or not self.inputs.length:
            return self.inputs
        for name, axes in self.inputs.axes.items():
            if axes.batch is not None and not axes.sequence:
                with suppress(GradproofError):
                    dims = self.options.batch_dim, self.options.sequence_dim
                    other = input_axes.describe(args, kwargs, Naming(name), *dims)
                    if self.layout(other).has_positions:
                        return other
        return self.inputs

    def layout(self, inputs: Inputs) -> Layout:
        """The axes of the outputs, for inputs with the same main tensor as these."""
        if inputs.main not in self._layouts:
            small = self.small_inputs if inputs.main == self.inputs.main else self._smallest_that_runs(inputs)[0]
            self._layouts[inputs.main] = output_axes.probe(self.runner, small)
        return self._layouts[inputs.main]

    def few_rows(self) -> Inputs:
        """For a property that breaks on any rows or on none, so that more would only cost time."""
        if self.layout(self.inputs).rows_error is not None:
            return self.inputs
        return self.inputs.first_rows(1 if self.inputs.length > _LONG_ROW and not self.model.training else 2)

    def _smallest_that_runs(self, inputs: Inputs) -> tuple[Inputs, Result]:
        """If not even the user's own inputs run, that error is raised."""
        two_rows = inputs.take_rows([0, min(1, inputs.rows - 1)])
        short = [two_rows.take_positions(range(_PROBE_LENGTH))] if inputs.length > _PROBE_LENGTH else []
        for each in (*short, two_rows):
            with suppress(SubjectError):
                return each, self.runner.run(Job(each))
        return inputs, self.runner.run(Job(inputs))

    def _choose_arithmetic(self) -> Inputs:
        """Float64, unless the model then fails or is another model. Returns small inputs on which it runs."""
        small, real = self._smallest_that_runs(self.inputs)
        if not real.outputs:
            raise GradproofError("The model returns no tensor, so there is nothing to compare.")
        self.runner.is_exact = all(_torch.has_float64(each.device) for each in [small.data, *self.model.parameters()])
        try:
            if not self.runner.is_exact:
                self.why_inexact = "its device has no float64"
            elif not _is_same_model(real, self.runner.run(Job(small))):
                self.why_inexact = "in float64 it computes something else, as a kernel does that reads raw memory"
        except SubjectError as error:
            self.why_inexact = f"in float64 it raises {error.brief}"
        self.runner.is_exact = self.why_inexact is None
        return small

    # The mask and the positions

    def with_mask(self, inputs: Inputs) -> Inputs:
        """With a mask of ones, if there is none."""
        if inputs.mask is not None:
            return inputs
        return self._with_table(inputs, self.options.mask, _ones(inputs).to(self._mask_dtype), "mask")

    @functools.cached_property
    def requires_mask(self) -> bool:
        """Whether the model raises without the mask that it was given."""
        try:
            self.runner.run(Job(self.small_inputs.without("mask")))
        except SubjectError:
            return True
        return False

    @functools.cached_property
    def _mask_dtype(self) -> torch.dtype:
        """Bool comes first, since code for another dtype raises on it, while `~` on an integer is silently wrong."""
        keyword, reason = self.options.mask, f"the forward takes no {self.options.mask}. Name its mask with mask="
        if self.inputs.mask is not None:
            return self.inputs.tensors[self.inputs.mask].dtype
        if self.name_of(keyword, self.inputs.args) in self.inputs.tensors:
            raise UntestableError(f"{keyword} does not have one number for each row and position")
        dtypes = [torch.long] if self.hf else [torch.bool, torch.long, torch.get_default_dtype()]
        for dtype in dtypes if self.takes(keyword) or keyword != DEFAULT_MASK else ():
            try:
                self.runner.run(
                    Job(self._with_table(self.small_inputs, keyword, _ones(self.small_inputs).to(dtype), "mask"))
                )
                return dtype
            except SubjectError as error:
                reason = f"with {keyword} the model raises {error.brief}"
        if keyword != DEFAULT_MASK and not self.takes(keyword):
            raise GradproofError(f"The forward takes no {keyword!r}. Its parameters: {', '.join(self._parameters)}.")
        raise UntestableError(reason)

    def with_positions(self, inputs: Inputs, table: Tensor | None = None) -> Inputs:
        """With position ids, if the model takes them. They are `table` from 0, or else count the real positions."""
        if self.first_position is None:
            return inputs
        if table is None:
            table = _ones(inputs) * 0
            for row in range(inputs.rows):
                table[row, inputs.real_positions(row)] = 1
            table = (table.cumsum(1) - 1).clamp(min=0)
        table = table.to(inputs.data.device) + self.first_position
        if inputs.positions is not None:
            return inputs.with_table(inputs.positions, table)
        return self._with_table(inputs, POSITIONS, table, "positions")

    @functools.cached_property
    def first_position(self) -> int | None:
        """Where the model itself begins to count, if known. For RoBERTa that is after its padding's id."""
        if self.inputs.positions is not None:
            return int(self.inputs.real_row().tensors[self.inputs.positions].min())
        if not self.takes(POSITIONS) or self.name_of(POSITIONS, self.inputs.args) in self.inputs.tensors:
            return None
        row = self.inputs.real_row()
        row = row.take_positions(range(min(row.length, self.small_inputs.length)))
        padding = None if self.hf is None else self.hf.tokens.padding
        with suppress(SubjectError):
            own = self.runner.run(Job(row))
            for first in dict.fromkeys([0, 1 + (padding or 0), 1, 2]):
                table = torch.arange(first, first + row.length, device=row.data.device)[None]
                if _are_equal(own, self.runner.run(Job(self._with_table(row, POSITIONS, table, "positions")))):
                    return first
        return None

    def _with_table(self, inputs: Inputs, keyword: str, table: Tensor, role: str) -> Inputs:
        index = self._parameters.index(keyword) if self.takes(keyword) else len(inputs.args)
        return inputs.with_argument(index if index < len(inputs.args) else keyword, table, role)


def _parameters(model: nn.Module) -> list[str]:
    """The names of those of its forward, in order. TorchScript's has none."""
    try:
        parameters = inspect.signature(_torch.unwrapped(model).forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _ones(inputs: Inputs) -> Tensor:
    return torch.ones(inputs.rows, inputs.length, dtype=torch.long, device=inputs.data.device)


def _first_errors(first: Result, second: Result) -> Tensor | None:
    """Those of the elements of the first floating-point output."""
    for name, expected in first.outputs.items():
        if measures.is_float(expected.dtype) and expected.numel():
            got = second.outputs.get(name)
            if got is None or got.shape != expected.shape:
                return torch.tensor([torch.inf])
            return outcomes.element_errors(expected, got, outcomes.typical_size(expected))
    return None


def _is_same_model(real: Result, exact: Result) -> bool:
    """The median is left alone by the few positions at which rounding picks another expert."""
    errors = _first_errors(real, exact)
    limit = rules.SAME_MODEL_HALF if real.eps > measures.eps(torch.float32) else rules.SAME_MODEL_SINGLE
    return errors is None or float(errors.median()) <= limit


def _are_equal(first: Result, second: Result) -> bool:
    errors = _first_errors(first, second)
    return errors is None or float(errors.max()) <= rules.same_answer(max(first.eps, second.eps))
