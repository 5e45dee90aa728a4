"""The switches of torch that a check flips, so that they can be put back after Ctrl-C.

Each has a context manager, but an interrupt can land within its `__enter__` or `__exit__`. A dispatch mode that is left
on the stack would then see every later operator of the process.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch

from gradproof._torch import interception


class ThreadState(NamedTuple):
    """Torch's state in this thread at one moment.

    Attributes:
        modes: How many dispatch modes are on the stack.
        mode_flags: What torch notes about those in global variables.
        keys: The dispatch keys that are included, and those that are excluded.
        stance: That of the compiler. None is its default.
        patches: Those of ours that are in place.
    """

    modes: int
    mode_flags: dict[str, bool]
    keys: tuple[Any, Any]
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
            keys=(torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()),
            grad_enabled=torch.is_grad_enabled(),
            torch_function=torch._C._get_torch_function_state(),  # type: ignore[attr-defined]
            multithreading=torch._C._is_multithreading_enabled(),
            stance=_stance(),
            patches=interception.patches_of_this_thread(),
        )

    def restore(self) -> None:
        """Go back to this state, from one in which some contexts were not left."""
        for patch in reversed(interception.patches_of_this_thread()):
            if patch not in self.patches:
                patch.undo()
        # The list keeps each mode alive. Torch 2.8 frees one that only its stack holds, and then returns it.
        left_over = _python_dispatch._get_current_dispatch_mode_stack()[self.modes :]
        for _ in left_over:
            _python_dispatch._pop_mode()
        vars(_python_dispatch).update(self.mode_flags)
        _set_keys(*self.keys)
        torch.set_grad_enabled(self.grad_enabled)
        torch._C._set_torch_function_state(self.torch_function)  # type: ignore[attr-defined]
        torch.autograd.set_multithreading_enabled(self.multithreading)
        if _stance() != self.stance:
            eval_frame = sys.modules["torch._dynamo.eval_frame"]
            eval_frame._set_stance(self.stance or eval_frame.DynamoStance())


def _set_keys(included: Any, excluded: Any) -> None:
    """Torch has only guards for whole sets. So one of them notes these sets, and puts them back when it is left."""
    keeper = torch._C._PreserveDispatchKeyGuard()
    with torch._C._ForceDispatchKeyGuard(included, excluded):
        keeper.__enter__()
    keeper.__exit__(None, None, None)


def _stance() -> Any:
    """It does not import the compiler, which takes seconds."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return None if stance is None or stance == type(stance)() else stance
