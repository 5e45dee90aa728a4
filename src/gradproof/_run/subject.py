"""The thing under check: a function with its arguments, the tensors that it reaches, and how to run it.

A check runs its subject many times: recorded, plainly, and from other cotangents. A *cotangent* is the gradient that
a backward starts from at one output. The subject makes these runs comparable. Each starts from the same state, returns
the same outputs, and by default uses the same cotangents.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._report.words import listing
from gradproof._run import far_views, prepared_arguments, reachable, scratch, tree, user_code
from gradproof._run.guard import Guard
from gradproof._run.outputs import float_outputs, plain_floats, refuse_nested
from gradproof._run.sites import Sites


class Results(NamedTuple):
    """The outputs and gradients of one run in the user's own precision."""

    outputs: list[Tensor]
    gradients: Sequence[Tensor | None]


class KeptOutput(NamedTuple):
    """An attribute or buffer in which a module leaves a result."""

    name: str
    module: nn.Module
    key: str


class UnsteadyError(Exception):
    """Two runs under the same seed differ."""


class Subject:
    """A function and its arguments.

    Args:
        loss: Turns the function's result into one number, which is then the only output.
        within: For a module that is checked apart from its model: the model's subject, and the module's call site.

    Attributes:
        arguments: The tensors among `args` and `kwargs`, by name.
        sites: The call sites of the modules that it reaches.
        root: The call site at which it starts, as a stack. Empty unless it is `within` another subject.
        leaves: The tensors whose gradients are checked. The first recording completes the list.
        output_names: The names of the outputs that the last forward returned.
        left_out: The names of its floating-point outputs that are not among those.
        plain_outputs: The names of the floating-point numbers and NumPy arrays among its outputs.
        passed_modules: The modules among `args` and `kwargs`, by name.
        far_strides: The real strides of each argument whose elements lie far apart. It gets a packed copy of those.

    A check may set these to change how it runs:
        role: What an error calls it.
        selection: The names of the outputs to use, instead of all that require a gradient.
        cotangents: What each backward starts from. Otherwise they are drawn after the first forward.
        prepare: Changes guarded state before each run.
        copy_arguments: The function works in place on an argument, so it gets copies.
        accumulate: The backward must go through `.backward()`.
        writes_are_outputs: An argument that the function writes a differentiable result into counts as an output.
        kept_outputs: So do these attributes and buffers.
        one_row: The cotangents pick one row of the Jacobian, so opaque kernels keep the gradients that they got.
    """

    role: str = "The function"
    selection: list[str] | None = None
    cotangents: list[Tensor] | None = None
    prepare: Callable[[], None] | None = None
    copy_arguments: bool = False
    accumulate: bool = False
    writes_are_outputs: bool = False
    kept_outputs: Sequence[KeptOutput] = ()
    one_row: bool = False

    first_order: "Subject | None" = None
    """The subject whose gradient this one is, if `second_order` made it."""

    through_opaque: bool = False
    """That first order has an opaque kernel."""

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
        self.function = function
        self.args, self.kwargs = prepared_arguments.as_leaves((args, kwargs))
        self.far_strides = prepared_arguments.far_strides((args, kwargs), (self.args, self.kwargs))
        self.loss = loss
        self.guard = guard
        self.seed = seed
        self.generator = torch.Generator().manual_seed(seed)
        self.output_names: list[str] = []
        self.left_out: list[str] = []
        self.plain_outputs: list[str] = []
        self._names = reachable.TensorNames()

        outer, site = within or (None, "")
        self.sites: Sites = outer.sites if outer else Sites({})
        self.root: tuple[str, ...] = (site,) if site else ()

        passed = prepared_arguments.named(self.args, self.kwargs, self.root)
        self.arguments = [(name, value) for name, value in passed if isinstance(value, Tensor)]
        self.passed_modules = reachable.distinct_modules(passed)
        self._take_in_arguments()
        if outer is None:
            self._take_in_captured(passed)
        else:
            self._take_in_from_outer(outer)
        self.leaves = self._evident_leaves()

    # What it reaches. The order of these steps decides which of its names a tensor keeps.

    def _take_in_arguments(self) -> None:
        for name, tensor in self.arguments:
            refuse_nested(name, tensor)
            self._names.add(name, tensor)
        self.guard.keep((self.args, self.kwargs))

    def _take_in_captured(self, passed: list[tuple[str, Any]]) -> None:
        """Name and guard the modules that the function holds or is passed, and then whatever else it holds."""
        held = list(reachable.captured(self.function))
        modules = reachable.distinct_modules(held + passed)
        for name, module in modules:
            # The paths within a lone module need no prefix, though they may be given with one.
            self.adopt("" if len(modules) == 1 else name, module)
            self.sites.add(name, module)
        for name, value in held:
            if isinstance(value, Tensor):
                self._names.add(name, value)
                self.guard.keep_tensor(value)
            self.guard.keep_generator(value)

    def _take_in_from_outer(self, outer: "Subject") -> None:
        """The outer subject has named and guarded the whole model, so only the modules that are passed may be new."""
        for name, tensor in outer.named():
            self._names.add(name, tensor)
        for name, module in self.passed_modules:
            self.adopt(name, module)

    def _evident_leaves(self) -> list[Tensor]:
        """The leaves that are known without a run: among the arguments, and the function's own parameters."""
        tensors = [tensor for _, tensor in self.arguments]
        if isinstance(self.function, nn.Module):
            tensors.extend(self.function.parameters())
        distinct = {id(tensor): tensor for tensor in tensors}
        return [tensor for tensor in distinct.values() if tensor.requires_grad and _torch.is_dense(tensor)]

    def adopt(self, prefix: str, module: nn.Module) -> None:
        """Name a module's call sites and tensors, and guard its state."""
        for name, tensor in reachable.module_tensors(prefix, module):
            self._names.add(name, tensor)
        self.sites.add(prefix, module)
        self.guard.keep(module)

    def followed(self, around_site: Callable[..., Any] | None = None) -> AbstractContextManager[Any]:
        """A context in which `sites` follows the run, and takes in modules that no argument leads to."""

        def on_call(module: nn.Module, args: Any, kwargs: Any) -> None:
            if self.sites.path(module) is None and next(module.parameters(), None) is not None:
                with _torch.unobserved():
                    self.adopt(self._prefix_of_stray(module), module)

        return self.sites.follow(on_call, self.root, around_site)

    def _prefix_of_stray(self, module: nn.Module) -> str:
        """A name for a module that is no submodule of a known one: the way to it if there is one, or else its class."""
        if name := self._name_in_plain_container(module):
            return name
        needs_prefix = "" in self.sites.roots or len(self.sites.stack) > 1
        return type(module).__name__ if needs_prefix else ""

    def _name_in_plain_container(self, wanted: nn.Module | Tensor) -> str | None:
        """Such as `hidden[0]`. The search is slow, so it is left until something without a name turns up."""
        for prefix, root in self.sites.roots.items():
            for name, found in reachable.in_plain_containers(prefix, root):
                if found is wanted:
                    return name
        return None

    def name(self, tensor: Tensor) -> str:
        """What findings call a tensor."""
        if tensor not in self._names and (name := self._name_in_plain_container(tensor)):
            self._names.add(name, tensor)
        return self._names.of(tensor)

    def named(self) -> list[tuple[str, Tensor]]:
        """Every tensor that has a name."""
        return self._names.items()

    def notes_of_idle_hooks(self) -> list[str]:
        """What to say of the hooks that follow an accumulation. They may step an optimizer, so checks avoid them."""
        names = [self.name(leaf) for leaf in self.leaves if _torch.has_post_accumulate_hook(leaf)]
        if not names or self.accumulate:
            return []
        return [f"The effect of the post-accumulate hooks on {listing(names, 2)} was not checked."]

    def in_order(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Arguments first, then parameters as the model lists them, then the rest."""
        return self._names.in_order(tensors)

    # Running it

    def run(self, prepare: Callable[[], object] | None = None) -> Results:
        """One forward and backward exactly as the user would run them: no mode, no hook."""
        self.reset()
        if prepare is not None:
            prepare()
        outputs = self.forward()
        values = [output.detach().clone() for output in outputs]
        gradients = self.backward(outputs, self.cotangents_for(outputs))
        self.guard.restore_parked()
        return Results(values, gradients)

    def reset(self) -> None:
        """Undo the last run, and get ready for the next."""
        self.guard.reset()
        if self.prepare is not None:
            self.prepare()

    def call(self, args: Any = None, kwargs: Any = None, around_root: Callable[..., Any] | None = None) -> Any:
        """The function's own result, or the loss. Without `args` it gets the subject's own arguments.

        `around_root(site, module, run, args, kwargs)` makes the call in its place, by calling `run`.
        """
        return self._call_on(*self._inputs(args, kwargs), around_root)

    def _inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The very arguments that the function gets."""
        inputs = (self.args, self.kwargs) if args is None else (args, kwargs)
        result: tuple[Any, Any] = tree.replace(inputs, prepared_arguments.writable) if self.copy_arguments else inputs
        return result

    def _call_on(self, args: Any, kwargs: Any, around_root: Callable[..., Any] | None) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            return user_code.forward(self.function, args, kwargs, self.role)

        if around_root is None:
            result = run(*args, **kwargs)
        else:
            site = self.root[0] if self.root else ""
            module = self.function if isinstance(self.function, nn.Module) else None
            result = around_root(site, module, run, args, kwargs)
        return result if self.loss is None else _apply_loss(self.loss, result)

    def forward(self, around_root: Callable[..., Any] | None = None) -> list[Tensor]:
        """The outputs that the check is about."""
        if self.first_order is not None:
            return self._gradients_as_outputs(self.first_order)
        floats = self.all_outputs(around_root=around_root)
        chosen = self._choose_outputs(floats)
        self.output_names = [name for name, _ in chosen]
        self.left_out = [name for name, _ in floats if name not in self.output_names]
        # A copy is a use, so a result that was detached last of all shows as a cut.
        return [output if output.requires_grad else output.clone() for _, output in chosen]

    def all_outputs(
        self, args: Any = None, kwargs: Any = None, around_root: Callable[..., Any] | None = None
    ) -> list[tuple[str, Tensor]]:
        """Call the function, and name each floating-point tensor that it hands back."""
        args, kwargs = self._inputs(args, kwargs)
        counts_writes = self.writes_are_outputs and self.loss is None
        watched = prepared_arguments.named(args, kwargs, self.root) if counts_writes else []
        nodes = [(name, part, part.grad_fn) for name, part in watched if isinstance(part, Tensor)]
        result = self._call_on(args, kwargs, around_root)
        self.plain_outputs = plain_floats(result)
        written = [(name, tensor) for name, tensor, before in nodes if tensor.grad_fn is not before]
        kept = [named for name, module, key in self.kept_outputs for named in tree.tensors(getattr(module, key), name)]
        return float_outputs(result, written + kept)

    def _choose_outputs(self, floats: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        """The `selection`, or else those that require a gradient. If none does, all: their gradient may be cut."""
        if self.selection is not None:
            by_name = dict(floats)
            return [(name, by_name[name]) for name in self.selection]
        return [(name, output) for name, output in floats if output.requires_grad] or floats

    def cotangents_for(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Fresh copies of the gradients to start from: random, or 1 for a loss, and 0 at infinite outputs."""
        if self.cotangents is None:
            self.cotangents = [self._draw_cotangent(output.detach()) for output in outputs]
        if [cotangent.shape for cotangent in self.cotangents] != [output.shape for output in outputs]:
            raise UnsteadyError("the shapes of its outputs change")
        return [cotangent.clone() for cotangent in self.cotangents]

    def _draw_cotangent(self, output: Tensor) -> Tensor:
        return measures.incoming_gradient(output, self.generator) if self.loss is None else torch.ones_like(output)

    def backward(
        self,
        outputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        retain: bool = False,
        onto: Sequence[Tensor | None] | None = None,
    ) -> scratch.GradientList:
        """The gradient of each leaf. With `onto`, it is added to what an earlier backward would have left."""
        retain = retain or not all(leaf.is_leaf for leaf in self.leaves)  # the user's own graph must survive
        scratch.park_gradients()
        gradients = user_code.backward(
            outputs, cotangents, self.leaves, retain=retain, accumulate=self.accumulate, onto=onto
        )
        return scratch.GradientList(gradients)

    def backward_through(
        self, nodes: Sequence[torch.autograd.graph.Node], outputs: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> None:
        """A backward that is run for the sake of some nodes, and keeps its graph. It spares the other gradients."""
        edges = [GradientEdge(to, number) for node in nodes for to, number in node.next_functions if to is not None]
        if self.accumulate or not edges:
            self.backward(outputs, cotangents, retain=True)
        else:
            user_code.backward_to(outputs, cotangents, edges, self.leaves)

    # Subjects made from it. They share its names, sites and guard.

    def seeded(self, cotangents: list[Tensor]) -> "Subject":
        """The same subject, with other cotangents."""
        other = copy.copy(self)
        other.cotangents = cotangents
        return other

    def on_other_arguments(self, change: Callable[[Tensor], Tensor]) -> "Subject":
        """The same subject, with `change` applied to each tensor among its arguments. It is only for real runs."""
        changed = {id(tensor): change(tensor) for _, tensor in self.arguments}
        other = copy.copy(self)
        other.args, other.kwargs = tree.snapshot((self.args, self.kwargs), lambda tensor: changed[id(tensor)])
        other.leaves = [changed.get(id(leaf), leaf) for leaf in self.leaves]
        return other

    def with_far_strides(self) -> "Subject":
        """The same subject, on arguments that are laid out as the user's are. It is only for real runs."""
        strides = self.far_strides
        return self.on_other_arguments(
            lambda each: far_views.with_strides(each, strides[each]) if each in strides else each
        )

    def second_order(self, through_opaque: bool) -> "Subject":
        """The gradient as a function of the leaves and of the cotangents. To check it is to check double backward."""
        cotangents = [cotangent.clone().requires_grad_() for cotangent in self.cotangents or ()]
        for name, cotangent in zip(self.output_names, cotangents, strict=True):
            self._names.add(f"grad_{name}", cotangent)
        second = copy.copy(self)
        second.first_order = self.seeded(cotangents)
        second.through_opaque = through_opaque
        second.leaves = self.leaves + cotangents
        second.cotangents = None
        second.loss = None
        return second

    def _gradients_as_outputs(self, first: "Subject") -> list[Tensor]:
        """The forward of a second-order subject, which is the forward and backward of the `first`."""
        outputs = first.forward()
        grads = user_code.backward(
            outputs, first.cotangents or [], first.leaves, create_graph=True, accumulate=first.accumulate
        )
        pairs = [(leaf, grad) for leaf, grad in zip(first.leaves, grads, strict=True) if grad is not None]
        self.output_names = [f"the gradient of {self.name(leaf)}" for leaf, _ in pairs]
        return [measures.dense(grad).clone() for _, grad in pairs]


def _apply_loss(loss: Callable[[Any], Any], result: Any) -> Tensor:
    value = user_code.forward(loss, (result,), {}, "loss=")
    if isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point():
        return value
    what = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise GradproofError(f"loss= must return one floating-point number in a tensor, not {what}.")
