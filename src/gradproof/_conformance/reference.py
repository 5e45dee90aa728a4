"""What the reference gives for one case: in its own dtype, in exact arithmetic, and with honest rounding.

The exact results come from the first of these that works:

1. The reference's shadow, which is its recorded operators replayed in float64.
2. For an *opaque* reference, whose work cannot all be recorded, a call on float64 tensors.
3. Its results in the case's own dtype. Such a reference is called *coarse*.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance import calling, layouts
from gradproof._conformance.calling import OpResults
from gradproof._conformance.cases import OpArguments, derived_seed
from gradproof._conformance.reference_shadow import ReferenceShadow, record_reference
from gradproof._numerics import measures, placement
from gradproof._numerics.tolerances import kernels as tolerances
from gradproof._run import user_code
from gradproof._shadow import rounding
from gradproof._shadow.float64_ops import NoFloat64Error


class ReferenceResult:
    """The reference on one set of values. Its *results* are numbered as in `OpResults`: outputs, then gradients.

    Attributes:
        exact: The results in exact arithmetic.
        names: The name of each result. A gradient has that of its argument.
        output_count: How many of the results are not gradients.
        written: The numbers of the tensors that the reference changes in place. They are the last outputs.
        dtypes: The dtype of each output; None if the reference refuses the case's dtype.
        cotangents: The gradient that each output gets.
        eps: The precision of the coarsest dtype among the inputs and outputs, float8 aside.
        longest_dim: The longest dimension of any input.
        coarse: The reference cannot run in float64, so `exact` is only its native result.
        elements: The most that one evaluation holds, or for a long loop what would take as much time.

    Args:
        expand_cotangents: The cotangents get the values of expanded tensors.
        float64_safe: The reference is known to mean the same in float64, so it is recorded only if its noise is needed.

    Raises:
        SubjectError: The reference refuses the inputs.
    """

    def __init__(
        self, function: Callable[..., Any], inputs: OpArguments, seed: int, expand_cotangents: bool, float64_safe: bool
    ) -> None:
        self.inputs = inputs
        self._function = function
        self._seed = seed

        first = _first_accepted_call(function, inputs)
        self._accepted_inputs = first.inputs
        self.written = first.written
        self.names = first.names + inputs.names
        self.output_count = len(first.outputs)
        self.dtypes = [output.dtype for output in first.outputs] if first.inputs is inputs else None
        self.cotangents = _cotangents(first.outputs, inputs, seed, expand_cotangents)

        tensors = [*inputs.tensors, *first.outputs]
        self.eps = max((measures.eps(tensor.dtype) for tensor in tensors if _is_computed_in(tensor.dtype)), default=0.0)
        self.longest_dim = _longest_dim(inputs)
        self.elements = sum(tensor.numel() for tensor in tensors)

        self.coarse = False
        self._shadow: ReferenceShadow | None = None
        self._native: OpResults | None = None
        self.exact: OpResults
        if float64_safe:
            self.exact = self._call_once_in_float64()
        elif first.left_torch or not self._use_shadow():
            self._use_direct_calls()

    @property
    def exact_outputs(self) -> list[Tensor]:
        """The exact results that are not gradients."""
        return [output for output in self.exact[: self.output_count] if output is not None]

    @property
    def has_gradients(self) -> bool:
        """Whether some argument gets a gradient."""
        return any(gradient is not None for gradient in self.exact[self.output_count :])

    @property
    def has_nan(self) -> bool:
        """Whether an input or an output holds NaN."""
        return any(measures.wide(value).isnan().any() for value in [*self.exact_outputs, *self.inputs.tensors])

    def is_gradient(self, index: int) -> bool:
        """Whether a result is a gradient."""
        return index >= self.output_count

    def is_written_argument(self, index: int) -> bool:
        """Whether a result is the new value of an argument."""
        return self.output_count - len(self.written) <= index < self.output_count

    def native(self) -> OpResults:
        """The results of the reference's real run."""
        if self._native is None and not self._use_shadow():
            self._use_direct_calls()
        assert self._native is not None
        return self._native

    def is_opaque(self) -> bool:
        """Whether `with_rounding` can round only the reference's inputs, and not the steps inside it."""
        self.native()  # a float64-safe reference may not have been recorded yet
        return self._shadow is None

    def with_rounding(self, eps: float, draw: int, nudge_inputs: bool) -> OpResults:
        """The results with random rounding errors of size `eps`. With `nudge_inputs`, the inputs leave their kinks."""
        self.native()  # a float64-safe reference may not have been recorded yet
        add_errors = rounding.RoundingErrors(eps, derived_seed(self._seed, draw))
        with suppress(NoFloat64Error, user_code.SubjectError):  # rounding may lead out of the domain
            if self._shadow is None:
                tensors = [_with_errors(tensor, add_errors, nudge_inputs) for tensor in self._accepted_inputs.tensors]
                return self._call_directly(tensors, in_float64=not self.coarse)
            only_ties = abs(eps) == tolerances.TIE_BREAKING_EPS
            return self._shadow.with_rounding(add_errors, round_operators=not only_ties, nudge_inputs=nudge_inputs)
        return self.exact

    def _use_shadow(self) -> bool:
        """Take the results from the reference's shadow. False if it has none."""
        self._shadow = record_reference(
            self._function, self._accepted_inputs, self.written, self.cotangents, self._seed, self.eps
        )
        if self._shadow is None:
            return False
        self.exact = self._shadow.exact
        self._native = self._shadow.native
        self.elements = max(self.elements, self._shadow.elements)
        return True

    def _use_direct_calls(self) -> None:
        """Hand an opaque reference float64 tensors, or failing that take its native results for the exact ones."""
        tensors = self._accepted_inputs.tensors
        self.coarse = True
        self.exact = self._native = self._call_directly(tensors, in_float64=False)
        try:
            in_float64 = self._call_directly(tensors, in_float64=True)
        except user_code.SubjectError:
            return
        for wide, native in zip(in_float64, self._native, strict=True):
            if wide is not None and native is not None and not tolerances.is_same_computation(wide, native):
                return
        self.coarse = False
        self.exact = in_float64

    def _call_once_in_float64(self) -> OpResults:
        """One forward and backward. What it saves for the backward counts towards `elements`."""

        def count(saved: Tensor) -> Tensor:
            self.elements += saved.numel()
            return saved.detach()

        leaves = _widened(self.inputs)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
            outputs = self._forward(leaves)
            return [*(output.detach() for output in outputs), *calling.backward(outputs, self.cotangents, leaves)]

    def _call_directly(self, tensors: Sequence[Tensor], in_float64: bool) -> OpResults:
        """The outputs from a call with no graph, which an opaque reference may refuse; the gradients from another."""
        if in_float64:
            copies = [_wide_copy(tensor) for tensor in tensors]
        else:
            pairs = zip(tensors, self._accepted_inputs.tensors, strict=True)
            copies = [tensor.detach().to(like.dtype).to(like.device, copy=True) for tensor, like in pairs]
        leaves = [
            copy.clone().requires_grad_(tensor.requires_grad) for copy, tensor in zip(copies, tensors, strict=True)
        ]
        outputs = [output.detach() for output in self._forward(copies)]
        if len(outputs) != self.output_count:
            raise user_code.SubjectError("The reference returns another number of outputs from call to call.")
        return [*outputs, *self._gradients_if_any(leaves)]

    def _gradients_if_any(self, leaves: list[Tensor]) -> OpResults:
        if any(leaf.requires_grad for leaf in leaves):
            with suppress(user_code.SubjectError):
                return calling.backward(self._forward(leaves), self.cotangents, leaves)
        return [None] * len(leaves)

    def _forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return calling.forward(self._function, self._accepted_inputs.replaced(tensors), self.written, "The reference")


