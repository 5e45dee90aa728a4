"""One of the two models of a comparison. Beside its outputs it shows what it leaves in its arguments and buffers."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from gradproof._compare.exact import padding
from gradproof._run import sites, tree
from gradproof._run.subject import Subject
from gradproof._shadow.calls import State

if TYPE_CHECKING:
    from gradproof._compare.exact.first_call import PlainCall
    from gradproof._compare.exact.sparse_state import SparseState

_STATE_SITE = "(state)"


class ComparedSubject(Subject):
    """Under a recorder, the model's call is followed by a second one, whose outputs are the tensors that it changed.

    Attributes:
        real_positions: If set, its outputs are zero at the other positions, which are padding.
        returned_writes: If set, it returns these arguments in the place of its result.
        graph_writes: The arguments that its last run wrote a differentiable result into, and did not return.
        first: What its first run showed.
        sparse: Its sparse tensors before and after that run.
    """

    real_positions: Tensor | None = None
    returned_writes: tuple[str, ...] = ()
    graph_writes: tuple[str, ...] = ()
    first: "PlainCall"
    sparse: "SparseState"

    def _call_on(self, args: Any, kwargs: Any, around_root: Callable[..., Any] | None) -> Any:
        def around(site: str, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if around_root is None:
                return self._call_comparably(_just_run, site, module, run, args, kwargs)
            before = self.state(args, kwargs)
            result = self._call_comparably(around_root, site, module, run, args, kwargs)
            around_root(_STATE_SITE, None, lambda: _sorted_out(before, self.state(args, kwargs)), (), {})
            return result

        return super()._call_on(*_with_own_arrays((args, kwargs)), around)

    def _call_comparably(
        self, around: Callable[..., Any], site: str, module: Any, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Make the call so that `around` sees its result without what two right models may differ in."""
        as_returned = []

        def comparable_run(*args: Any, **kwargs: Any) -> Any:
            as_returned.append(self._run_noting_writes(run, args, kwargs))
            result = _by_probabilities(as_returned[0])
            return result if self.real_positions is None else padding.zeroed(result, self.real_positions)

        comparable = around(site, module, comparable_run, args, kwargs)
        return comparable if self.loss is None else as_returned[0]  # the user's loss decides for itself what counts

    def _run_noting_writes(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = dict(tree.argument_tensors(args, kwargs))
        nodes = {name: tensor.grad_fn for name, tensor in given.items()}
        result = run(*args, **kwargs)
        if self.returned_writes:
            return {name: given[name] for name in self.returned_writes}
        returned = {id(tensor) for _, tensor in tree.tensors(result)}
        changed = [name for name, tensor in given.items() if tensor.grad_fn is not nodes[name]]
        self.graph_writes = tuple(name for name in changed if id(given[name]) not in returned)
        return result

    def state(self, args: Any, kwargs: Any) -> dict[str, Tensor]:
        """Every tensor that outlives a call, once each. An argument has the name that the root's input has."""
        given = {id(tensor) for _, tensor in self.arguments}
        held = [each for prefix, root in self.sites.roots.items() for each in sites.named_tensors(prefix, root)]
        captured = [(name, tensor) for name, tensor in self.named() if id(tensor) not in given]
        seen: set[int] = set()
        found: dict[str, Tensor] = {}
        for name, tensor in [*tree.argument_tensors(args, kwargs), *held, *captured]:
            if id(tensor) not in seen:
                seen.add(id(tensor))
                found.setdefault(name, tensor)
        return found


def compared(subject: Subject) -> ComparedSubject:
    """The subject of a model under comparison, as what it is."""
    assert isinstance(subject, ComparedSubject)
    return subject


def _just_run(site: str, module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return run(*args, **kwargs)


def _with_own_arrays(inputs: tuple[Any, Any]) -> tuple[Any, Any]:
    """The guard does not know NumPy's memory, so each run gets copies of the arrays among its arguments."""
    parts = [part for _, part in tree.walk(inputs)]
    if not any(isinstance(part, np.ndarray) for part in parts):
        return inputs
    shared = [part for part in parts if not tree.children(part) and not isinstance(part, np.ndarray | list | dict)]
    return copy.deepcopy(inputs, {id(part): part for part in shared})


def _by_probabilities(result: Any) -> Any:
    """A distribution such as `Categorical` is the same whether it was given `logits` or `probs`."""
    if not any(_has_two_spellings(part) for _, part in tree.walk(result)):
        return result
    result = tree.snapshot(result, lambda tensor: tensor)
    for part in [part for _, part in tree.walk(result) if _has_two_spellings(part)]:
        spellings = [vars(part)[name] for name in ("logits", "probs") if name in vars(part)]
        others = {name: value for name, value in vars(part).items() if not any(value is each for each in spellings)}
        part.__dict__ = others | {"probs": part.probs}
    return result


def _has_two_spellings(part: Any) -> bool:
    return (
        isinstance(part, Distribution)
        and hasattr(type(part), "logits")
        and not {"logits", "probs"}.isdisjoint(vars(part))
    )


def _sorted_out(before: dict[str, Tensor], after: dict[str, Tensor]) -> State:
    # A module that the run came across by itself brings weights that are new here, and yet older than the run.
    kept = {name: tensor for name, tensor in after.items() if before.get(name, tensor) is tensor}
    new = {name: tensor for name, tensor in after.items() if name not in before and is_argument(name)}
    replaced = {name: tensor for name, tensor in after.items() if name not in kept} | new
    return State(replaced, {name: tensor for name, tensor in kept.items() if name not in new})


def is_argument(name: str) -> bool:
    """Whether the name of a written tensor is that of an argument, or of something within one."""
    return name.startswith(("args[", "kwargs["))
