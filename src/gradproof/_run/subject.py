"""The thing under check: a function with its arguments, the tensors that it reaches, and how to run it."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import tree, user_code
from gradproof._run.guard import Guard
from gradproof._run.sites import Sites, join


class Results(NamedTuple):
    """The outputs and gradients of one run in the user's own precision."""

    outputs: list[Tensor]
    gradients: list[Tensor | None]


class Subject:
    """A function and its arguments.

    Attributes:
        leaves: The tensors whose gradients are checked. The first recording completes the list.
        output_names: The names of the outputs that the last forward returned.
        left_out: The names of its floating-point outputs that require no gradient.
        seeds: The gradients that each backward starts from. The first forward sets them.
        role: What an error calls it.
        selection: The names of the outputs to use, instead of all that require a gradient.
        prepare: Changes guarded state before each run.
        first_order: The subject whose gradient this one is, in a check of second derivatives.
        copy_arguments: The function works in place on an argument, so it gets copies.
        accumulate: The backward must go through `.backward()`.
        has_opaque: Its check met an opaque kernel.
        one_row: The seeds pick one row of the Jacobian, so opaque kernels keep the gradients that they got.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        guard: Guard,
        seed: int,
        *,
        loss: Callable[[Any], Any] | None = None,
        within: "tuple[Subject, str] | None" = None,
    ) -> None:
        self.function, self.guard, self.seed, self.loss = function, guard, seed, loss
        self.generator = torch.Generator().manual_seed(seed)
        self.args, self.kwargs = _as_leaves((args, kwargs))
        self.output_names: list[str] = []
        self.left_out: list[str] = []
        self.cotangents: list[Tensor] | None = None
        self.role = "The function"
        self.selection: list[str] | None = None
        self.prepare: Callable[[], None] | None = None
        self.first_order: Subject | None = None
        self.copy_arguments = self.accumulate = self.has_opaque = self.one_row = False
        self._names: dict[int, tuple[str, Tensor]] = {}

        prefix = f"{within[1]}." if within and within[1] else ""
        given = [*tree.walk(self.args, f"{prefix}args"), *tree.walk(self.kwargs, f"{prefix}kwargs")]
        self.arguments = [(name, part) for name, part in given if isinstance(part, Tensor)]
        held = [] if within else list(captured(function))
        self.sites: Sites = within[0].sites if within else Sites({})
        self.root: tuple[str, ...] = (within[1],) if within and within[1] else ()
        for name, tensor in self.arguments + (within[0].named() if within else []):
            self._name(name, tensor)
        guard.keep((self.args, self.kwargs))
        modules = {id(part): (name, part) for name, part in (held + given)[::-1] if isinstance(part, nn.Module)}
        for name, module in reversed(modules.values()):
            self.adopt("" if len(modules) == 1 and not within else name, module)
            self.sites.add(name, module)
        for name, part in held:
            if isinstance(part, Tensor):
                self._name(name, part)
                guard.keep_tensor(part)
            guard.keep_generator(part)
        own = list(function.parameters()) if isinstance(function, nn.Module) else []
        known = {id(tensor): tensor for tensor in [t for _, t in self.arguments] + own}
        self.leaves = [tensor for tensor in known.values() if tensor.requires_grad and _torch.is_dense(tensor)]

    def adopt(self, prefix: str, module: nn.Module) -> None:
        """Name a module's call sites and tensors, and guard its state."""
        if _torch.is_sharded(module):
            raise GradproofError(
                "The model is sharded over several ranks, which this check cannot replay. Check it before sharding, "
                "and hold the sharded run to a single process with gp.record and gp.diff."
            )
        for path, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if nn.parameter.is_lazy(tensor):
                raise GradproofError(
                    f"{join(prefix, module, path)} is not initialised yet. Run the lazy module once first."
                )
            if tensor.is_meta:
                raise GradproofError(
                    f"{join(prefix, module, path)} is on the meta device. Load the model's weights first."
                )
            self._name(join(prefix, module, path), tensor)
        for path, part in module.named_modules():
            for name, tensor in tree.tensors({k: v for k, v in vars(part).items() if isinstance(v, Tensor)}):
                self._name(join(prefix, module, f"{path}.{name[2:-2]}"), tensor)
        self.sites.add(prefix, module)
        self.guard.keep(module)

    def name(self, tensor: Tensor) -> str:
        """What findings call a tensor."""
        if id(tensor) not in self._names:
            self._name(f"a captured tensor of shape {list(tensor.shape)}", tensor)
        return self._names[id(tensor)][0]

    def in_order(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Arguments first, then parameters as the model lists them, then the rest."""
        rank = {key: index for index, key in enumerate(self._names)}
        return sorted(tensors, key=lambda tensor: rank.get(id(tensor), len(rank)))

    def named(self) -> list[tuple[str, Tensor]]:
        """Every tensor that has a name."""
        return list(self._names.values())

    def followed(self, around_site: Callable[..., Any] | None = None) -> Any:
        """A context in which `sites` follows the run, and takes in modules that no argument leads to."""

        def on_call(module: nn.Module, args: Any, kwargs: Any) -> None:
            if self.sites.path(module) is None and next(module.parameters(), None) is not None:
                with _torch.unobserved():
                    taken = "" in self.sites.roots or len(self.sites.stack) > 1
                    self.adopt(type(module).__name__ if taken else "", module)

        return self.sites.follow(on_call, self.root, around_site)

    def reset(self) -> None:
        """Undo the last run, and get ready for the next."""
        self.guard.reset()
        if self.prepare is not None:
            self.prepare()

    def call(self, args: Any = None, kwargs: Any = None, around_root: Callable[..., Any] | None = None) -> Any:
        """The function's own result, or the loss."""
        args, kwargs = (self.args, self.kwargs) if args is None else (args, kwargs)
        if self.copy_arguments:
            args, kwargs = tree.replace((args, kwargs), lambda t: t.clone() if t.requires_grad else t)

        def run(*args: Any, **kwargs: Any) -> Any:
            return user_code.forward(self.function, args, kwargs, self.role)

        site, module = (
            self.root[0] if self.root else "",
            self.function if isinstance(self.function, nn.Module) else None,
        )
        result = run(*args, **kwargs) if around_root is None else around_root(site, module, run, args, kwargs)
        if self.loss is None:
            return result
        result = user_code.forward(self.loss, (result,), {}, "loss=")
        if not isinstance(result, Tensor) or result.numel() != 1 or not result.is_floating_point():
            what = f"a tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise GradproofError(f"loss= must return one floating-point number in a tensor, not {what}.")
        return result

    def forward(self, around_root: Callable[..., Any] | None = None) -> list[Tensor]:
        """The outputs that the check is about."""
        if self.first_order is not None:
            return self._gradient_function(self.first_order)
        floats = float_outputs(self.call(around_root=around_root))
        kept = [(name, output) for name, output in floats if output.requires_grad] or floats
        if self.selection is not None:
            kept = [(name, dict(floats)[name]) for name in self.selection]
        self.output_names = [name for name, _ in kept]
        self.left_out = [name for name, _ in floats if name not in self.output_names]
        # A copy is a use, so a result that was detached last of all shows as a cut.
        return [output if output.requires_grad else output.clone() for _, output in kept]

    def cotangents_for(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Fresh copies of the gradients to start from: random, or 1 for a loss, and 0 at infinite outputs."""
        if self.cotangents is None:
            self.cotangents = [self._seed_for(output.detach()) for output in outputs]
        if [seed.shape for seed in self.cotangents] != [output.shape for output in outputs]:
            raise UnsteadyError("the shapes of its outputs change")
        return [seed.clone() for seed in self.cotangents]

    def backward(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], retain: bool = False
    ) -> list[Tensor | None]:
        """The gradient of each leaf."""
        retain = retain or not all(leaf.is_leaf for leaf in self.leaves)  # the user's own graph must survive
        return user_code.backward(outputs, cotangents, self.leaves, retain=retain, accumulate=self.accumulate)

    def run(self, prepare: Callable[[], object] | None = None) -> Results:
        """One forward and backward exactly as the user would run them: no mode, no hook."""
        self.reset()
        if prepare is not None:
            prepare()
        outputs = self.forward()
        values = [output.detach().clone() for output in outputs]
        return Results(values, self.backward(outputs, self.cotangents_for(outputs)))

    def seeded(self, cotangents: list[Tensor]) -> "Subject":
        """The same subject, with another gradient to start from."""
        other = copy.copy(self)
        other.cotangents = cotangents
        return other

    def second_order(self) -> "Subject":
        """The gradient as a function of the leaves and of the incoming gradient."""
        other = self.seeded([seed.clone().requires_grad_() for seed in self.cotangents or ()])
        result = copy.copy(self)
        result.first_order, result.cotangents, result.loss = other, None, None
        result.leaves = self.leaves + (other.cotangents or [])
        for name, seed in zip(self.output_names, other.cotangents or (), strict=True):
            self._name(f"grad_{name}", seed)
        return result

    def _gradient_function(self, first: "Subject") -> list[Tensor]:
        outputs = first.forward()
        grads = user_code.backward(
            outputs, first.cotangents or [], first.leaves, create_graph=True, accumulate=first.accumulate
        )
        pairs = [(leaf, grad) for leaf, grad in zip(first.leaves, grads, strict=True) if grad is not None]
        self.output_names = [f"the gradient of {self.name(leaf)}" for leaf, _ in pairs]
        return [measures.dense(grad).clone() for _, grad in pairs]

    def _seed_for(self, output: Tensor) -> Tensor:
        return measures.incoming_gradient(output, self.generator) if self.loss is None else torch.ones_like(output)

    def _name(self, name: str, tensor: Tensor) -> None:
        self._names.setdefault(id(tensor), (name, tensor))


class UnsteadyError(Exception):
    """Two runs under the same seed differ."""


def float_outputs(result: Any) -> list[tuple[str, Tensor]]:
    """Each floating-point tensor of a result once, with its name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in tree.tensors(result, "output"):
        if measures.is_float(tensor.dtype):
            found.setdefault(id(tensor), (name, tensor))
    return [(name, measures.dense(tensor)) for name, tensor in found.values()]


def _as_leaves(value: Any) -> Any:
    """Arguments that are results of earlier work become leaves, so that the user's graph is left alone."""
    leaves: dict[int, Tensor] = {}

    def change(tensor: Tensor) -> Tensor:
        if tensor.is_leaf and (_torch.view_base(tensor) is None or not tensor.requires_grad):
            return tensor
        return leaves.setdefault(id(tensor), tensor.detach().requires_grad_())

    return tree.replace(value, change)


def captured(function: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """What a callable holds on to: itself, its object, its bound arguments, and the variables that it names."""
    held: dict[str, Any]
    if isinstance(function, nn.Module):
        held = {"": function}
    elif isinstance(function, functools.partial):
        yield from captured(function.func, depth)
        held = {f"partial.args[{i}]": arg for i, arg in enumerate(function.args)} | function.keywords
    elif inspect.ismethod(function):
        held = {"" if isinstance(function.__self__, nn.Module) else "self": function.__self__}
    elif inspect.isfunction(function):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        held = {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
        held |= {
            name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__
        }
    else:
        held = {"self": function}
    for name, value in held.items():
        if depth < 2 and (inspect.isfunction(value) or isinstance(value, functools.partial)):
            yield from captured(value, depth + 1)
        else:
            yield from tree.walk(value, name, depth=2)
