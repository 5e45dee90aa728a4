"""`open_trace`: the tensors of a recorded run."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from gradproof._numerics import measures
from gradproof._report import GradproofError, closest
from gradproof._report.words import listing
from gradproof._run import layout
from gradproof._run.model import Call, Port, Run, Weight
from gradproof._run.values import Value
from gradproof._traces.store import sources


def open_trace(path: str | os.PathLike[str]) -> "Trace":
    """Open a folder that `record` wrote, a folder of OLMo's dumps, or a flat `.safetensors` or `.npz` file.

    Raises:
        GradproofError: The path holds no trace, or one of a newer format. A damaged file raises when it is read.

    Example:
        >>> import torch, gradproof as gp
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 2), torch.nn.Tanh())
        >>> with gp.record(model, "run"):
        ...     model(torch.randn(4, 8)).sum().backward()
        >>> trace = gp.open_trace("run")
        >>> trace.sites(0)
        ['', '0', '1']
        >>> trace.output(0, "1").shape, trace.gradient(0, "0.weight").shape
        (torch.Size([4, 2]), torch.Size([2, 8]))
    """
    return Trace(path)


class Trace:
    """A recorded run. Tensors are read from disk when asked for, onto the CPU.

    A sketch has the elements only of tensors with up to 1,024; `summary` works for all. Gradients come without a
    gradient scaler's factor.

    Attributes:
        steps: The numbers of the recorded steps, in order.
        detail: "full" or "sketch".

    Example:
        >>> import torch, gradproof as gp
        >>> model = torch.nn.Linear(8, 2)
        >>> with gp.record(model, "run", detail="sketch"):
        ...     output = model(torch.ones(512, 8))
        >>> summary = gp.open_trace("run").summary(0, "")["args[0]"]
        >>> summary["shape"], round(summary["rms"], 3)
        ([512, 8], 1.0)
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._source, self._path = sources.open_source(path), os.fspath(path)
        self._last: Run | None = None
        self.steps, self.detail = list(self._source.steps), self._source.detail

    def __repr__(self) -> str:
        return f"<Trace {self._path!r}: {self.detail}, {len(self.steps)} steps>"

    def environment(self, step: int) -> dict[str, Any]:
        """Versions, the seed and torch's flags."""
        return dict(self._step(step).environment)

    def micro_batches(self, step: int) -> int:
        """How often the model was called in a step."""
        return len(self._step(step).micro_batches)

    def sites(self, step: int, *, micro_batch: int = 0) -> list[str]:
        """The call sites, in the order in which they begin. The root is ""."""
        return list(self._calls(step, micro_batch)) if self.micro_batches(step) or micro_batch else []

    def inputs(self, step: int, site: str, *, micro_batch: int = 0) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `args` and `kwargs` that a site got."""
        call = self._call(step, site, micro_batch)
        return self._built(call.input_layout, call.inputs) or ((), {})

    def output(self, step: int, site: str, *, micro_batch: int = 0) -> Any:
        """What a site returned: a tensor, or tuples, lists and dicts of them."""
        call = self._call(step, site, micro_batch)
        return self._built(call.output_layout, call.outputs)

    def input_gradients(self, step: int, site: str, *, micro_batch: int = 0) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Like `inputs`, with what this site alone sent back to each tensor, or None."""
        call = self._call(step, site, micro_batch)
        return self._built(call.input_layout, call.inputs, self._step(step).scale) or ((), {})

    def output_gradient(self, step: int, site: str, *, micro_batch: int = 0) -> Any:
        """Like `output`, with the gradient that came back to each tensor, or None."""
        call = self._call(step, site, micro_batch)
        return self._built(call.output_layout, call.outputs, self._step(step).scale)

    def summary(self, step: int, site: str, *, micro_batch: int = 0) -> dict[str, dict[str, Any]]:
        """For each input and output of a site: "dtype", "shape", "rms", "non_finite" and "gradient_rms"."""
        call, scale = self._call(step, site, micro_batch), self._step(step).scale
        return {name: summary(port, scale) for name, port in {**call.inputs, **call.outputs}.items()}

    def parameters(self, step: int) -> list[str]:
        """The names of the parameters and buffers. A tied one is listed once, and found under each of its names."""
        return [weight.name for weight in self._step(step).weights]

    def parameter(self, step: int, name: str) -> Tensor:
        """A parameter or buffer at the start of a step."""
        return self._tensor(self._weight(step, name).value)

    def gradient(self, step: int, name: str) -> Tensor | None:
        """A parameter's gradient as the optimizer got it, so after clipping."""
        weight = self._weight(step, name)
        return None if weight.applied is None else self._tensor(weight.applied, weight.applied_scale)

    def update(self, step: int, name: str) -> Tensor | None:
        """How much a parameter changed during a step."""
        weight = self._weight(step, name)
        if weight.after is None or not weight.value.is_float:
            return None
        return self._tensor(weight.after) - self._tensor(weight.value)

    def _step(self, number: int) -> Run:
        if not isinstance(number, int) or number not in self.steps:
            known = listing([str(step) for step in self.steps], 10) or "none"
            raise GradproofError(f"{self._path} has no step {number!r:.40}. Its steps: {known}.")
        if self._last is None or self._last.step != number:
            self._last = self._source.read(number)
        return self._last

    def _calls(self, step: int, micro_batch: int) -> dict[str, Call]:
        batches = self._step(step).micro_batches
        if not isinstance(micro_batch, int) or not 0 <= micro_batch < len(batches):
            raise GradproofError(
                f"Step {step} has {len(batches)} micro-batches, counted from 0, so no {micro_batch!r}."
            )
        return {call.site: call for call in batches[micro_batch].walk()}

    def _call(self, step: int, site: str, micro_batch: int) -> Call:
        calls = self._calls(step, micro_batch)
        path, _, number = str(site).partition("#")
        path = self._step(step).aliases.get(path, path)
        name = path if number in ("", "0") else f"{path}#{number}"
        if name not in calls:
            raise _unknown(f"Step {step} has no call site", site, calls)
        return calls[name]

    def _weight(self, step: int, name: str) -> Weight:
        weights = {each: weight for weight in self._step(step).weights for each in weight.names}
        if not isinstance(name, str) or name not in weights:
            raise _unknown(f"Step {step} has no parameter or buffer", name, weights)
        return weights[name]

    def _built(self, shape: Any, ports: Mapping[str, Port], gradient_scale: float | None = None) -> Any:
        def tensor(name: str) -> Tensor | None:
            value = None if name not in ports else ports[name].gradient if gradient_scale else ports[name].value
            return None if value is None else self._tensor(value, gradient_scale or 1.0)

        return layout.build(shape, tensor)

    def _tensor(self, value: Value, scale: float = 1.0) -> Tensor:
        if not value.whole:
            raise GradproofError(
                f'{self._path} has only a sketch of this tensor. Use summary(), or record with detail="full".'
            )
        tensor = value.tensor().clone()
        return tensor if scale == 1 else (tensor.float() if tensor.dtype.itemsize < 4 else tensor) / scale


def summary(port: Port, scale: float) -> dict[str, Any]:
    """What a sketch knows of a tensor too."""
    value, gradient = port.value, port.gradient
    known = {
        "dtype": measures.dtype_name(value.dtype),
        "shape": value.shape,
        "rms": value.rms,
        "non_finite": value.non_finite,
    }
    return known | {"gradient_rms": None if gradient is None else gradient.rms / scale}


def _unknown(what: str, name: Any, known: Iterable[str]) -> GradproofError:
    return GradproofError(f"{what} {name!r:.80}.{closest(name, known)}")
