"""What a subject is, and how the public names of a library become subjects with no line written for each."""

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from gradproof._run.tree import tensors
from tests.cases.tools import Apply

ROWS = 3
MOST_WEIGHTS = 3_000_000
MOST_TRIES = 24


class Subject(NamedTuple):
    """Something of another library to check.

    Attributes:
        build: Returns the module and its arguments, or for an optimizer a function of the parameters.
        kind: "rows" for a module that treats each row by itself, "whole" for any other, or "optimizer".
    """

    name: str
    build: Callable
    kind: str = "rows"


class NoInputError(Exception):
    """Plain torch gives it no finite gradient on any input that was tried."""


def normal(*shape):
    return lambda: torch.randn(shape, requires_grad=True)


def uniform(*shape, grad=True):
    return lambda: (0.05 + 0.9 * torch.rand(shape)).requires_grad_(grad)


def integers(high, *shape):
    return lambda: torch.randint(high, shape)


def floats(output):
    return [tensor for _, tensor in tensors(output) if tensor.is_floating_point() or tensor.is_complex()]


def plain_run(model, args):
    """The outputs and all gradients, as one vector each. The draws are the same in each call."""
    torch.manual_seed(0)
    leaves = [tensor for tensor in [*floats(args), *model.parameters()] if tensor.requires_grad]
    outputs = [tensor for tensor in floats(model(*args)) if tensor.requires_grad]
    cotangents = [torch.randn(each.shape).to(each) for each in outputs]
    gradients = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
    return flat(outputs), flat(each for each in gradients if each is not None)


def flat(parts):
    return torch.cat([each.detach().to_dense().flatten().to(torch.complex128) for each in parts])


def require_usable(model, args):
    if sum(weight.numel() for weight in model.parameters()) > MOST_WEIGHTS:
        raise NoInputError("too large")
    outputs, gradients = plain_run(model, args)
    if not (outputs.isfinite().all() and gradients.isfinite().all() and gradients.any()):
        raise NoInputError("no finite gradient")


def in_usable_mode(model, args):
    """Eval mode, unless the module has a gradient only while it trains."""
    try:
        require_usable(model.eval(), args)
    except Exception:
        require_usable(model.train(), args)
    return model


def required(function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each.name for each in named if each.default is each.empty]


def fillings(names, table):
    """Each way to give the names a value. In `table` a key lists names, and a list holds values to try in turn."""
    values = {name: value for key, value in table.items() for name in key.split()}
    if missing := [name for name in names if name not in values]:
        raise NoInputError(f"no value for {missing}")
    return itertools.product(*(values[name] if isinstance(values[name], list) else [values[name]] for name in names))


def made(values):
    """A function among the values makes one, so that each subject gets its own."""
    return tuple(value() if inspect.isfunction(value) else value for value in values)


def guess(thing, table, inputs=None):
    """A module and arguments on which plain torch gives a gradient, with each required parameter from the table."""
    is_class = inspect.isclass(thing)
    settings = required(thing) if is_class else []
    inputs = inputs or (required(thing.forward)[1:] if is_class else required(thing))
    tries = itertools.product(fillings(settings, table), fillings(inputs or ["x"], table))
    errors = []
    for setting, values in itertools.islice(tries, MOST_TRIES):
        try:
            model = thing(**dict(zip(settings, made(setting), strict=True))) if is_class else Apply(thing)
            args = made(values)
            return in_usable_mode(model, args), args
        except Exception as error:
            errors.append(error)
    raise NoInputError(repr(errors[0]))


def public(module):
    """The names that a module of a library exports, and that come from that library."""
    library = module.__name__.partition(".")[0]
    for name in sorted(getattr(module, "__all__", None) or dir(module)):
        thing = getattr(module, name, None)
        if not name.startswith("_") and str(getattr(thing, "__module__", "")).partition(".")[0] == library:
            yield name, thing


def layers(module, table, kind="rows", inputs=None):
    classes = {each: name for name, each in public(module) if inspect.isclass(each) and issubclass(each, nn.Module)}
    return [Subject(name, partial(guess, each, table, inputs), kind) for each, name in classes.items()]


def functions(module, table, kind="whole"):
    found = {each: name for name, each in public(module) if inspect.isfunction(each)}
    return [Subject(name, partial(guess, each, table), kind) for each, name in found.items()]


def without_downloads(subjects, names):
    """Leave out those that would fetch weights as soon as they are built or called."""
    return [each for each in subjects if each.name not in names.split()]


def given(name, make, *inputs, kind="rows"):
    """A subject that is spelled out."""

    def build():
        model, args = make().eval(), made(inputs)
        require_usable(model, args)
        return model, args

    return Subject(name, build, kind)
