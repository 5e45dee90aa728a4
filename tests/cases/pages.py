"""Follows a page of the manual from top to bottom, as a reader would.

| Block                     | What is done with it                                                           |
| python, python title="f"  | It runs, with the names of the blocks before it. With a title it is saved.     |
| py                        | It quotes a file in the working directory.                                     |
| diff title="f"            | The file is edited.                                                            |
| sh                        | Each line runs. It must exit with 0, or with 1 if the page shows a failure.    |
| text                      | The block before it must have printed this. A line of `...` stands for others. |
"""

import contextlib
import io
import linecache
import math
import os
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from typer.testing import CliRunner

from gradproof._cli import app

FENCE = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)
MEASURED = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?|(?<!=)\de-\d+|\d+(?=%))")


@dataclass(frozen=True)
class Block:
    language: str
    file: str
    text: str


def blocks_of(page):
    return [Block(*parts) for parts in FENCE.findall(page.read_text(encoding="utf-8"))]


def in_a_shell(command):
    """The exit code, stdout and stderr of a command, with this environment's programs first on the PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(command, shell=True, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def in_this_process(command):
    """The same for `gradproof` and `python`, without the seconds that each would take to import torch."""
    program, *arguments = shlex.split(command, comments=True)
    if program not in ("gradproof", "python"):
        return in_a_shell(command)
    try:
        with mock.patch.object(sys, "path", [os.getcwd(), *sys.path]):
            if program == "gradproof":
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                return result.exit_code, result.stdout, result.stderr
            with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()) as printed:
                runpy.run_path(arguments[0], run_name="__main__")
            return 0, printed.getvalue(), ""
    finally:
        forget_the_readers_files()


def forget_the_readers_files():
    """So that the next command sees an edit, as a new process would."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(os.getcwd()):
            del sys.modules[name]
    linecache.clearcache()


def edit(file, diff):
    lines = diff.splitlines(keepends=True)
    before, after = ("".join(line[1:] or "\n" for line in lines if line[0] != sign) for sign in "+-")
    source = file.read_text()
    assert source.count(before) == 1, f"{file} should have these lines once:\n{before}"
    file.write_text(source.replace(before, after))


def shows(shown, printed):
    """Whether the page's text is what was printed, apart from line breaks.

    A measured number may be off by a tenth, or by 1e-3, since rounding differs between processors.
    """
    rest = " ".join(printed.split())
    for excerpt in re.split(r"^ *\.\.\.$", shown, flags=re.MULTILINE):
        parts = MEASURED.split(" ".join(excerpt.split()))
        words, numbers = parts[::2], parts[1::2]
        match = re.search(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)".join(map(re.escape, words)), rest)
        if match is None:
            return False
        for number, real in zip(numbers, match.groups(), strict=True):
            if not math.isclose(float(number), float(real), rel_tol=0.1, abs_tol=1e-3):
                return False
        rest = rest[match.end() :]
    return True


def run_commands(text, fails, run):
    """What the last command prints. Only that one may fail."""
    commands = text.splitlines()
    for number, command in enumerate(commands, 1):
        code, printed, errors = run(command)
        expected = 1 if fails and number == len(commands) else 0
        assert code == expected, f"`{command}` exits with {code}:\n{printed}\n{errors[-3000:]}"
    return printed


def run_python(text, names):
    script = Path("example.py")
    script.write_text(text)
    linecache.clearcache()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(text, script.resolve(), "exec"), names)
    return printed.getvalue()


def follow(blocks, run):
    """Do what the blocks say in the working directory. `run` is `in_a_shell` or `in_this_process`."""
    names, printed = {"__name__": "example"}, ""
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        if block.language == "diff":
            edit(Path(block.file), block.text)
        elif block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "python":
            printed = run_python(block.text, names)
        elif block.language == "sh":
            fails = following is not None and following.language == "text" and "FAIL" in following.text
            printed = run_commands(block.text, fails, run)
        elif block.language == "py":
            assert any(block.text in file.read_text() for file in Path().glob("*.py")), f"no file has:\n{block.text}"
        else:
            assert block.language == "text", f"nothing runs a block of {block.language}"
            assert shows(block.text, printed), f"The page shows:\n{block.text}\nThe real output is:\n{printed}"
