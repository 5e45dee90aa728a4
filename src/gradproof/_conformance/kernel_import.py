"""The lines with which a script in another process binds the name `kernel`.

They leave a `kernel` alone that is set already, so that the script can be run on a mended one.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gradproof._run import frames


def lines_for(kernel: Callable[..., Any]) -> list[str]:
    """Import the kernel by a name that it has here, or else ask the user to put it in."""
    owner = getattr(kernel, "__self__", None)
    if isinstance(owner, type) and (found := _importable_name(owner)):  # such as the `apply` of a Function
        module, name = found
        return lines_for_name(module, f"{name}.{kernel.__name__}")
    if found := _importable_name(kernel):
        return lines_for_name(*found)
    return [
        "kernel = globals().get('kernel')  # it has no importable name, so put yours here",
        'assert kernel, "Set `kernel` at the top of this script."',
    ]


def lines_for_name(module: str, name: str) -> list[str]:
    """Import an attribute of a module, which is given by its name or by the path of its file."""
    folders = [os.getcwd()]
    if module.endswith(".py"):
        folder, file = os.path.split(os.path.abspath(os.path.expanduser(module)))
        folders.insert(0, folder)
        module = file.removesuffix(".py")
    return [
        f"sys.path[:0] = {folders!r}",
        f"kernel = globals().get('kernel') or importlib.import_module({module!r}).{name}",
    ]


def _importable_name(value: Any) -> tuple[str, str] | None:
    """A module that holds the value, and the value's name there."""
    for namespace in _likely_namespaces(value):
        name = next((key for key, item in list(namespace.items()) if item is value), None)
        file = namespace.get("__file__") or ""
        if name is not None and file.endswith(".py"):
            # A script of the user's may be called `__main__`, so only its path will find it again.
            is_script = frames.is_users(file) and not namespace.get("__package__")
            return file if is_script else namespace["__name__"], name
    return None


def _likely_namespaces(value: Any) -> Iterator[dict[str, Any]]:
    """The globals of the value's own module, of torch, and of the user's code that has called us."""
    for name in (getattr(value, "__module__", None), "torch", "torch.nn.functional"):
        if (module := sys.modules.get(name or "")) is not None:
            yield vars(module)
    frame = inspect.currentframe()
    while frame is not None:
        if frames.is_users(frame.f_code.co_filename):
            yield frame.f_globals
        frame = frame.f_back
