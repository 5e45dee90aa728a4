"""Where a recorder or a watcher listens. The user's objects are not touched, so they copy and pickle as before."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradproof import _torch
from gradproof._torch import Around


class Tap:
    """One patch of torch, in place only while someone listens. Listeners may come and go in any order."""

    def __init__(self, interception: _torch.Interception[Around]) -> None:
        self._interception = interception
        self._listeners: list[Around] = []
        self._patch = ExitStack()
        self._installed = False
        self._lifted = 0

    @contextmanager
    def listening(self, listener: Around) -> Iterator[None]:
        """Send each call through `listener`."""
        try:
            self._listeners.append(listener)
            self._settle()
            yield
        finally:
            try:
                self._leave(listener)
            except KeyboardInterrupt:
                self._leave(listener)
                raise

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Give torch its own code back meanwhile, so that the compiler finds nothing changed."""
        self._lifted += 1
        try:
            self._settle()
            yield
        finally:
            self._lifted -= 1
            self._settle()

    def _leave(self, listener: Around) -> None:
        self._listeners = [each for each in self._listeners if each is not listener]
        self._settle()

    def _settle(self) -> None:
        wanted = bool(self._listeners) and not self._lifted
        if wanted and not self._installed:
            self._patch.enter_context(self._interception.installed_if_working(self._dispatch))
        elif not wanted:
            self._patch.close()
        self._installed = wanted

    @_torch.skipped_by_compiler
    def _dispatch(self, subject: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        for listener in self._listeners[:0:-1]:  # the earliest is outermost
            call = functools.partial(_through, listener, subject, call)
        return self._listeners[0](subject, call, args, kwargs) if self._listeners else call(*args, **kwargs)


@_torch.skipped_by_compiler
def _through(listener: Around, subject: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return listener(subject, call, args, kwargs)


MODULES = Tap(_torch.MODULE_CALLS)
BACKWARDS = Tap(_torch.BACKWARDS)
SCALER_STEPS = Tap(_torch.SCALER_STEPS)
SCALED_LOSSES = Tap(_torch.SCALED_LOSSES)
UNSCALINGS = Tap(_torch.UNSCALINGS)
CLEARINGS = Tap(_torch.CLEARINGS)
NORM_CLIPS = Tap(_torch.NORM_CLIPS)
VALUE_CLIPS = Tap(_torch.VALUE_CLIPS)
SCHEDULER_STEPS = Tap(_torch.SCHEDULER_STEPS)
SEEDINGS = Tap(_torch.SEEDINGS)
COMPILED_CALLS = Tap(_torch.COMPILED_CALLS)
NEW_OPTIMIZERS = Tap(_torch.NEW_OPTIMIZERS)
TO_LOCAL = Tap(_torch.TO_LOCAL)
