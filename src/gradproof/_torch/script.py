"""TorchScript: how to run it as it was written.

From its second or third call on, a scripted function runs an optimised plan. That detaches its inputs and stands in the
graph as one node, which looks like a cut gradient and a backward of unknown origin.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from gradproof._torch.interception import Around, Interception, around_method, intercepts, probe_tensor


def unoptimised(script: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A listener for `SCRIPT_CALLS`. The plain plan is dropped too, so that torch optimises again afterwards."""
    try:
        script._debug_flush_compilation_cache()
    except RuntimeError:  # a method of a C++ class, such as a packed quantised weight, has no graph and no plan
        return call(*args, **kwargs)
    try:
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return call(*args, **kwargs)
    finally:
        script._debug_flush_compilation_cache()


@contextmanager
def _install(around: Around) -> Iterator[None]:
    with around_method(torch.ScriptFunction, "__call__", around), around_method(torch.ScriptMethod, "__call__", around):
        yield


def _probe(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    graph = torch._C.parse_ir("graph(%x : Tensor):\n  return (%x)")
    identity = torch._C._create_function_from_graph("identity", graph)
    return hasattr(identity, "_debug_flush_compilation_cache") and intercepts(install, lambda: identity(probe_tensor()))


SCRIPT_CALLS: Interception[Around] = Interception("calls of TorchScript", _install, _probe)
