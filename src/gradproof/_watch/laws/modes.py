"""A model trains in train mode and is evaluated in eval mode, wherever the mode makes a difference."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn

from gradproof import _torch
from gradproof._report import Kind
from gradproof._run.frames import Line
from gradproof._watch.events import Forward, Position, Update
from gradproof._watch.findings import Message, Problem
from gradproof._watch.law import Law, Streaks
from gradproof._watch.registry import Model, Site

_MOST_PLACES = 64


@dataclass
class _Scoring:
    """A line that calls a model in train mode without gradients.

    Attributes:
        sites: The modules that this makes a difference to.
        first: The step of its first call, and `last` that of its latest.
        steps: In how many steps it ran.
        is_training: It gets the inputs of a training call, so it is a part of the step.
    """

    sites: list[Site]
    line: Line | None
    first: int
    last: int
    inputs: "list[ref[Tensor]]"
    steps: int = 1
    is_training: bool = False
    is_settled: bool = False


class ModesFitTheWork(Law):
    """A frozen part in eval mode is fine, and so is a call without gradients that every step makes, as a GAN's does."""

    title = "training is in train mode, and validation in eval mode"
    only_in_looks = False

    def start(self) -> None:
        self._in_eval = Streaks(self.clock)
        self._eval_modules: WeakKeyDictionary[Model, tuple[set[int], Line | None]] = WeakKeyDictionary()
        self._scorings: dict[Position, _Scoring] = {}

    def after_forward(self, forward: Forward) -> None:
        root = forward.site.model.root()
        if forward.builds_graph:
            self._note_training_inputs(forward)
            if self.clock.looking and root is not None:
                in_eval = {id(module) for module in root.modules() if not module.training}
                self._eval_modules[forward.site.model] = in_eval, forward.line
        elif forward.training and forward.position is not None:
            self._note_scoring(forward, forward.position)

    # Training in eval mode

    def after_update(self, update: Update) -> None:
        owners: dict[Model, set[int]] = {}
        for move in update.moves:
            model, module = move.weight.model, move.weight.module
            if move.gradient_norm and model is not None and module is not None and not _torch.is_batch_norm(module):
                owners.setdefault(model, set()).add(id(module))
        for model, trained in owners.items():
            root = model.root()
            if model in self._eval_modules and root is not None:
                self.tested = True
                in_eval, line = self._eval_modules.pop(model)
                modules = list(_trained_in_eval(root, in_eval, trained)) if in_eval else []
                if (began := self._in_eval.count(model, bool(modules))) is not None:
                    self._tell_eval(modules, line, began)

    def _tell_eval(self, modules: list[nn.Module], line: Line | None, began: int) -> None:
        def message(names: str) -> str:
            return (
                f"The model is trained with {names} in eval mode, where dropout is off and batch norm keeps its old "
                "statistics. Call model.train() after validation, and after from_pretrained()."
            )

        self._tell(message, self._sites(modules), line, began)

    # Validation in train mode

    def _note_training_inputs(self, forward: Forward) -> None:
        for scoring in self._scorings.values():
            if scoring.last == self.clock.step and any(
                weak() is each for weak in scoring.inputs for each in forward.inputs
            ):
                scoring.is_training = True

    def _note_scoring(self, forward: Forward, position: Position) -> None:
        scoring = self._scorings.get(position)
        if scoring is None and len(self._scorings) < _MOST_PLACES:
            modules = [module for module in forward.module.modules() if module.training and _depends_on_mode(module)]
            scoring = _Scoring(self._sites(modules), forward.line, self.clock.step, self.clock.step, [])
            self._scorings[position] = scoring
        if scoring is not None:
            scoring.steps += scoring.last < self.clock.step
            scoring.last, scoring.inputs = self.clock.step, list(map(ref, forward.inputs))

    def end_step(self) -> None:
        for scoring in self._scorings.values():
            if scoring.last < self.clock.step - 1:
                self._judge_scoring(scoring)

    def end_run(self, finished: bool) -> None:
        for scoring in self._scorings.values():
            if scoring.steps == 1 and self.clock.step > 1:
                self._judge_scoring(scoring)

    def _judge_scoring(self, scoring: _Scoring) -> None:
        """It has paused, so it is no part of each step."""
        if scoring.is_settled or scoring.is_training or not scoring.sites:
            return
        trained = {weight.model for weight in self.run.registry.weights if weight.stepped}
        scoring.is_settled = True
        if scoring.sites[0].model in trained:

            def message(names: str) -> str:
                return (
                    f"The model is evaluated without gradients but with {names} in train mode, so dropout adds noise "
                    "and batch norm learns from these inputs. Call model.eval() first, and model.train() afterwards."
                )

            self._tell(message, scoring.sites, scoring.line, scoring.first)

    def _sites(self, modules: list[nn.Module]) -> list[Site]:
        return [site for module in modules if (site := self.run.registry.site(module)) is not None]

    def _tell(self, message: Message, sites: list[Site], line: Line | None, step: int) -> None:
        self.tell(
            Problem(
                kind=Kind.WRONG_MODE, message=message, line=line, phase="forward", certain=False, sites=sites, step=step
            )
        )


def _depends_on_mode(module: nn.Module) -> bool:
    """Dropout, batch norm with running statistics, and modules with a rate of dropout of their own."""
    if _torch.is_dropout(module):
        return bool(module.p)
    if _torch.is_batch_norm(module):
        return bool(module.track_running_stats)
    return any("drop" in key and type(value) is float and 0 < value < 1 for key, value in vars(module).items())


def _trained_in_eval(module: nn.Module, in_eval: set[int], trained: set[int]) -> Iterator[nn.Module]:
    """The modules that depend on the mode, within each part in eval mode that has a trained weight."""
    if id(module) not in in_eval:
        for child in module.children():
            yield from _trained_in_eval(child, in_eval, trained)
        return
    parts = [part for part in module.modules() if id(part) in in_eval]
    if any(id(part) in trained for part in parts):
        yield from filter(_depends_on_mode, parts)
