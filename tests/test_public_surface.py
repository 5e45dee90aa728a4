"""The public names, signatures and flags. A line of `public_surface.txt` may be added, but never changed or removed."""

import dataclasses
import inspect
from pathlib import Path

import typer

import gradproof as gp
from gradproof._cli import app
from gradproof._conformance.generated import Make
from gradproof._report import Kind
from gradproof._traces.capture.recorder import Recorder
from gradproof._traces.trace import Trace


def parameters(name, function):
    """A line for each parameter, so that a new keyword only adds one."""
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"position {position}"
        default = "required" if parameter.default is parameter.empty else f"default {parameter.default!r}"
        yield f"{name}({parameter.name}): {place}, {default}"


def members(name, kind):
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield from [f"{name}.{field.name}"] * (not field.name.startswith("_"))
    for key, value in vars(kind).items():
        if not key.startswith("_") or key == "__call__":
            yield from parameters(f"{name}.{key}", value) if inspect.isfunction(value) else [f"{name}.{key}"]


def surface():
    for prefix, module in (("gp", gp), ("gp.ops", gp.ops)):
        for name, value in ((f"{prefix}.{key}", getattr(module, key)) for key in module.__all__):
            yield name
            if inspect.isfunction(value) or value in (gp.OpSpec, gp.ops.EmbeddingBag):
                yield from parameters(name, value)
            if inspect.isclass(value):
                yield from members(name, value)
    for name, kind in (("recorder", Recorder), ("trace", Trace), ("make", Make)):
        yield from members(name, kind)
    yield from (f"finding kind {kind}" for kind in Kind)
    for name, command in typer.main.get_command(app).commands.items():
        yield f"gradproof {name}"
        given = [p for p in command.params if p.param_type_name == "argument"]
        yield from (
            f"gradproof {name}: argument {i} is {p.name}, {'required' if p.required else 'optional'}"
            for i, p in enumerate(given)
        )
        yield from (
            f"gradproof {name} {flag}" for p in command.params if p not in given for flag in p.opts + p.secondary_opts
        )


def test_nothing_is_lost_and_nothing_is_added_by_accident():
    pinned, now = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines()), set(surface())
    assert sorted(pinned - now) == [], "This would break programs written against a release."
    assert sorted(now - pinned) == [], "If these are meant to be public for good, add them to public_surface.txt."
