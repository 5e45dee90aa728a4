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


def attribute(name: str, forms: str) -> Any:
    """Import it. `forms` is a sentence on how to name one, for errors."""
    where, _, path = name.rpartition(":")
    if not where or not path:
        raise GradproofError(f"{name!r} names nothing. {forms}")
    found: Any = _import(where, forms)
    for part in path.split("."):
        if not hasattr(found, part):
            raise GradproofError(
                f"{where} has no {path!r}.{closest(part, (n for n in dir(found) if n[0] != '_'), 0.4)}"
            )
        found = getattr(found, part)
    return found


def _import(where: str, forms: str) -> ModuleType:
    is_file = where.endswith(".py") or os.sep in where
    path = Path(where).expanduser().absolute()
    if is_file and not (path.is_file() and path.suffix == ".py"):
        raise GradproofError(f"There is no Python file {where}. {forms}")
    sys.path[:0] = [str(path.parent), os.getcwd()] if is_file else [os.getcwd()]
    try:
        return _run_file(path) if is_file else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not is_file and f"{where}.".startswith(f"{error.name}."):
            raise GradproofError(f"There is no module {where}. {forms}") from error
        raise GradproofError(f"Importing {where} raised {frames.describe(error)}") from error


def _run_file(path: Path) -> ModuleType:
    loaded = sys.modules.get(path.stem)
    if loaded is not None and getattr(loaded, "__file__", None) == str(path):
        return loaded
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_under_check"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
