"""The models, weights and optimizers of a watched run, found as the run shows them.

A name is a path from the outermost module. The registry keeps no model or optimizer alive.
"""

import gc
import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradproof import _torch
from gradproof._run import extents, frames, reachable, scripts, sites
from gradproof._run.frames import Line

_MOST_LABELS = 8
_GONE = torch.empty(0, device="cpu")


@dataclass(eq=False)
class Model:
    """An outermost module.

    Attributes:
        label: The user's variable for it, or else its class.
        has_compiled_code: Its forward was seen to enter code that `torch.compile` made.
    """

    root: "weakref.ref[nn.Module]"
    label: str
    has_compiled_code: bool = False


class Site(NamedTuple):
    """Where a module is."""

    model: Model
    path: str

    @classmethod
    def outside_models(cls, module: nn.Module) -> "Site":
        """For a module such as a loss, which is known only by its class."""
        return cls(Model(weakref.ref(module), _torch.class_name(module)), "")


@dataclass(eq=False)
class Weight:
    """A tensor that a model or an optimizer holds.

    Attributes:
        model: None for a tensor that only an optimizer holds.
        registered: `parameters()` lists it, as it does not for a layer in a plain list.
        replaced: Its model held it once, and no longer does.
        stepped: An optimizer has been seen to update it.
    """

    tensor: Tensor
    name: str
    model: Model | None = None
    owner: "weakref.ref[nn.Module] | None" = None
    registered: bool = True
    replaced: bool = False
    stepped: bool = False

    @property
    def module(self) -> nn.Module | None:
        """The module that holds it."""
        return None if self.owner is None else self.owner()


@dataclass(eq=False)
class Stepper:
    """An optimizer, with the line that made it and the number of its updates."""

    optimizer: "weakref.ref[Optimizer]"
    made_at: Line | None
    updates: int = 0
    weights: dict[Weight, int] = field(default_factory=dict)
    """Those that it held when last asked, each with the number of its group."""

    @property
    def trainable(self) -> list[Weight]:
        """Those of its weights that are not frozen."""
        return [weight for weight in self.weights if weight.tensor.requires_grad]


