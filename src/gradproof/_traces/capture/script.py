"""Records a script that knows nothing of gradproof, by finding its model and its optimizers as it runs."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from gradproof import _torch
from gradproof._run import taps
from gradproof._run.sites import Sites
from gradproof._traces.capture.recorder import Recorder, require_matches
from gradproof._traces.capture.scope import Scope
from gradproof._traces.capture.watcher import StepWatcher
from gradproof._traces.store import folder


class ScriptRecorder(Recorder):
    """The model is the first module to be called whose weights an optimizer holds, or one of the class `wanted`.

    Other such modules join it under their class names, up to the end of the first step.
    """

    _NEEDED = (*Recorder._NEEDED, _torch.NEW_OPTIMIZERS)

    def __init__(self, scope: Scope, wanted: str | None) -> None:
        super().__init__(scope, [])
        self._wanted = wanted
        self._made: list[weakref.ref[Optimizer]] = []
        self._guessed = False
        self._depth = 0

    @property
    def written(self) -> list[int]:
        """The steps on disk."""
        return self._written

    @property
    def models(self) -> list[str]:
        """The classes of the modules that were found."""
        return [_torch.class_name(_torch.unwrapped(root)) for root in self._scope.sites.roots.values()]

    def __enter__(self) -> Self:
        self._this_step.enter_context(taps.MODULES.listening(self._search))
        self._whole_run.enter_context(taps.NEW_OPTIMIZERS.listening(self._made_one))
        try:
            return super().__enter__()
        except BaseException:
            self._close()
            raise

    def why_nothing(self, script: str) -> str:
        """Words for a script that ran through and left no step."""
        if self._blind_spots:
            return f"Nothing was recorded: {self._blind_spots[0]}. Upgrade gradproof, or use another torch release."
        if self.models:
            return f"{script} ended in step {self._number}, and no step was written. Check --steps."
        if self._wanted is not None:
            return f"{script} called no module of the class {self._wanted} in its first step. Check --model."
        return f"{script} called no module with weights outside compiled code. Use gp.record in the script."

    def _made_one(self, optimizer: Optimizer, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        self._made.append(weakref.ref(optimizer))
        return result

    def _warn_of_nothing(self) -> None:
        """The command says it instead, as an error, and can then be run again as it was."""
        folder.release_if_empty(self._scope.path)

    def _alive(self) -> list[Optimizer]:
        return [optimizer for weak in self._made if (optimizer := weak()) is not None]

    def _concerns(self, optimizer: Optimizer) -> bool:
        if not self._optimizers or optimizer not in self._optimizers:
            known = [each for each in [*self._alive(), optimizer] if self._trains_model(each)]
            self._optimizers[:] = list({id(each): each for each in known}.values())
        return optimizer in self._optimizers

    def _awaits_model(self) -> bool:
        return self._guessed or not self._scope.sites.roots

    def _expects_optimizer(self) -> bool:
        return bool(self._made)

    def _search(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._depth:
            self._consider_at_top(module)
        elif self._wanted is not None and not self._is_known(module):
            self._consider(module)
        self._depth += 1
        try:
            if _torch.is_compiled(module) and self._watcher is None:
                with taps.MODULES.lifted():
                    return run(*args, **kwargs)
            return run(*args, **kwargs)
        finally:
            self._depth -= 1

    def _is_known(self, module: nn.Module) -> bool:
        return self._scope.sites.path(_torch.unwrapped(module)) is not None

    def _consider_at_top(self, module: nn.Module) -> None:
        """A model without a `forward`, such as a LightningModule, is found around the parts that its methods call."""
        if self._is_known(module) and not self._guessed:
            return
        around = _with_owners(module, self._held_by_optimizers())
        for each in around if self._wanted else around[-1:]:
            if not self._is_known(each):
                self._consider(each)

    def _consider(self, module: nn.Module) -> None:
        """Take a module that is called at the top level for a model, if it looks like one."""
        name, held = _torch.class_name(_torch.unwrapped(module)), self._held_by_optimizers()
        trained = any(id(p) in held for p in [*module.parameters(), *_torch.resting(module).values()])
        if not self._qualifies(module, name, trained, any_optimizer=bool(held)):
            return
        if self._wanted is None and self._guessed and trained and self._replaces_guess(module):
            self._restart()
        self._guessed = not trained
        sites = self._scope.sites
        sites.add(_free_prefix(name, sites), module)
        if (trained or self._wanted is not None) and len(sites.roots) == 1:
            require_matches(self._scope)

    def _replaces_guess(self, module: nn.Module) -> bool:
        """Whether what ran before there was an optimizer was some other model, or only a part of this one."""
        is_part = any(part in self._scope.sites.roots.values() for part in module.modules())
        return is_part or not any(map(self._trains_model, self._alive()))

    def _held_by_optimizers(self) -> set[int]:
        return {id(p) for optimizer in self._alive() for group in optimizer.param_groups for p in group["params"]}

    def _qualifies(self, module: nn.Module, name: str, trained: bool, any_optimizer: bool) -> bool:
        is_first = not self._scope.sites.roots
        if self._wanted is not None:
            return is_first and name == self._wanted
        # Before there is any optimizer, the first module with weights is a guess.
        return trained or (is_first and not any_optimizer and next(module.parameters(), None) is not None)

    def _restart(self) -> None:
        self._scope.sites = Sites({})
        if self._watcher is not None:
            self._watcher.abandon()
            self._watcher = StepWatcher(self._scope, self._number, self._expects_optimizer)


def _free_prefix(name: str, sites: Sites) -> str:
    """The first model has no prefix. Others get their class's name, with a number from the second of a class on."""
    prefixes = ["", name, *(f"{name}{number}" for number in range(2, len(sites.roots) + 2))]
    return next(prefix for prefix in prefixes if prefix not in sites.roots)


def _with_owners(module: nn.Module, held: set[int]) -> list[nn.Module]:
    """A module and those around it, the outermost last.

    One counts if a method of it is running, or if a variable names it and optimizers hold more of its weights.
    """
    found = [module]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        for name, owner in list(frame.f_locals.items()):
            is_around = issubclass(type(owner), nn.Module) and any(part is found[-1] for part in owner.modules())
            if is_around and (name == "self" or _count_held(owner, held) > _count_held(found[-1], held)):
                found.append(owner)
        frame = frame.f_back
    return found


def _count_held(module: nn.Module, held: set[int]) -> int:
    return sum(id(weight) in held for weight in module.parameters())
