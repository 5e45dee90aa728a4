"""Every example in a docstring runs, and every public function and class has one."""

import doctest
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import gradproof as gp
from gradproof._traces.trace import Trace

PACKAGE = Path(gp.__file__).parent

NEED_A_FRAMEWORK = ["from_jax", "from_tensorflow"]

PUBLIC = {name: getattr(module, name) for module in (gp, gp.ops) for name in module.__all__ if name != "ops"}
PUBLIC["Trace"] = Trace  # what `open_trace` returns


def examples():
    """The docstrings that have examples. Only the modules that hold some are imported."""
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>>" in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
            for test in doctest.DocTestFinder().find(importlib.import_module(name)):
                if not PUBLIC.keys().isdisjoint(test.name.split(".")):
                    test.globs = {}  # so that it works when a user pastes it
                if test.examples and test.name.split(".")[-1] not in NEED_A_FRAMEWORK:
                    yield test


@pytest.mark.parametrize("example", list(examples()), ids=lambda example: example.name)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = []
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example, out=output.append)
    assert not result.failed, "".join(output)


@pytest.mark.heavy
@pytest.mark.parametrize("name", NEED_A_FRAMEWORK)
def test_example_with_a_framework(name, tmp_path):
    """Each in a process of its own, since their compilers and Triton's do not share one."""
    (tmp_path / "example.txt").write_text(inspect.getdoc(PUBLIC[name]), encoding="utf-8")
    command = [sys.executable, "-m", "doctest", "example.txt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example(name):
    assert doctest.DocTestParser().get_examples(PUBLIC[name].__doc__ or "")