class Registry:
    """Names all that the run uses. If the user gave models or optimizers, only those are judged."""

    def __init__(self, models: list[nn.Module], optimizers: list[Optimizer]) -> None:
        self.models: list[Model] = []
        self.trained: list[str] = []
        self.wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        # A weak reference to a parameter would break `swap_tensors`, so these are held until `_drop_dead`.
        self._weights: dict[int, Weight] = {}
        self._sites = _torch.WeakIdKeyDictionary()
        self._has_weights = _torch.WeakIdKeyDictionary()
        self._steppers = _torch.WeakIdKeyDictionary()
        self._has_searched_memory = False
        self._given_models = {self._add_model(model, "") for model in models}
        self._given_steppers = {self.stepper(optimizer) for optimizer in optimizers}

    # Models

    def site(self, module: nn.Module) -> Site | None:
        """Where a known module is."""
        found: Site | None = self._sites.get(module)
        return found

    def meet(self, module: nn.Module) -> Site | None:
        """Where a module that is called from outside any other is. None if it has no weights, like a loss."""
        site = self.site(module)
        if module not in self._has_weights or (site is not None and site.model.root() is None):
            self._has_weights[module] = next(module.parameters(), None) is not None
            if self._has_weights[module]:
                self._adopt(module)
        return self.site(module) if self._has_weights[module] else None

    def meet_aliases(self, weights: set[Weight]) -> None:
        """Name the models at hand that are unknown so far, and have a Parameter of their own on the memory of these."""
        addresses = {extent.start for weight in weights if (extent := extents.extent(weight.tensor))}
        for name, module in scripts.modules_in_scope():
            others = (extents.extent(tensor) for tensor in module.parameters() if self.known(tensor) is None)
            if self.site(module) is None and any(extent and extent.start in addresses for extent in others):
                self._add_model(module, name)

    def name_stray(self, module: nn.Module, caller: Site) -> None:
        """Name a module that a model calls but was not known to hold. It may have been made on the spot."""
        self._scan(caller.model)
        if self.site(module) is None:
            path = ".".join(filter(None, [caller.path, f"<{type(module).__name__}>"]))
            self._register(caller.model, path, module, registered=False)

    def _adopt(self, module: nn.Module) -> None:
        at_hand = [*scripts.modules_in_scope(), ("", module)]
        inner = _torch.unwrapped(module)
        around = [(name, each) for name, each in at_hand if any(part is inner for part in each.modules())]
        if self.site(inner) is None and all(_torch.unwrapped(each) is inner for _, each in around):
            around = [(name, each) for name, each in at_hand if _hides(each, inner)] or around
        model = self._add_outermost(around)
        self._sites[module] = self.site(inner) or Site(model, "")  # a wrapper is where its module is

    def _add_outermost(self, candidates: list[tuple[str, nn.Module]]) -> Model:
        for _, each in candidates:
            self.wrappers.update(part for part in each.modules() if isinstance(part, DistributedDataParallel))
        root = max((_torch.unwrapped(each) for _, each in candidates), key=lambda each: len(list(each.modules())))
        names = [name for name, each in candidates if name and _torch.unwrapped(each) is root]
        return self._add_model(root, names[-1] if names else "")

    def _add_model(self, module: nn.Module, label: str) -> Model:
        root = _torch.unwrapped(module)
        if (known := self.site(root)) is not None and known.model.root() is not None:
            self._scan(known.model)
            return known.model
        model = Model(weakref.ref(root, lambda _: self._drop_dead()), label or _torch.class_name(root))
        inside = {id(part) for part in root.modules()}
        self.models = [each for each in self.models if id(each.root()) not in inside] + [model]
        self._scan(model)
        return model

    def _scan(self, model: Model) -> None:
        """Name all that a model holds now. What it no longer holds belongs to no model."""
        root = model.root()
        if root is None:
            return
        for weight in self._weights.values():
            if weight.model is model:
                weight.model, weight.owner, weight.replaced = None, None, True
        self._register(model, "", root, registered=True)
        for name, part in reachable.in_plain_containers("", root, objects=False) if not _torch.is_sharded(root) else ():
            path = re.sub(r"\['?(.*?)'?\]", r".\1", name)  # as it would be named in a ModuleList or ModuleDict
            if isinstance(part, nn.Parameter):
                self._name_weight(part, path, model, root, registered=False)
            elif self._is_free(part, model, root):
                self._register(model, path, part, registered=False)

    def _is_free(self, module: nn.Module, model: Model, root: nn.Module) -> bool:
        """A plain attribute may also refer to another model, to a child, or to a wrapper of this one."""
        site = self.site(module)
        is_elsewhere = site is not None and site.model is not model
        return not is_elsewhere and set(map(id, module.modules())).isdisjoint(map(id, root.modules()))

    def _register(self, model: Model, prefix: str, top: nn.Module, registered: bool) -> None:
        resting = _torch.resting(top)
        for path, module in top.named_modules():
            name = sites.join(prefix, top, path)
            self._sites[module] = Site(model, name)
            for key, tensor in module.named_parameters(recurse=False):
                full_name = f"{name}.{key}" if name else key
                self._name_weight(resting.get(id(tensor), tensor), full_name, model, module, registered)

    def _name_weight(self, tensor: Tensor, name: str, model: Model, owner: nn.Module, registered: bool) -> None:
        if nn.parameter.is_lazy(tensor):
            return
        weight = self._weights.setdefault(id(tensor), Weight(tensor, name))
        is_taken = weight.model is model or (weight.model in self.models and not registered)
        if not is_taken:  # a tied weight keeps its first name
            weight.name, weight.model, weight.owner, weight.registered = name, model, weakref.ref(owner), registered
            weight.replaced = False

    # Weights

    @property
    def weights(self) -> list[Weight]:
        """All that are known."""
        return list(self._weights.values())

    def known(self, tensor: Tensor) -> Weight | None:
        """The weight that a tensor is, without looking for new ones."""
        return self._weights.get(id(tensor))

    def find(self, tensors: Iterable[Tensor]) -> list[Weight | None]:
        """The weights that some tensors are. One that FSDP2 has gathered stands for its shard."""
        tensors = list(tensors)
        if all(id(each) in self._weights or not isinstance(each, nn.Parameter) for each in tensors):
            return list(map(self.known, tensors))
        shards = {key: shard for root in self.roots() for key, shard in _torch.resting(root).items()}
        tensors = [shards.get(id(each), each) for each in tensors]
        self._search_for([each for each in tensors if isinstance(each, nn.Parameter)])
        return list(map(self.known, tensors))

    def _search_for(self, tensors: list[Tensor]) -> None:
        """First in the known models, which may have changed, and then in all that the running code has at hand."""
        if all(map(self.known, tensors)):
            return
        for model in self.models:
            self._scan(model)
        missing = {id(tensor) for tensor in tensors if self.known(tensor) is None}
        at_hand = list(scripts.modules_in_scope()) if missing else []
        while owners := [(name, each) for name, each in at_hand if not missing.isdisjoint(map(id, each.parameters()))]:
            self._add_outermost(owners)
            at_hand = [pair for pair in at_hand if self.site(_torch.unwrapped(pair[1])) is None]

    def roots(self) -> Iterator[nn.Module]:
        """The models that are alive."""
        return (root for model in self.models if (root := model.root()) is not None)

    def is_judged(self, weight: Weight) -> bool:
        """Whether it is among what the user asked to watch."""
        given = [root for model in self._given_models if (root := model.root()) is not None]
        if not given or weight.model is None or weight.model in self._given_models:
            return True
        # A given model may have turned out to be a part of a larger one.
        return any(tensor is weight.tensor for root in given for tensor in root.parameters())

    def _drop_dead(self) -> None:
        """Let go of what nobody else holds. The garbage collector calls this at any time, so it changes no list."""
        self.models = [model for model in self.models if model.root() is not None]
        held = {weight for stepper in self.steppers for weight in stepper.weights}
        alive = {key: w for key, w in self._weights.items() if w in held or w.model in self.models}
        dead = [weight for key, weight in self._weights.items() if key not in alive]
        self._weights = alive
        for weight in dead:
            weight.tensor = _GONE

    def release(self) -> None:
        """Let go of all weights, since the watch is over."""
        for weight in self._weights.values():
            weight.tensor = _GONE
        self._weights = {}

    def note_trained(self, weights: list[Weight]) -> None:
        """Add the models of some weights to those that are `trained`."""
        labels = dict.fromkeys([*self.trained, *(w.model.label for w in weights if w.model is not None and w.stepped)])
        self.trained = list(labels)[:_MOST_LABELS]

    def refresh(self) -> None:
        """Bring each optimizer's weights up to date, at the start of a look."""
        for stepper in self.steppers:
            self.holdings(stepper)
        self._drop_dead()

    # Optimizers

    @property
    def steppers(self) -> list[Stepper]:
        """The optimizers that are alive."""
        return [stepper for stepper in list(self._steppers.values()) if stepper.optimizer() is not None]

    def stepper(self, optimizer: Optimizer, made_here: bool = False) -> Stepper:
        """The record of an optimizer."""
        if optimizer not in self._steppers:
            weak = weakref.ref(optimizer, lambda _: self._drop_dead())
            self._steppers[optimizer] = Stepper(weak, frames.own_line() if made_here else None)
        found: Stepper = self._steppers[optimizer]
        return found

    def holdings(self, stepper: Stepper) -> dict[Weight, int]:
        """The weights that an optimizer holds now, each with the number of its group."""
        groups = getattr(stepper.optimizer(), "param_groups", [])
        listed = [(tensor, number) for number, group in enumerate(groups) for tensor in group["params"]]
        self._search_for([tensor for tensor, _ in listed])
        stepper.weights = {
            self._weights.get(id(tensor)) or self._add_loose(tensor): number for tensor, number in listed
        }
        return stepper.weights

    def _add_loose(self, tensor: Tensor) -> Weight:
        self._weights[id(tensor)] = Weight(tensor, f"a tensor of shape {list(tensor.shape)}")
        return self._weights[id(tensor)]

    def counts(self, stepper: Stepper) -> bool:
        """Whether an optimizer is among what the user asked to watch."""
        if self._given_steppers:
            return stepper in self._given_steppers
        return not self._given_models or any(map(self.is_judged, stepper.weights or self.holdings(stepper)))

    def find_older_optimizers(self, weights: Iterable[Weight]) -> None:
        """One that was made before the watch and has not stepped is only found by a search of all memory."""
        if self._has_searched_memory:
            return
        self._has_searched_memory = True
        wanted = {id(weight.tensor) for weight in weights}
        for each in gc.get_objects():
            groups = vars(each).get("param_groups", []) if issubclass(type(each), Optimizer) else []
            if any(id(tensor) in wanted for group in groups for tensor in group["params"]):
                self.holdings(self.stepper(each))


def _hides(owner: nn.Module, module: nn.Module) -> bool:
    """Whether `owner` keeps the module in a plain list or dict."""
    return any(part is module for _, part in reachable.in_plain_containers("", owner, objects=False))
