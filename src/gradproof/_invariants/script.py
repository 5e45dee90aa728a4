"""A script in plain torch that shows a failure, for a bug report. It needs only `model`, and the user's own functions."""

import inspect
import math
import textwrap
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from gradproof._invariants import drivers
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.trials import Job, Trial
from gradproof._sources import hf_drivers

_MOST_LITERALS = 600
_SEEN_IN_FLOAT32 = 1e-3
_SHARE_OF_THE_DIFFERENCE = 0.02
_WIDTH = 110

NEEDS_MODEL = "# `model` is the model that was checked."
"""A front end that knows how to load the model puts that in the place of this line."""


class NoLiteralError(Exception):
    """An argument cannot be written as code."""


def write(trial: Trial, message: str, elements: tuple[str, str], error: float, difference: float, wakes_zeros: bool) -> str | None:
    """None if an argument has no literal. `elements` are the expressions for one wrong element of each output."""
    writer = _Writer(trial, "float32" if error > _SEEN_IN_FLOAT32 else "float64")
    try:
        jobs = [writer.job(job, name, element, wakes_zeros) for job, name, element in zip(_jobs(trial), ("plain", "varied"), elements, strict=True)]
    except NoLiteralError:
        return None
    limit = _SHARE_OF_THE_DIFFERENCE * difference if math.isfinite(difference) else 1e-3
    head = [f"# {line}" for line in textwrap.wrap(ascii(message)[1:-1], _WIDTH)]
    head += ["import copy", "from typing import Any", "", "import torch", "", NEEDS_MODEL]
    head += [f"# `{name}` is the function that was passed as {name}=." for name in writer.users_functions]
    head += writer.tables
    end = f'print(plain, varied)\nassert abs(varied - plain) <= {limit:.1e}, "the two runs differ"'
    return "\n\n\n".join(["\n".join(head), *writer.sources.values(), "\n\n".join([*jobs, end])]) + "\n"


def _jobs(trial: Trial) -> tuple[Job, Job]:
    return trial.plain, trial.varied


class _Writer:
    """Collects what the jobs need besides their own lines."""

    def __init__(self, trial: Trial, dtype: str) -> None:
        self.sources: dict[str, str] = {}
        self.users_functions: dict[str, None] = {}
        self.tables: list[str] = []
        self._dtype = dtype
        self._cells: dict[tuple[int, ...], list[Tensor]] = {}

    def job(self, job: Job, name: str, element: str, wakes_zeros: bool) -> str:
        lines = ["torch.manual_seed(0)", "copied = copy.deepcopy(model)"]
        if job.prepare is not None:
            lines += [f"copied = {self._call(job.prepare, ['copied'], job.prepare_options)}", "torch.manual_seed(0)"]
        lines.append(f"copied.{'double' if self._dtype == 'float64' else 'float'}()")
        if wakes_zeros:
            lines += ["for weight in copied.parameters():", "    if weight.requires_grad and not weight.any():"]
            lines.append("        weight.data.normal_(std=0.1)")
        if not job.real_draws:
            lines += ["for module in copied.modules():", "    if isinstance(module, torch.nn.Dropout):"]
            lines.append("        module.p = 0.0")
        lines.append(f"args, kwargs = {self._literal(job.inputs)}")
        lines.append(f"with torch.set_grad_enabled({job.has_gradients}):")
        lines.append(f"    output = {self._call(job.driver, ['copied', 'args', 'kwargs'], job.options)}")
        return "\n".join([*lines, f"{name} = {element}.item()"])

    def _call(self, function: Callable[..., Any], first: list[str], options: Mapping[str, Any]) -> str:
        if function is drivers.forward:
            return "copied(*args, **kwargs)"
        keywords = [f"{key}={self._literal(value, key)}" for key, value in options.items()]
        return f"{self._quoted(function)}({', '.join([*first, *keywords])})"

    def _quoted(self, function: Any) -> str:
        """The name of a driver, whose source is then part of the script with that of all that it calls."""
        if function.__name__ not in self.sources:
            self.sources[function.__name__] = inspect.getsource(function).rstrip()
            for name in function.__code__.co_names:
                if _is_driver(function.__globals__.get(name)):
                    self._quoted(function.__globals__[name])
        return str(function.__name__)

    def _literal(self, value: Any, key: str | None = None) -> str:
        if isinstance(value, Inputs):
            names = iter(value.tensors)
            return self._structure((value.args, value.kwargs), lambda tensor: self._tensor(tensor, value, next(names)))
        if _is_driver(value):
            return self._quoted(value)
        if callable(value) and key is not None:
            self.users_functions[key] = None
            return key
        if type(value) is list:
            return f"[{', '.join(map(self._literal, value))}]"
        if type(value) is dict:
            return "{" + ", ".join(f"{name!a}: {self._literal(each, name)}" for name, each in value.items()) + "}"
        return self._structure(value, repr)

    def _structure(self, value: Any, tensor: Callable[[Tensor], str]) -> str:
        if isinstance(value, Tensor):
            return tensor(value)
        if type(value) in (tuple, list):
            items = [self._structure(each, tensor) for each in value]
            return f"[{', '.join(items)}]" if type(value) is list else f"({', '.join(items)}{',' if len(items) == 1 else ''})"
        if type(value) is dict and all(type(key) is str for key in value):
            return "{" + ", ".join(f"{key!a}: {self._structure(each, tensor)}" for key, each in value.items()) + "}"
        if value is None or type(value) in (bool, int, float, str):
            return _numbers(ascii(value)) if type(value) is float else ascii(value)
        raise NoLiteralError

    def _tensor(self, tensor: Tensor, inputs: Inputs, name: str) -> str:
        device = "" if tensor.is_cpu else f'.to("{tensor.device}")'
        if not tensor.is_floating_point():
            return f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype}){device}"
        if tensor.numel() <= _MOST_LITERALS or name != inputs.main:
            return f"torch.tensor({_numbers(str(tensor.tolist()))}, dtype=torch.{self._dtype}){device}"
        return f"{self._drawn(tensor, inputs)}{device}"

    def _drawn(self, tensor: Tensor, inputs: Inputs) -> str:
        """Large data is drawn at random, with equal values wherever the rows or positions of the real data are equal."""
        axes = inputs.axes[inputs.main]
        has_few_positions = 0 < inputs.length <= _MOST_LITERALS
        leading = [axes.batch or 0, *(axes.sequence if has_few_positions else ())]
        moved = tensor.movedim(leading, list(range(len(leading))))
        shape = tuple(moved.shape[len(leading) :])
        known = self._cells.setdefault(shape, [])
        numbers = []
        for cell in moved.reshape(-1, *shape):
            number = next((index for index, each in enumerate(known) if torch.equal(each, cell)), len(known))
            known += [cell] if number == len(known) else []
            numbers.append(number)
        if not self.tables:
            self.tables += ["", "", "def drawn(numbers, shape):", "    seeded = [torch.Generator().manual_seed(number) for number in numbers]"]
            self.tables.append(f"    return torch.stack([torch.randn(shape, generator=each) for each in seeded]).to(torch.{self._dtype})")
        return f"drawn({numbers}, {shape}).view({list(moved.shape)}).movedim({list(range(len(leading)))}, {leading}).contiguous()"


def _is_driver(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__module__ in (drivers.__name__, hf_drivers.__name__)


def _numbers(text: str) -> str:
    return text.replace("inf", "torch.inf").replace("nan", "torch.nan")
