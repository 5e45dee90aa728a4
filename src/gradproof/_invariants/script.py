"""A script in plain torch that shows a failure, for a bug report. It needs `model`, and the user's own functions."""

import inspect
import math
import textwrap
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._invariants import drivers
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.outcomes import Outcome
from gradproof._invariants.trials import Driver, Job
from gradproof._sources import hf_drivers

NEEDS_MODEL = "# `model` is the model that was checked."
"""A front end that knows how to load the model puts that in the place of this line."""

_MOST_LITERALS = 600
_SEEN_IN_FLOAT32 = 1e-3
_SHARE_OF_THE_DIFFERENCE = 0.02
_WIDTH = 110

_WAKE_ZEROS = """\
for weight in copied.parameters():
    if weight.requires_grad and not weight.any():
        weight.data.normal_(std=0.1)"""

_NO_DROPOUT = """\
for module in copied.modules():
    if isinstance(module, torch.nn.Dropout):
        module.p = 0.0"""

_DRAWN = """\
def drawn(seeds, shape, dtype):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return torch.stack([torch.randn(shape, generator=each) for each in generators]).to(dtype)"""


class Element(NamedTuple):
    """One wrong element: the expression for it in the output of each job, and how far the two are apart."""

    plain: str
    varied: str
    difference: float


class _NoLiteralError(Exception):
    """An argument cannot be written as code."""


def write(outcome: Outcome, element: Element, message: str, wakes_zeros: bool, in_training: bool) -> str | None:
    """None if an argument has no literal."""
    dtype = torch.float32 if outcome.error > _SEEN_IN_FLOAT32 else torch.float64
    writer = _Writer(dtype, wakes_zeros, in_training)
    try:
        plain = writer.job(outcome.trial.plain, f"plain = {element.plain}.item()")
        varied = writer.job(outcome.trial.varied, f"varied = {element.varied}.item()")
    except _NoLiteralError:
        return None
    head = [f"# {line}" for line in textwrap.wrap(ascii(message)[1:-1], _WIDTH)]
    head += ["import copy", "from typing import Any", "", "import torch", "", NEEDS_MODEL]
    head += [f"# `{name}` is the function that was passed as {name}=." for name in writer.users_functions]
    limit = _SHARE_OF_THE_DIFFERENCE * element.difference if math.isfinite(element.difference) else _SEEN_IN_FLOAT32
    end = f'print(plain, varied)\nassert abs(varied - plain) <= {limit:.1e}, "the two runs differ"\n'
    return "\n\n\n".join(["\n".join(head), *writer.sources.values(), "\n\n".join([plain, varied, end])])


class _Writer:
    """Writes jobs, and collects the functions that they need."""

    def __init__(self, dtype: torch.dtype, wakes_zeros: bool, in_training: bool) -> None:
        self.sources: dict[str, str] = {}
        self.users_functions: dict[str, None] = {}
        self._dtype = dtype
        self._wakes_zeros = wakes_zeros
        self._in_training = in_training
        self._cells: list[Tensor] = []

    def job(self, job: Job, last_line: str) -> str:
        lines = ["torch.manual_seed(0)", "copied = copy.deepcopy(model)"]
        if job.prepare is not None:
            lines += [f"copied = {self._call(job.prepare, 'copied', job.prepare_options)}", "torch.manual_seed(0)"]
        lines.append("copied.float()" if self._dtype == torch.float32 else "copied.double()")
        if self._wakes_zeros:
            lines.append(_WAKE_ZEROS)
        if self._in_training and not job.real_draws:
            lines.append(_NO_DROPOUT)
        lines.append(f"args, kwargs = {self._option(job.inputs)}")
        lines.append(f"with torch.set_grad_enabled({job.has_gradients}):")
        lines.append(f"    output = {self._call(job.driver, 'copied, args, kwargs', job.options)}")
        return "\n".join([*lines, last_line])

    def _call(self, function: Driver, first: str, options: Mapping[str, Any]) -> str:
        if function is drivers.forward:
            return "copied(*args, **kwargs)"
        keywords = [f"{key}={self._option(value, key)}" for key, value in options.items()]
        return f"{self._quoted(function)}({', '.join([first, *keywords])})"

    def _quoted(self, function: Any) -> str:
        """The name of a driver, whose source is then part of the script with that of all that it calls."""
        if function.__name__ not in self.sources:
            self.sources[function.__name__] = inspect.getsource(function).rstrip()
            for called in filter(_is_driver, map(function.__globals__.get, function.__code__.co_names)):
                self._quoted(called)
        return str(function.__name__)

    def _option(self, value: Any, key: str = "") -> str:
        if isinstance(value, Inputs):
            names = iter(value.tensors)
            return _literal((value.args, value.kwargs), lambda tensor: self._tensor(tensor, value, next(names)))
        if _is_driver(value):
            return self._quoted(value)
        if callable(value):
            self.users_functions[key] = None
            return key
        if type(value) is list:
            return f"[{', '.join(map(self._option, value))}]"
        if type(value) is dict:
            return "{" + ", ".join(f"{name!a}: {self._option(each, name)}" for name, each in value.items()) + "}"
        return _literal(value, repr)

    def _tensor(self, tensor: Tensor, inputs: Inputs, name: str) -> str:
        device = "" if tensor.is_cpu else f'.to("{tensor.device}")'
        if tensor.is_floating_point() and tensor.numel() > _MOST_LITERALS and name == inputs.main:
            return self._drawn(tensor, inputs) + device
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        return f"torch.tensor({_with_torch_constants(str(tensor.tolist()))}, dtype={dtype}){device}"

    def _drawn(self, tensor: Tensor, inputs: Inputs) -> str:
        """Large data is drawn at random, with equal values at the rows or positions where the real data has them."""
        axes = inputs.axes[inputs.main]
        leading = [axes.batch or 0, *(axes.sequence if inputs.length <= _MOST_LITERALS else ())]
        front = list(range(len(leading)))
        moved = tensor.movedim(leading, front)
        shape = tuple(moved.shape[len(leading) :])
        seeds = [self._seed_of(cell) for cell in moved.reshape(-1, *shape)]
        self.sources["drawn"] = _DRAWN
        drawn = f"drawn({seeds}, {shape}, {self._dtype})"
        return f"{drawn}.view({list(moved.shape)}).movedim({front}, {leading}).contiguous()"

    def _seed_of(self, cell: Tensor) -> int:
        for seed, known in enumerate(self._cells):
            if torch.equal(known, cell):
                return seed
        self._cells.append(cell)
        return len(self._cells) - 1


def _literal(value: Any, tensor: Callable[[Tensor], str]) -> str:
    if isinstance(value, Tensor):
        return tensor(value)
    if type(value) in (tuple, list):
        items = ", ".join(_literal(each, tensor) for each in value)
        return f"[{items}]" if type(value) is list else f"({items}{',' if len(value) == 1 else ''})"
    if type(value) is dict and all(type(key) is str for key in value):
        return "{" + ", ".join(f"{key!a}: {_literal(each, tensor)}" for key, each in value.items()) + "}"
    if type(value) is float:
        return _with_torch_constants(repr(value))
    if value is None or type(value) in (bool, int, str):
        return ascii(value)
    raise _NoLiteralError


def _is_driver(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__module__ in (drivers.__name__, hf_drivers.__name__)


def _with_torch_constants(numbers: str) -> str:
    return numbers.replace("inf", "torch.inf").replace("nan", "torch.nan")
