"""Ways of listening to torch, each with a probe that shows that it works in the installed release.

A patch can install without an error and never be reached, as when a method moves from Python to C++. A check would
then see nothing wrong, and pass. So no interception is used before a tiny run has shown that its listener is called.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gradproof._report import GradproofError, ReportBuilder

Listener = TypeVar("Listener")
Function = TypeVar("Function", bound=Callable[..., Any])

Around = Callable[[Any, Callable[..., Any], Any, Any], Any]
"""A listener that is called as `around(subject, call, args, kwargs)`, and makes the call itself."""


class NotInterceptedError(GradproofError):
    """The installed torch hides something that a check must see. Checks turn this into an inconclusive verdict."""


@contextmanager
def inconclusive_if_blind(builder: ReportBuilder) -> Iterator[None]:
    """End a check that needs an interception which does not work, and make that its verdict."""
    try:
        yield
    except NotInterceptedError as error:
        builder.doubt(str(error))


@dataclass(eq=False)
class Interception(Generic[Listener]):
    """One thing that gradproof listens to.

    Attributes:
        subject: What it sees, in words for the user.
        install: Gives a context in which the listener is called.
        probe: Installs a listener with `install`, does what a user would do, and tells whether it was called.
    """

    subject: str
    install: Callable[[Listener], AbstractContextManager[Any]]
    probe: Callable[[Callable[[Listener], AbstractContextManager[Any]]], bool]
    proven: bool = False

    def works(self) -> bool:
        """Whether the listener is really reached. The probe runs on first use."""
        if not self.proven:
            try:
                with _plain_torch():
                    self.proven = self.probe(self.install)
            except Exception:  # whatever a release has changed, the answer is the same
                return False
        return self.proven

    def require(self) -> None:
        """Raise `NotInterceptedError` unless it works."""
        if not self.works():
            raise NotInterceptedError(
                f"{self.why_blind()}, so this check cannot tell. Upgrade gradproof, or use a torch release that its "
                "docs list as tested."
            )

    def why_blind(self) -> str:
        """The start of a sentence that names the release, and what it hides."""
        return f"gradproof cannot see {self.subject} in torch {torch.__version__}"

    def installed(self, listener: Listener) -> AbstractContextManager[Any]:
        """A context in which the listener is called. Raises `NotInterceptedError` if it would not be."""
        self.require()
        return self.install(listener)

    def installed_if_working(self, listener: Listener) -> AbstractContextManager[Any]:
        """For a caller that learns later whether it needed the listener, and calls `require` then."""
        return self.install(listener) if self.works() else nullcontext()


_MISSING = object()


@dataclass(eq=False)
class Patch:
    """An attribute that is replaced for now, and what was there `before`."""

    owner: Any
    name: str
    before: Any
    thread: int

    def undo(self) -> None:
        """Put it back, unless that has been done."""
        if self not in _patches:
            return
        if self.before is not _MISSING:
            setattr(self.owner, self.name, self.before)
        elif self.name in vars(self.owner):
            delattr(self.owner, self.name)
        _patches.remove(self)


_patches: list[Patch] = []


def patches_of_this_thread() -> list[Patch]:
    """Those that are in place, the oldest first."""
    return [patch for patch in _patches if patch.thread == threading.get_ident()]


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute of a class or module, and put back exactly what was there."""
    patch = Patch(owner, name, vars(owner).get(name, _MISSING), threading.get_ident())
    try:
        _patches.append(patch)
        setattr(owner, name, replacement)
        yield
    finally:
        try:
            patch.undo()
        except KeyboardInterrupt:  # Ctrl-C must not leave torch patched
            patch.undo()
            raise


def skipped_by_compiler(function: Function, callees: bool = False) -> Function:
    """Keeps the compiler out of a function of ours that compiled code calls, and with `callees` out of all below it."""
    frames: Any = torch._C._dynamo.eval_frame
    below = frames._FrameAction.SKIP if callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, below))
    return function


def around_method(owner: type, name: str, around: Around) -> AbstractContextManager[None]:
    """Send each call of a method through `around`, but for those that the compiler traces. The subject is `self`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @skipped_by_compiler
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        return around(self, functools.partial(original, self), args, kwargs)

    return patched(owner, name, method)


def around_function(module: Any, name: str, around: Around) -> AbstractContextManager[None]:
    """Like `around_method`, for a function of a Python module. The subject is None."""
    original = getattr(module, name)

    @functools.wraps(original)
    @skipped_by_compiler
    def function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return around(None, original, args, kwargs)

    return patched(module, name, function)


def intercepts(install: Callable[[Around], AbstractContextManager[Any]], action: Callable[[], object]) -> bool:
    """A probe for an `Around` listener. The call is not passed on, so none of the user's hooks fires."""
    seen = []
    with install(lambda *call: seen.append(call)):
        action()
    return len(seen) == 1


def probe_tensor() -> torch.Tensor:
    """A leaf for a probe to work on."""
    return torch.ones(1, dtype=torch.float32, device="cpu", requires_grad=True)


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Keep a probe apart from the modes of whoever happens to use an interception first."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        yield
