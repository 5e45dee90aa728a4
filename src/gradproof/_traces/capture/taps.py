"""Where a recorder listens. Nothing is attached to the user's objects, so they copy and pickle as before.

Module hooks would also switch off the fused path of torch's transformer layers, and so change the bits.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from gradproof._engine import private

Listener = Callable[[Any, Callable[..., Any], Any, Any], Any]
"""Called as `listener(subject, call, args, kwargs)`, and must make the call."""


class Tap:
    """One patch of torch, in place only while someone listens. Listeners may come and go in any order."""

    def __init__(self, install: Callable[[Listener], AbstractContextManager[None]]) -> None:
        self._install = install
        self._listeners: list[Listener] = []
        self._patch = ExitStack()
        self._installed = False
        self._lifted = 0

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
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

    def _leave(self, listener: Listener) -> None:
        self._listeners = [each for each in self._listeners if each is not listener]
        self._settle()

    def _settle(self) -> None:
        wanted = bool(self._listeners) and not self._lifted
        if wanted and not self._installed:
            self._patch.enter_context(self._install(self._dispatch))
        elif not wanted:
            self._patch.close()
        self._installed = wanted

    def _dispatch(self, subject: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        for listener in self._listeners[:0:-1]:  # the earliest is outermost
            call = functools.partial(_through, listener, subject, call)
        return self._listeners[0](subject, call, args, kwargs) if self._listeners else call(*args, **kwargs)


def _through(listener: Listener, subject: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return listener(subject, call, args, kwargs)


def _around_method(owner: type, name: str) -> Callable[[Listener], AbstractContextManager[None]]:
    def install(listener: Listener) -> AbstractContextManager[None]:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return listener(self, functools.partial(original, self), args, kwargs)

        return private.patched(owner, name, method)

    return install


MODULES = Tap(private.around_calls)
BACKWARDS = Tap(private.around_backwards)
SCALER_STEPS = Tap(_around_method(torch.amp.GradScaler, "step"))
NEW_OPTIMIZERS = Tap(_around_method(torch.optim.Optimizer, "__init__"))
TO_LOCAL = Tap(private.around_to_local)
