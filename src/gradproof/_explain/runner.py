"""Runs the model, and reads or replaces the outputs of the layers that get the attributions."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradproof import _torch
from gradproof._explain.inputs import NamedInputs
from gradproof._explain.lookups import EmbeddingLookup, LookupTracker
from gradproof._explain.targets import TargetScorer
from gradproof._report import GradproofError, closest
from gradproof._run import tree, user_code
from gradproof._run.sites import Sites

ReplaceOutput = Callable[[str, Tensor], Tensor]
"""Gets the name and the value of a layer's output, and returns what the model goes on with."""


class ObservedForward(NamedTuple):
    """One forward of the model as it is.

    Attributes:
        scores: In the shape [rows, classes].
        outputs: The float outputs of the chosen layers in call order, by names such as `embed` or `rnn[0]`.
        sites: The call site of each of those.
    """

    scores: Tensor
    outputs: dict[str, Tensor]
    sites: dict[str, str]


class LayerRunner:
    """Calls the model on any rows. The chosen layers are those of `layers=`, or else the embeddings.

    Attributes:
        has_named_layers: The user gave `layers=`.
        lookups: By call site, the embeddings that integer inputs feed. `discover` finds them.
    """

    def __init__(self, model: nn.Module, inputs: NamedInputs, target: TargetScorer, layers: Any) -> None:
        self.model = model
        self.inputs = inputs
        self.target = target
        self.has_named_layers = layers is not None
        self.lookups: dict[str, EmbeddingLookup] = {}
        self._sites = Sites({"": model})
        # For each layer, the globs that it may run under. The user's own comes first.
        self._layer_globs = [[name] for name in self._layer_names(layers)] if self.has_named_layers else []
        # Following the call sites costs time, and float inputs alone do not need it.
        self._follows_sites = self.has_named_layers

    def discover(self, tensors: Mapping[str, Tensor], rows: int) -> ObservedForward:
        """The first forward, which finds the embeddings and makes sure that each named layer runs."""
        forward = self._observe_with_lookups(tensors, rows)
        for globs in self._layer_globs:
            if any(self._sites.matches(site, globs) for site in forward.sites.values()):
                continue
            name, *stand_ins = globs
            if not stand_ins and (sharers := self._embeddings_sharing(name)):
                globs.extend(sharers)
                return self.discover(tensors, rows)
            called = [call["site"] for call in self._sites.called[1:]]
            raise GradproofError(
                f"layers= names {name!r:.80}, but no call site of that name returned a floating-point tensor."
                + closest(name, called)
            )
        return forward

    def observe(self, tensors: Mapping[str, Tensor], rows: int) -> ObservedForward:
        """Run the model as it is."""
        outputs: dict[str, Tensor] = {}
        sites: dict[str, str] = {}

        def keep(name: str, value: Tensor) -> Tensor:
            outputs[name] = value.detach().clone()
            sites[name] = self._sites.stack[-1]
            return value

        return ObservedForward(self.run(tensors, rows, keep).detach(), outputs, sites)

    def run(self, tensors: Mapping[str, Tensor], rows: int, replace: ReplaceOutput) -> Tensor:
        """The scores, with `replace` applied to the outputs of the chosen layers."""

        def around(site: str, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            if not self._is_chosen(site):
                return result
            replaced = {id(tensor): replace(name, tensor) for name, tensor in _float_outputs(site, result).items()}
            return tree.replace(result, lambda tensor: replaced.get(id(tensor), tensor))

        args, kwargs = self.inputs.arguments(tensors)
        with self._sites.follow(around_site=around) if self._follows_sites else nullcontext():
            output = user_code.forward(self.model, args, kwargs, "The model")
        return self.target.scores(output, tensors, rows)

    def _observe_with_lookups(self, tensors: Mapping[str, Tensor], rows: int) -> ObservedForward:
        integers = {
            name: tensor
            for name, tensor in tensors.items()
            if not tensor.is_floating_point() and name not in self.inputs.structural
        }
        if not integers:
            return self.observe(tensors, rows)
        tracker = LookupTracker(self._sites, integers)
        # The tracker fills this in as the model runs, so an embedding is chosen by the time that it returns.
        self.lookups = tracker.lookups
        self._follows_sites = True
        with tracker:
            return self.observe(tensors, rows)

    def _is_chosen(self, site: str) -> bool:
        if self.has_named_layers:
            return any(self._sites.matches(site, globs) for globs in self._layer_globs)
        return site in self.lookups

    def _embeddings_sharing(self, name: str) -> list[str]:
        """An embedding such as T5's `shared` never runs, and stands for those that hold its weight."""
        modules = self._sites.modules()
        embeddings = {path: module for path, module in modules.items() if isinstance(module, nn.Embedding)}
        if name not in embeddings:
            return []
        return [path for path, module in embeddings.items() if module.weight is embeddings[name].weight]

    def _layer_names(self, layers: Any) -> list[str]:
        names = []
        for layer in _listed(layers):
            name = self._sites.path(_torch.unwrapped(layer)) if isinstance(layer, nn.Module) else layer
            if not isinstance(name, str) or not name:
                raise GradproofError(f"layers= takes the model's own submodules or their names, not {layer!r:.60}.")
            names.append(name)
        if not names:
            raise GradproofError("layers= is empty. Leave it out for the inputs and their embeddings.")
        return names


def _listed(layers: Any) -> list[Any]:
    """A `Sequential` is one layer, though it can be iterated. A `ModuleList` never runs, and stands for its items."""
    if isinstance(layers, nn.ModuleList):
        return list(layers)
    if isinstance(layers, str | nn.Module) or not isinstance(layers, Iterable):
        return [layers]
    return list(layers)


def _float_outputs(site: str, result: Any) -> dict[str, Tensor]:
    """The distinct float tensors that a layer returned. A lone one has the site's name, and several get a suffix."""
    # A cache that a layer returns is the whole model's, so other objects are left closed.
    if not isinstance(result, Tensor | tuple | list | Mapping):
        return {}
    distinct: dict[int, tuple[str, Tensor]] = {}
    for name, part in tree.walk(result, site, depth=2):
        if isinstance(part, Tensor) and part.is_floating_point():
            distinct.setdefault(id(part), (name, part))
    return {name if len(distinct) > 1 else site: tensor for name, tensor in distinct.values()}
