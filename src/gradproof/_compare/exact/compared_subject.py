"""One of the two models of a comparison. Beside its outputs it shows what it leaves in its arguments and buffers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradproof._compare.exact import padding
from gradproof._run import sites, tree
from gradproof._run.subject import Subject
from gradproof._shadow.calls import State

_STATE_SITE = "(state)"


class ComparedSubject(Subject):
    """Under a recorder, the model's call is followed by a second one, whose outputs are the tensors that it changed.

    Attributes:
        real_positions: If set, its outputs are zero at the other positions, which are padding.
        first_values: By name, what its first run returned, tensors and plain values alike.
    """

    real_positions: Tensor | None = None
    first_values: dict[str, Any]

    def _call_on(self, args: Any, kwargs: Any, around_root: Callable[..., Any] | None) -> Any:
        def around(site: str, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if around_root is None:
                return self._call_without_padding(_just_run, site, module, run, args, kwargs)
            before = self._state(args, kwargs)
            result = self._call_without_padding(around_root, site, module, run, args, kwargs)
            around_root(_STATE_SITE, None, lambda: _sorted_out(before, self._state(args, kwargs)), (), {})
            return result

        return super()._call_on(args, kwargs, around)

    def _call_without_padding(
        self, around: Callable[..., Any], site: str, module: Any, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        positions = self.real_positions
        if positions is None:
            return around(site, module, run, args, kwargs)
        whole = []

        def masked_run(*args: Any, **kwargs: Any) -> Any:
            whole.append(run(*args, **kwargs))
            return padding.zeroed(whole[0], positions)

        masked = around(site, module, masked_run, args, kwargs)
        return masked if self.loss is None else whole[0]  # the user's loss decides for itself what counts

    def _state(self, args: Any, kwargs: Any) -> dict[str, Tensor]:
        """Every tensor that outlives a call, once each. An argument has the name that the root's input has."""
        given = {id(tensor) for _, tensor in self.arguments}
        held = [each for prefix, root in self.sites.roots.items() for each in sites.named_tensors(prefix, root)]
        captured = [(name, tensor) for name, tensor in self.named() if id(tensor) not in given]
        seen: set[int] = set()
        found: dict[str, Tensor] = {}
        for name, tensor in [*tree.tensors(args, "args"), *tree.tensors(kwargs, "kwargs"), *held, *captured]:
            if id(tensor) not in seen:
                seen.add(id(tensor))
                found.setdefault(name, tensor)
        return found


def _just_run(site: str, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return run(*args, **kwargs)


def _sorted_out(before: dict[str, Tensor], after: dict[str, Tensor]) -> State:
    # A module that the run came across by itself brings weights that are new here, and yet older than the run.
    kept = {name: tensor for name, tensor in after.items() if before.get(name, tensor) is tensor}
    new = {name: tensor for name, tensor in after.items() if name not in before and is_argument(name)}
    replaced = {name: tensor for name, tensor in after.items() if name not in kept} | new
    return State(replaced, {name: tensor for name, tensor in kept.items() if name not in new})


def is_argument(name: str) -> bool:
    """Whether the name of a written tensor is that of an argument, or of something within one."""
    return name.startswith(("args[", "kwargs["))
