"""Call sites: a module's path, and which of its calls is meant (`embed`, `embed#1`)."""

import copy
import dataclasses
import functools
import inspect
import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradproof import _torch
from gradproof._run import tree

Stack = tuple[str, ...]
"""The call sites that are open at some moment, the root first."""

_CONFIG_NAMES = ("config", "cfg", "args", "params", "options", "settings")
_MOST_ENTRIES = 16


def join(prefix: str, root: nn.Module, path: str) -> str:
    """`prefix` and a dotted path within `root`, without the parts that torch's wrappers add."""
    parts = [prefix] if prefix else []
    owner: Any = root
    for part in filter(None, path.split(".")):
        if not (isinstance(owner, nn.Module) and _torch.wrapper_name(owner) == part):
            parts.append(part)
        owner = getattr(owner, part, None) if isinstance(owner, nn.Module) else None
    return ".".join(parts)


def natural(name: str) -> list[Any]:
    """A key that sorts `layers.2` before `layers.10`."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def named_tensors(prefix: str, root: nn.Module) -> list[tuple[str, Tensor]]:
    """The parameters and buffers under all their plain names. Under FSDP2 those are the sharded ones."""
    named = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
    resting = _torch.resting(root)
    return [(join(prefix, root, path), resting.get(id(tensor), tensor)) for path, tensor in named]


def names_by_tensor(roots: Mapping[str, nn.Module]) -> dict[Tensor, list[str]]:
    """Each parameter and buffer of some models once, with all its names."""
    names: dict[Tensor, list[str]] = {}
    for prefix, root in roots.items():
        for name, tensor in named_tensors(prefix, root):
            names.setdefault(tensor, []).append(name)
    return names


class SiteCounter:
    """Numbers the calls of each module within one forward."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()

    def next_site(self, path: str) -> str:
        """Count a call, and name it: `embed` for the first, `embed#1` for the second."""
        earlier = self.calls[path]
        self.calls[path] += 1
        return f"{path}#{earlier}" if earlier else path


