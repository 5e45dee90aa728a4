"""What `file.py:name` and `package.module:name` stand for."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from gradproof._report import GradproofError, closest
from gradproof._run import frames

_LEAST_SIMILARITY = 0.4
"""A module has many names, so only those this much like a wrong one are suggested."""


def attribute(name: str, forms: str) -> Any:
    """Import it. `forms` is a sentence on how to name one, for errors."""
    where, _, path = name.rpartition(":")
    if not where or not path:
        raise GradproofError(f"{name!r} names nothing. {forms}")
    found: Any = _import_file(where, forms) if _is_file_name(where) else _import_module(where, forms)
    for part in path.split("."):
        if not hasattr(found, part):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise GradproofError(f"{where} has no {path!r}.{closest(part, public, _LEAST_SIMILARITY)}")
        found = getattr(found, part)
    return found


def _is_file_name(where: str) -> bool:
    return where.endswith(".py") or os.sep in where


def _import_module(name: str, forms: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        # What is missing may also be something that the module itself imports.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise GradproofError(f"There is no module {name}. {forms}") from error
        raise _failed_import(name, error) from error


def _import_file(name: str, forms: str) -> ModuleType:
    path = Path(name).expanduser().absolute()
    if not path.is_file() or path.suffix != ".py":
        raise GradproofError(f"There is no Python file {name}. {forms}")
    sys.path[:0] = [str(path.parent), os.getcwd()]  # it may import its neighbours, as a script does
    try:
        return _run_file(path)
    except (Exception, SystemExit) as error:
        raise _failed_import(name, error) from error


def _failed_import(name: str, error: BaseException) -> GradproofError:
    return GradproofError(f"Importing {name} raised {frames.describe(error)}")


def _run_file(path: Path) -> ModuleType:
    """A file runs only once, and does not displace another module that has its name."""
    loaded = sys.modules.get(path.stem)
    if loaded is not None and getattr(loaded, "__file__", None) == str(path):
        return loaded
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_under_check"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