@dataclass(frozen=True)
class _FirstCall:
    """What one plain call shows about a reference.

    Attributes:
        inputs: What it was called on.
        outputs: What it returned, and then the arguments that it changed. `names` has their names.
        written: The numbers of those arguments.
        left_torch: Floating-point values left torch on the way, as through `numpy()`, so no tape can follow them.
    """

    inputs: OpArguments
    outputs: list[Tensor]
    names: list[str]
    written: list[int]
    left_torch: bool


def _first_accepted_call(function: Callable[..., Any], inputs: OpArguments) -> _FirstCall:
    """A reference that lacks the case's dtype can still say what is right, in float64."""
    try:
        return _first_call(function, inputs)
    except user_code.SubjectError as error:
        try:
            return _first_call(function, inputs.replaced(_widened(inputs)))
        except user_code.SubjectError:
            raise error from error.__cause__


def _first_call(function: Callable[..., Any], inputs: OpArguments) -> _FirstCall:
    copies = [tensor.detach().clone() for tensor in inputs.tensors]
    left_torch = False

    def note_exit(how: str, tensor: Tensor) -> Tensor:
        nonlocal left_torch
        left_torch |= measures.is_float(tensor.dtype)
        return tensor

    with _torch.EXITS.installed(note_exit), _torch.eager_if_compiled(), _torch.CheckedSizes():
        named = calling.named_outputs(inputs.replaced(copies).given_to(function, "The reference"))

    written = []
    for index, (name, original) in enumerate(inputs.named_tensors):
        copy = copies[index]
        # The version misses a write through a raw pointer, and the values miss one that changes nothing this time.
        if _torch.version(copy) or not calling.identical(copy, original):
            written.append(index)
            named.append((name, copy))
    return _FirstCall(inputs, [output for _, output in named], [name for name, _ in named], written, left_torch)


def _cotangents(outputs: list[Tensor], inputs: OpArguments, seed: int, expand: bool) -> list[Tensor]:
    """A random gradient for each output, with values that the coarsest input dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    float_dtypes = [tensor.dtype for tensor in inputs.tensors if tensor.is_floating_point()]
    coarsest = max(float_dtypes, key=measures.eps, default=None)
    cotangents = []
    for output in map(measures.dense, outputs):
        if _is_computed_in(output.dtype):
            cotangent = measures.incoming_gradient(output, generator, coarsest).contiguous()
            cotangents.append(layouts.expanded_values(cotangent) if expand else cotangent)
        else:
            cotangents.append(torch.zeros_like(output))
    return cotangents


def _is_computed_in(dtype: torch.dtype) -> bool:
    """Whether it is a floating-point dtype other than float8, which only stores values."""
    return measures.is_float(dtype) and dtype.itemsize > 1


def _longest_dim(inputs: OpArguments) -> int:
    return max([1, *(size for tensor in inputs.tensors for size in tensor.shape)])


def _with_errors(tensor: Tensor, add_errors: rounding.RoundingErrors, move_zeros: bool) -> Tensor:
    if not measures.is_float(tensor.dtype):
        return tensor
    return add_errors(measures.wide(tensor), move_zeros).requires_grad_(tensor.requires_grad)


def _widened(inputs: OpArguments) -> list[Tensor]:
    return [_wide_copy(tensor).requires_grad_(tensor.requires_grad) for tensor in inputs.tensors]


def _wide_copy(tensor: Tensor) -> Tensor:
    """Unlike `measures.wide`, it keeps a sparse layout."""
    return placement.moved(tensor.detach()).to(measures.wide_dtype(tensor.dtype), copy=True)
