"""Call sites: a module's path, and which of its calls is meant (`embed`, `embed#1`)."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from gradproof._engine import private

Stack = tuple[str, ...]
"""The call sites that are open at some moment, the root first."""


def join(*parts: str) -> str:
    """A dotted path, without empty parts and without the wrapper that `torch.compile` adds."""
    return ".".join(p for part in parts for p in part.split(".") if p and p != private.COMPILED_WRAPPER)


class Sites:
    """Names the modules of a subject, and follows which of them are running."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.stack: Stack = ("",)
        self._paths: dict[int, str] = {}
        self._aliases: dict[str, list[str]] = {}
        self._calls: Counter[str] = Counter()
        self.roots: dict[str, nn.Module] = {}
        for prefix, root in roots.items():
            self.add(prefix, root)

    def add(self, prefix: str, root: nn.Module) -> None:
        """Name `root` and everything in it. A module keeps the first name that it got."""
        self.roots[prefix] = root
        for path, module in root.named_modules(remove_duplicate=False):
            name = join(prefix, path)
            self._aliases.setdefault(self._paths.setdefault(id(module), name), []).append(name)

    def path(self, module: nn.Module) -> str | None:
        """The first name of a module, if it has one."""
        return self._paths.get(id(module))

    def matches(self, site: str, globs: Iterable[str]) -> bool:
        """Whether a glob names this call, or its module under any of its paths."""
        call = re.search(r"#\d+$", site)
        path, number = (site[: call.start()], call[0]) if call else (site, "#0")
        names = [name + suffix for name in self._aliases.get(path, [path]) for suffix in ("", number)]
        return any(glob == name or fnmatchcase(name, glob) for glob in globs for name in names)

    @contextmanager
    def follow(self, on_call: Callable[[nn.Module, Any, Any], None] | None = None, start: Stack = ()) -> Iterator[None]:
        """Keep `stack` up to date during one call of the root, and tell `on_call` of each module's call.

        `start` holds the sites that count as open already, when only a part of the model runs.
        """
        thread = threading.get_ident()

        def around(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if threading.get_ident() != thread or private.running_node() is not None:
                return call(*args, **kwargs)  # recomputation in a backward is no new call
            if on_call is not None and self.path(module) is None:
                on_call(module, args, kwargs)
            before, path = self.stack, self.path(module)
            wrapped = before[-1].partition("#")[0] == path
            if path is not None and not wrapped:
                count = self._calls[path]
                self._calls[path] += 1
                self.stack = (*before, f"{path}#{count}" if count else path)
            try:
                if on_call is not None and path is not None:
                    on_call(module, args, kwargs)
                return call(*args, **kwargs)
            finally:
                self.stack = before

        self._calls.clear()
        self.stack = ("", *start)
        with private.around_modules(around):
            yield
