"""Runs the model, and reads or replaces the outputs of the chosen call sites."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradproof import _torch
from gradproof._explain.inputs import Inputs
from gradproof._explain.lookups import Follower, Lookup
from gradproof._explain.targets import Target
from gradproof._report import GradproofError, closest
from gradproof._run import tree, user_code
from gradproof._run.sites import Sites

Change = Callable[[str, Tensor], Tensor]
"""Gets the name and the value of a site's output, and returns what the model goes on with."""


class Seen(NamedTuple):
    """One forward: the scores, the chosen sites' float outputs in call order, and the site of each."""

    scores: Tensor
    outputs: dict[str, Tensor]
    sites: dict[str, str]


class Runner:
    """Calls the model on any rows.

    Attributes:
        lookups: The embeddings that integer inputs feed. The first forward finds them.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, target: Target, layers: Any) -> None:
        self.model, self.inputs, self.target = model, inputs, target
        self.sites = Sites({"": model})
        self.globs = None if layers is None else self._globs(layers)
        self.lookups: dict[str, Lookup] = {}
        self._needs_sites = layers is not None

    def discover(self, tensors: Mapping[str, Tensor], rows: int) -> Seen:
        """The first forward."""
        integers = [(n, t) for n, t in tensors.items() if not t.is_floating_point() and n not in self.inputs.structural]
        follower = Follower(self.sites, integers)
        self.lookups = follower.lookups
        if integers:
            self._needs_sites = True
            with follower:
                seen = self.look(tensors, rows)
        else:
            seen = self.look(tensors, rows)
        ran = [row["site"] for row in self.sites.called[1:]]
        for glob in self.globs or ():
            if not any(self.sites.matches(site, glob) for site in seen.sites.values()):
                if len(glob) == 1 and (sharers := self._sharers(glob[0])):
                    glob += sharers
                    return self.discover(tensors, rows)
                raise GradproofError(
                    f"layers= names {glob[0]!r:.80}, but no call site of that name returned a floating-point tensor."
                    + closest(glob[0], ran)
                )
        return seen

    def look(self, tensors: Mapping[str, Tensor], rows: int) -> Seen:
        """Run the model as it is."""
        outputs: dict[str, Tensor] = {}
        sites: dict[str, str] = {}

        def keep(name: str, value: Tensor) -> Tensor:
            outputs[name], sites[name] = value.detach().clone(), self.sites.stack[-1]
            return value

        return Seen(self.run(tensors, rows, keep).detach(), outputs, sites)

    def run(self, tensors: Mapping[str, Tensor], rows: int, change: Change) -> Tensor:
        """The scores, with `change` applied at the chosen sites."""

        def around(site: str, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            if not self._chosen(site):
                return result
            # A cache that a layer returns is the whole model's, so other objects are left closed.
            parts = tree.walk(result, "", depth=2) if isinstance(result, Tensor | tuple | list | Mapping) else ()
            floats = {
                id(t): (n, t) for n, t in reversed(list(parts)) if isinstance(t, Tensor) and t.is_floating_point()
            }
            changed = {
                key: change(site + suffix * (len(floats) > 1), t) for key, (suffix, t) in reversed(floats.items())
            }
            return tree.replace(result, lambda tensor: changed.get(id(tensor), tensor))

        args, kwargs = self.inputs.arguments(tensors)
        with self.sites.follow(around_site=around) if self._needs_sites else nullcontext():
            output = user_code.forward(self.model, args, kwargs, "The model")
        return self.target.scores(output, tensors, rows)

    def _chosen(self, site: str) -> bool:
        return (
            site in self.lookups if self.globs is None else any(self.sites.matches(site, glob) for glob in self.globs)
        )

    def _sharers(self, name: str) -> list[str]:
        """An embedding such as T5's `shared` never runs, and stands for those that hold its weight."""
        embeddings = {path: m for path, m in self.sites.modules().items() if isinstance(m, nn.Embedding)}
        return [
            path
            for path, module in embeddings.items()
            if name in embeddings and module.weight is embeddings[name].weight
        ]

    def _globs(self, layers: Any) -> list[list[str]]:
        """For each layer, the names that it may run under."""
        several = isinstance(layers, Iterable) and not isinstance(layers, str | nn.Module)
        given = list(layers) if several or isinstance(layers, nn.ModuleList) else [layers]
        found = []
        for layer in given:
            name = self.sites.path(_torch.unwrapped(layer)) if isinstance(layer, nn.Module) else layer
            if not isinstance(name, str) or not name:
                raise GradproofError(f"layers= takes the model's own submodules or their names, not {layer!r:.60}.")
            found.append([name])
        if not found:
            raise GradproofError("layers= is empty. Leave it out for the inputs and their embeddings.")
        return found