class Sites:
    """Names the modules of a subject, and follows which of them are running.

    Attributes:
        called: The call sites of the last run in order, as a report lists them.
        in_other_threads: The paths of the modules that another thread called during that run.
    """

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.stack: Stack = ("",)
        self.called: list[dict[str, Any]] = []
        self.in_other_threads: list[str] = []
        self._paths: dict[int, str] = {}
        self._aliases: dict[str, list[str]] = {}
        self.roots: dict[str, nn.Module] = {}
        for prefix, root in roots.items():
            self.add(prefix, root)

    def add(self, prefix: str, root: nn.Module) -> None:
        """Name `root` and everything in it. A module keeps the first name that it got."""
        self.roots[prefix] = root
        for path, module in root.named_modules(remove_duplicate=False):
            name = join(prefix, root, path)
            self._aliases.setdefault(self._paths.setdefault(id(module), name), []).append(name)

    @contextmanager
    def recomputation(self) -> Iterator[set[str | None]]:
        """Collect the paths of the modules that run meanwhile, as they do in a backward under checkpointing."""
        paths: set[str | None] = set()

        def around(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            paths.add(self.path(module))
            return call(*args, **kwargs)

        with _torch.MODULE_CALLS.installed(around):
            yield paths

    def path(self, module: nn.Module) -> str | None:
        """The first name of a module, if it has one."""
        return self._paths.get(id(module))

    def aliases(self) -> dict[str, str]:
        """The first path of each module that has several, by its other paths."""
        return {name: path for path, names in self._aliases.items() for name in names if name != path}

    def modules(self) -> dict[str, nn.Module]:
        """Every module under each of its names; a wrapper hides the module that it wraps."""
        named = [
            (join(prefix, root, path), module)
            for prefix, root in self.roots.items()
            for path, module in root.named_modules(remove_duplicate=False)
        ]
        return dict(reversed(named))

    def matches(self, site: str, globs: Iterable[str]) -> bool:
        """Whether a glob names this call, or its module under any of its paths."""
        call = re.search(r"#\d+$", site)
        path, number = (site[: call.start()], call[0]) if call else (site, "#0")
        names = [name + suffix for name in self._aliases.get(path, [path]) for suffix in ("", number)]
        return any(glob == name or fnmatchcase(name, glob) for glob in globs for name in names)

    @contextmanager
    def follow(
        self,
        on_call: Callable[[nn.Module, Any, Any], None] | None = None,
        start: Stack = (),
        around_site: Callable[..., Any] | None = None,
    ) -> Iterator[None]:
        """Keep `stack` up to date during one call of the root, and tell `on_call` of each module's call.

        `start` holds the sites that count as open already, when only a part of the model runs.
        `around_site(site, module, call, args, kwargs)` makes the call at each site below those.
        """
        thread, counter = threading.get_ident(), SiteCounter()

        def around(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if _torch.running_node() is not None:
                return call(*args, **kwargs)  # recomputation in a backward is no new call
            if threading.get_ident() != thread:
                self._note_other_thread(module)
                return call(*args, **kwargs)
            if on_call is not None and self.path(module) is None:
                on_call(module, args, kwargs)
            before, path = self.stack, self.path(module)
            wrapped = before[-1].partition("#")[0] == path
            if path is not None and not wrapped:
                self.stack = (*before, counter.next_site(path))
                self.called.append(_entry(self.stack, _torch.unwrapped(module)))
            try:
                if on_call is not None and path is not None:
                    on_call(module, args, kwargs)
                if around_site is not None and self.stack is not before:
                    return around_site(self.stack[-1], module, call, args, kwargs)
                return call(*args, **kwargs)
            finally:
                self.stack = before

        self.stack = ("", *start)
        self.in_other_threads = []
        root = self.roots.get("")
        self.called = [_entry(self.stack, None if start or root is None else _torch.unwrapped(root))]
        with _torch.MODULE_CALLS.installed(around):
            yield

    def _note_other_thread(self, module: nn.Module) -> None:
        """A call of the root itself is another user of the same model, and no part of this run."""
        if path := self.path(module):
            self.in_other_threads.append(path)


def settings(module: nn.Module) -> dict[str, Any]:
    """The plain public attributes of a module, such as `eps`, `scaling['default']` and `config.rope_theta`."""
    return {name: value for name, _, _, value in _settings(_torch.unwrapped(module))}


def _settings(module: nn.Module) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each with its name, the dict or object that holds it, its key there, and its value."""
    for key, value in vars(module).items():
        if key.startswith("_"):
            continue
        if _is_plain(value):
            yield key, vars(module), key, value
        elif _is_config(key, value):
            yield from _config_settings(module, key, value)
        else:
            yield from _entries(key, value)


def _is_plain(value: Any) -> bool:
    simple = (bool, int, float, str, type(None))
    return isinstance(value, simple) or (isinstance(value, tuple) and all(isinstance(v, simple) for v in value))


def _is_config(key: str, value: Any) -> bool:
    is_object = not isinstance(value, (Mapping, Tensor, *tree.SEALED)) and bool(tree.children(value))
    return is_object and (key.lower().endswith(_CONFIG_NAMES) or dataclasses.is_dataclass(value))


def _entries(name: str, table: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    """A small dict holds settings, as peft's do for each adapter. A large one holds data."""
    if isinstance(table, dict) and len(table) <= _MOST_ENTRIES:
        for key, value in table.items():
            if isinstance(key, str) and _is_plain(value):
                yield f"{name}[{key!r}]", table, key, value


def _config_settings(module: nn.Module, name: str, config: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    """A config is shared by the whole model, so only what this module may use of it counts.

    That is what its code names. Buffers are often computed elsewhere, so a module with some gets all the numbers too.
    """
    kind: type = type(module)
    named, has_buffers = _names_in_code(kind), next(module.buffers(recurse=False), None) is not None
    for suffix, key, value in tree.children(config):
        if not isinstance(key, str) or key.startswith("_"):
            continue
        own = [(name + suffix, config, key, value)] if _is_plain(value) else _entries(name + suffix, value)
        yield from (each for each in own if key in named or (has_buffers and type(each[3]) in (int, float)))


@functools.lru_cache(maxsize=1024)
def _names_in_code(kind: type) -> frozenset[str]:
    """The attributes that the methods of a class mention, short of those that it inherits from a framework."""
    members = [
        member for base in kind.__mro__ if "forward" in vars(base) or base is kind for member in vars(base).values()
    ]
    functions = [getattr(member, "__func__", member) for member in members]
    codes = [
        inspect.unwrap(each).__code__
        for each in functions
        if inspect.isfunction(each) and inspect.isfunction(inspect.unwrap(each))
    ]
    return frozenset(name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str))


class SettingChange(NamedTuple):
    """A plain attribute in which two modules differ."""

    key: str
    reference: Any
    candidate: Any

    def describe(self) -> str:
        """Finish the sentence "The candidate has ..."."""
        return f"{self.key}={self.candidate!r:.40} and the reference {self.key}={self.reference!r:.40}"


def setting_changes(reference: Mapping[str, Any], candidate: Mapping[str, Any]) -> list[SettingChange]:
    """The settings that both have, with other values. A trace holds a tuple as a list, and infinity as text."""
    return [
        SettingChange(key, reference[key], value)
        for key, value in candidate.items()
        if key in reference and as_json(reference[key]) != as_json(value)
    ]


def as_json(value: Any) -> Any:
    """A setting as strict JSON holds it."""
    if isinstance(value, tuple | list):
        return [as_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def with_settings(model: nn.Module, changes: Mapping[str, Mapping[str, Any]]) -> nn.Module:
    """A copy that shares the model's weights, and whose modules at some paths have settings read from a trace."""
    twin = copy.deepcopy(model, {id(tensor): tensor for _, tensor in named_tensors("", model)})
    modules = Sites({"": twin}).modules()
    for path, changed in changes.items():
        module = _torch.unwrapped(modules[path])
        places = {name: (holder, key) for name, holder, key, _ in _settings(module)}
        for name, value in changed.items():
            holder, key = places.get(name, (vars(module), name))
            assign = dict.__setitem__ if isinstance(holder, dict) else object.__setattr__
            assign(holder, key, tuple(value) if isinstance(value, list) else value)
    return twin


def _entry(stack: Stack, module: nn.Module | None) -> dict[str, Any]:
    return {"site": stack[-1], "type": "" if module is None else type(module).__name__, "depth": len(stack) - 1}
