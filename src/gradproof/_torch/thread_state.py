"""The switches of torch that a check flips, so that they can be put back after Ctrl-C.

Each has a context manager, but an interrupt can land within its `__enter__` or `__exit__`. A dispatch mode that is left
on the stack would then see every later operator of the process.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch

from gradproof._torch import interception

_KEY_NAMES = ("Python", "PythonTLSSnapshot", "PreDispatch", "AutocastCPU", "AutocastCUDA")
_KEYS = [getattr(torch._C.DispatchKey, name) for name in _KEY_NAMES]


class ThreadState(NamedTuple):
    """Torch's state in this thread at one moment.

    Attributes:
        modes: How many dispatch modes are on the stack.
        mode_flags: What torch notes about those in global variables.
        keys: For each of `_KEYS`, whether it is included and whether it is excluded.
        stance: That of the compiler. None is its default.
        patches: Those of ours that are in place.
    """

    modes: int
    mode_flags: dict[str, bool]
    keys: list[tuple[bool, bool]]
    grad_enabled: bool
    torch_function: Any
    multithreading: bool
    stance: Any
    patches: list[interception.Patch]

    @classmethod
    def now(cls) -> "ThreadState":
        """The present state."""
        flags = vars(_python_dispatch).items()
        return cls(
            modes=torch._C._len_torch_dispatch_stack(),
            mode_flags={name: value for name, value in flags if name.startswith("_is_in_") and isinstance(value, bool)},
            keys=[(_is_included(key), _is_excluded(key)) for key in _KEYS],
            grad_enabled=torch.is_grad_enabled(),
            torch_function=torch._C._get_torch_function_state(),  # type: ignore[attr-defined]
            multithreading=torch._C._is_multithreading_enabled(),
            stance=_stance(),
            patches=interception.patches_of_this_thread(),
        )

    def restore(self, free_contexts: Callable[[], object]) -> None:
        """Go back to this state, from one in which some contexts were not left.

        A context that is freed sets its switch to what it once found, however long ago. So they are freed first.
        """
        with torch._C._PreserveDispatchKeyGuard():
            free_contexts()
        for patch in reversed(interception.patches_of_this_thread()):
            if patch not in self.patches:
                patch.undo()
        # The list keeps each mode alive. Torch 2.8 frees one that only its stack holds, and then returns it.
        left_over = _python_dispatch._get_current_dispatch_mode_stack()[self.modes :]
        for _ in left_over:
            _python_dispatch._pop_mode()
        vars(_python_dispatch).update(self.mode_flags)
        for key, (included, excluded) in zip(_KEYS, self.keys, strict=True):
            torch._C._dispatch_tls_set_dispatch_key_included(key, included)
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, excluded)
        torch.set_grad_enabled(self.grad_enabled)
        torch._C._set_torch_function_state(self.torch_function)  # type: ignore[attr-defined]
        torch.autograd.set_multithreading_enabled(self.multithreading)
        if _stance() != self.stance:
            eval_frame = sys.modules["torch._dynamo.eval_frame"]
            eval_frame._set_stance(self.stance or eval_frame.DynamoStance())


def _is_included(key: Any) -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(key)


def _is_excluded(key: Any) -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(key)


def _stance() -> Any:
    """It does not import the compiler, which takes seconds."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return None if stance is None or stance == type(stance)() else stance
