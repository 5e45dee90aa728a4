"""Two weights lie on the same memory only if they are one Parameter, and an optimizer lists that once."""

from collections import Counter
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from gradproof._report import Kind
from gradproof._run import extents
from gradproof._watch.events import Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law
from gradproof._watch.registry import Model, Site, Stepper, Weight

_TURNS = (0, 2, 12)
"""The updates at which to look even if no weight is new. A copy such as an average is often made a little later."""


class WeightsOwnTheirMemory(Law):
    """It also looks at the models that the loop has at hand but does not call, such as a moving average."""

    title = "weights share no memory by accident"

    def start(self) -> None:
        self._told: WeakSet[Weight] = WeakSet()
        self._sizes: WeakKeyDictionary[Stepper, tuple[int, int]] = WeakKeyDictionary()

    def before_update(self, update: Update) -> None:
        if not update.moves:
            return
        sizes = len(update.moves), len(self.run.registry.weights)
        if update.stepper.updates not in _TURNS and self._sizes.get(update.stepper) == sizes:
            return
        self._sizes[update.stepper] = sizes
        self.tested = True
        self._judge_listing(update)
        self._judge_overlaps(update)
        for model in {move.weight.model for move in update.moves if move.weight.model is not None}:
            self._judge_repeats(model, update)

    def _judge_listing(self, update: Update) -> None:
        listings = Counter(id(tensor) for group in update.optimizer.param_groups for tensor in group["params"])
        if twice := [
            move.weight for move in update.moves if listings[id(move.weight.tensor)] > 1 and move.has_gradient
        ]:
            self.tell(
                Problem(
                    kind=Kind.STEPPED_TWICE,
                    message=lambda names: (
                        f"The optimizer lists {names} more than once, so each step updates it more than once. "
                        "gp.param_groups lists each weight once."
                    ),
                    line=update.stepper.made_at or update.line,
                    phase="update",
                    weights=twice,
                )
            )

    def _judge_overlaps(self, update: Update) -> None:
        trained = {move.weight for move in update.moves if move.has_gradient}
        self.run.registry.meet_aliases(trained)
        weights = [weight for weight in self.run.registry.weights if weight.model is not None]
        pairs = [(weights[a], weights[b]) for a, b in extents.overlapping([extents.extent(w.tensor) for w in weights])]
        pairs = [pair for pair in pairs if not trained.isdisjoint(pair) and not set(pair) <= set(self._told)]
        if not pairs:
            return
        shared = list(dict.fromkeys(weight for pair in pairs for weight in pair))
        self._told.update(shared)
        first, second = (self.run.findings.words(weight.model, weight.name) for weight in pairs[0])
        message = (
            f"{first} and {second} are two Parameters on the same memory, so a step on one also moves the other. For a "
            "copy use clone() or copy_(), since detach() and .data share memory. For a tie, assign the Parameter."
        )
        self.tell(
            Problem(kind=Kind.HALF_TIE, message=message, line=update.line, phase="update", weights=shared, key=first)
        )

    def _judge_repeats(self, model: Model, update: Update) -> None:
        root = model.root()
        for container in () if root is None else root.modules():
            if not isinstance(container, nn.ModuleList | nn.Sequential | nn.ParameterList):
                continue
            layers = [each for each in container if _is_trainable(each)]
            site = self.run.registry.site(container)
            if len(set(map(id, layers))) < len(layers) and site is not None:
                self._tell_repeat(site, len(layers), update)

    def _tell_repeat(self, site: Site, count: int, update: Update) -> None:
        self.tell(
            Problem(
                kind=Kind.UNWANTED_TIE,
                message=lambda name: (
                    f"The {count} layers of {name} are not all different objects, as after [layer] * n, so they share "
                    "their weights. Unless that is meant, build each anew."
                ),
                line=update.line,
                phase="forward",
                certain=False,
                sites=[site],
                key=site.path,
            )
        )


def _is_trainable(layer: object) -> bool:
    tensors = layer.parameters() if isinstance(layer, nn.Module) else [layer]
    return any(getattr(tensor, "requires_grad", False) for tensor in tensors)
