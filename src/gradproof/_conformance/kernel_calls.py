"""One case on the kernel: several calls, each of which can show another kind of failure.

The kernel runs without a graph, then with a graph and its backward, then on *poisoned* memory, where all that
`torch.empty` returns is filled with NaN. When a call fails, further calls tell a wrong formula from memory that was
never written, and from state that the kernel keeps between calls.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance import accounting, calling, layouts
from gradproof._conformance.calling import OpResults, identical
from gradproof._conformance.cases import GRAD_OUTPUT, Case, OpArguments
from gradproof._conformance.comparison import KernelComparison
from gradproof._conformance.failures import CaseResult, CaseStatus, Circumstance, KernelFailure, KernelSymptom
from gradproof._conformance.reference import ReferenceResult
from gradproof._numerics import measures
from gradproof._numerics.tolerances import kernels as tolerances
from gradproof._report import Kind
from gradproof._run import memory, user_code
from gradproof._shadow import operators
from gradproof._shadow.replay import overwrite

_Check = Callable[[], KernelFailure | None]
"""Calls the kernel and judges what it gives."""


def laid_out(inputs: OpArguments, case: Case) -> list[Tensor]:
    """Fresh copies of the tensors, in the layout that the case gives each. They require no gradient."""
    return [layouts.copy_with_layout(tensor, case.layout_of(name)) for name, tensor in inputs.named_tensors]


def laid_out_leaves(inputs: OpArguments, case: Case) -> list[Tensor]:
    """The same, but they require a gradient where the originals do."""
    pairs = zip(laid_out(inputs, case), inputs.tensors, strict=True)
    return [copy.requires_grad_(original.requires_grad) for copy, original in pairs]


def laid_out_cotangents(reference: ReferenceResult, case: Case) -> list[Tensor]:
    """Fresh copies of the gradients to start the backward from."""
    return [layouts.copy_with_layout(cotangent, case.layout_of(GRAD_OUTPUT)) for cotangent in reference.cotangents]


@dataclass(frozen=True)
class _BackwardStatus:
    """How the kernel's backward went, for the fields of `CaseResult`."""

    status: CaseStatus | None = None
    reason: str = ""
    raised: bool = False

    @property
    def refusal(self) -> str | None:
        return self.reason if self.status == "unsupported" else None


class KernelCalls:
    """Runs the kernel on one case.

    Args:
        backward_optional: A kernel with no backward at all is unsupported, not wrong.
    """

    def __init__(
        self, kernel: Callable[..., Any], case: Case, comparison: KernelComparison, backward_optional: bool
    ) -> None:
        self._kernel = kernel
        self._case = case
        self._comparison = comparison
        self._backward_optional = backward_optional
        self._reference = comparison.reference
        self._inputs = comparison.reference.inputs
        self._backward = _BackwardStatus()
        self._poison: float | None = None
        # Most calls give the very bits of an earlier one, and then need not be judged again.
        self._judge_outputs = _remembering(comparison.check_outputs)
        self._judge_gradients = _remembering(comparison.check_gradients)

    def run(self, earlier: OpArguments | None = None) -> CaseResult:
        """Judge the kernel. With `earlier`, it first gets those values in the same memory."""
        try:
            failure = self._check_single_calls() if earlier is None else self._check_second_call(earlier)
        except user_code.SubjectError as error:
            return CaseResult("unsupported", reason=error.brief, coverage=accounting.untested(self._reference))

        coverage = accounting.of_case(self._comparison, self._backward.refusal)
        if failure is not None:
            error_ratio = math.inf if failure.limit is None else self._comparison.error_ratio
            gradients: CaseStatus | None = "failed" if failure.backward else None
            return CaseResult("failed", failure, gradients, error_ratio=error_ratio, coverage=coverage)
        if not self._comparison.judged_outputs:
            return CaseResult("skipped", reason=self._why_nothing_was_judged(), coverage=coverage)
        return CaseResult(
            "passed",
            gradients=self._backward.status,
            reason=self._backward.reason,
            resolution=self._comparison.resolution,
            error_ratio=self._comparison.error_ratio,
            backward_raised=self._backward.raised,
            coverage=coverage,
        )

    def _why_nothing_was_judged(self) -> str:
        if any(not tensor.numel() for tensor in self._inputs.tensors):
            return "it is empty, so give a sample with elements"
        return "the reference gives nothing finite that rounding leaves intact"

    # Calls on the case's own values

    def _check_single_calls(self) -> KernelFailure | None:
        if failure := self._check_forward():
            unwritten = self._as_unwritten_memory(self._check_forward, failure)
            return unwritten or self._as_only_at_first(self._check_forward, failure) or failure
        if self._has_gradients_to_check() and (failure := self._check_with_graph()):
            return self._diagnose_with_graph(failure)
        if self._case.layout == layouts.CONTIGUOUS:
            return self._check_on_poisoned_memory()
        return None

    def _diagnose_with_graph(self, failure: KernelFailure) -> KernelFailure:
        if unwritten := self._as_unwritten_memory(self._check_with_graph, failure):
            return unwritten
        if at_first := self._as_only_at_first(self._check_with_graph, failure):
            return at_first
        if failure.backward:
            return failure
        # The forward passed a moment ago. Either the graph makes the difference, or any second call would.
        return self._as_not_repeatable(self._check_forward) or failure

    def _check_on_poisoned_memory(self) -> KernelFailure | None:
        """Repeat what has passed. To save a call, this one also tries a second backward."""
        check: _Check
        if self._backward.status == "passed":
            check = self._check_with_graph
            failure = self._extra_call(lambda: self._check_with_graph(backward_twice=True), poison=math.nan)
        else:
            check = self._check_forward
            failure = self._extra_call(check, poison=math.nan)
        if failure is None or failure.kind == Kind.BACKWARD_NOT_REPEATABLE:
            return failure
        return self._as_unwritten_memory(check, failure) or self._as_not_repeatable(check) or failure

    def _check_forward(self, tensors: list[Tensor] | None = None) -> KernelFailure | None:
        """A forward with no graph, by default on fresh copies."""
        if tensors is None:
            tensors = laid_out(self._inputs, self._case)
        before = _fingerprints(tensors)
        outputs = self._call(tensors)
        return self._check_unchanged(tensors, before) or self._judge_outputs(outputs)

    def _check_with_graph(
        self, backward_twice: bool = False, between: OpArguments | None = None
    ) -> KernelFailure | None:
        """A forward with a graph, and its backward. Another forward may come `between` them."""
        leaves = laid_out_leaves(self._inputs, self._case)
        cotangents = laid_out_cotangents(self._reference, self._case)
        before = _fingerprints(leaves + cotangents)
        try:
            outputs = self._call(leaves)
            if failure := self._check_unchanged(leaves, before) or self._judge_outputs(outputs):
                return replace(failure.under(Circumstance.WITH_GRAPH), needs_graph=True)
            if self._backward_optional and not any(output.requires_grad for output in outputs):
                self._backward = _BackwardStatus("unsupported", "its output has no backward")
                return None
            if between is not None:
                self._call(between.fresh_leaves())
        except user_code.SubjectError as error:
            self._backward = _BackwardStatus("unsupported", error.brief)
            return None
        return self._check_backward(outputs, cotangents, leaves, before, backward_twice)

    def _check_backward(
        self, outputs: list[Tensor], cotangents: list[Tensor], leaves: list[Tensor], before: list[object], twice: bool
    ) -> KernelFailure | None:
        """`before` holds the fingerprints of the leaves and the cotangents."""
        try:
            with self._poisoned_if_asked():
                gradients = calling.backward(outputs, cotangents, leaves, retain=twice)
        except user_code.SubjectError as error:
            # A backward may insist on aligned memory, as that of torch's own view_as_real does.
            is_refusal = calling.is_missing_backward(error) or self._case.layout == layouts.OFFSET
            self._backward = _BackwardStatus("unsupported", error.brief, raised=not is_refusal)
            return None

        failure = self._check_unchanged(leaves + cotangents, before, backward=True) or self._judge_gradients(gradients)
        self._backward = replace(self._backward, status="passed" if self._comparison.judged_gradients else None)
        if failure is not None or not twice:
            return failure
        failure = self._extra_call(lambda: self._judge_gradients(calling.backward(outputs, cotangents, leaves)))
        return None if failure is None else failure.under(Circumstance.SECOND_BACKWARD, Kind.BACKWARD_NOT_REPEATABLE)

    def _has_gradients_to_check(self) -> bool:
        """No gradient is defined beside a NaN."""
        return self._reference.has_gradients and not self._reference.has_nan

    # Calls that follow one on other values

    def _check_second_call(self, earlier: OpArguments) -> KernelFailure | None:
        """Call the kernel twice on the same memory, which shows a cache by address and a reused output buffer."""
        tensors = laid_out(earlier, self._case)
        first_outputs = _in_own_memory(self._call(tensors), tensors)
        first_values = [output.detach().clone() for output in first_outputs]
        for tensor, values in zip(tensors, self._inputs.tensors, strict=True):
            if _torch.is_dense(tensor):
                overwrite(tensor, values.detach())

        if failure := self._check_forward(tensors):
            return self._diagnose_second_call(failure, first_values)
        if not all(map(identical, first_outputs, first_values)):
            return KernelFailure(Kind.STALE_MEMORY, KernelSymptom.REUSES_OUTPUT_MEMORY, ("output",))
        return self._check_interleaved_calls(earlier)

    def _diagnose_second_call(self, failure: KernelFailure, first_values: list[Tensor]) -> KernelFailure:
        """Find out whether the call before is to blame, or these values would fail anyway."""
        if not failure.is_wrong_number:
            return failure
        if unwritten := self._as_unwritten_memory(self._check_forward, failure):
            return unwritten
        try:
            in_fresh_memory = self._call(laid_out(self._inputs, self._case))
        except user_code.SubjectError:
            return failure
        repeats_first_answer = bool(first_values) and all(map(identical, in_fresh_memory, first_values))
        if repeats_first_answer or self._judge_outputs(in_fresh_memory) is None:
            return failure.under(Circumstance.AFTER_OTHER_VALUES, Kind.NOT_REPEATABLE)
        return self._as_single_call_failure(failure)

    def _check_interleaved_calls(self, other: OpArguments) -> KernelFailure | None:
        """A model calls a kernel many times before any backward, so each call must keep its own state."""
        if not self._has_gradients_to_check():
            return None
        if failure := self._check_with_graph():
            return self._as_single_call_failure(failure)
        failure = self._extra_call(lambda: self._check_with_graph(between=other))
        if failure is None or not failure.backward:
            return None
        return failure.under(Circumstance.CALL_BEFORE_BACKWARD, Kind.NOT_REPEATABLE)

    # Further calls that look for the cause of a failure

    def _as_single_call_failure(self, failure: KernelFailure) -> KernelFailure:
        """A failure that needs no other call before it, as a plain case would describe it."""
        again = self._extra_call(self._check_single_calls)
        return again or failure.only_at_first()

    def _as_only_at_first(self, failed_check: _Check, failure: KernelFailure) -> KernelFailure | None:
        """The failure of a check that has just failed, if it passes now. An autotuner's trial runs can do that."""
        error_ratio = self._comparison.error_ratio
        if failure.limit is not None and tolerances.is_gradual(error_ratio):
            return None  # sums in another order may carry so small an error over its limit and back
        has_passed = False

        def check_again() -> None:
            nonlocal has_passed
            has_passed = failed_check() is None and self._backward.refusal is None

        self._extra_call(check_again)
        self._comparison.error_ratio = error_ratio
        return failure.only_at_first() if has_passed else None

    def _as_not_repeatable(self, passed_check: _Check) -> KernelFailure | None:
        """The failure of the very check that passed a moment ago, if it fails now."""
        failure = self._extra_call(passed_check)
        return None if failure is None else failure.under(Circumstance.ONLY_LATER, Kind.NOT_REPEATABLE)

    def _as_unwritten_memory(self, check: _Check, failure: KernelFailure) -> KernelFailure | None:
        """The failure of a kernel whose result changes with what fresh memory holds, if this is one."""
        if not failure.is_wrong_number:
            return None
        error_ratio = self._comparison.error_ratio
        on_nan = self._extra_call(check, poison=math.nan)
        on_zeros = self._extra_call(check, poison=0.0)
        if on_nan is None or not self._poison_matters(check, on_nan, on_zeros):
            self._comparison.error_ratio = error_ratio  # these calls say nothing about the failure at hand
            return None
        return replace(
            on_nan,
            kind=Kind.STALE_MEMORY,
            symptom=KernelSymptom.READS_UNWRITTEN_MEMORY,
            circumstances=(),
            needs_poison=True,
        )

    def _poison_matters(self, check: _Check, on_nan: KernelFailure, on_zeros: KernelFailure | None) -> bool:
        if on_zeros is not None:
            return on_nan.is_non_finite and not on_zeros.is_non_finite
        # A kernel that is wrong now and then could have passed on zeros by chance, so it must fail on NaN again.
        return on_nan.is_non_finite or self._extra_call(check, poison=math.nan) is not None

    def _extra_call(self, check: _Check, poison: float | None = None) -> KernelFailure | None:
        """Run a check with fresh memory filled with `poison`. An error of the kernel's in it changes nothing."""
        backward_before, poison_before = self._backward, self._poison
        self._poison = poison
        try:
            return check()
        except user_code.SubjectError:
            return None
        finally:
            self._backward, self._poison = backward_before, poison_before

    # One call

    def _call(self, tensors: list[Tensor]) -> list[Tensor]:
        inputs = self._inputs.replaced(tensors)
        keep_strides = self._case.layout == layouts.GIVEN
        with self._poisoned_if_asked():
            return calling.forward(self._kernel, inputs, self._reference.written, "The kernel", keep_strides)

    @contextmanager
    def _poisoned_if_asked(self) -> Iterator[None]:
        if self._poison is None:
            yield
            return
        with _torch.eager_if_compiled(), _PoisonedMemory(self._poison):
            yield

    def _check_unchanged(
        self, tensors: list[Tensor], before: list[object], backward: bool = False
    ) -> KernelFailure | None:
        """Check the memory of the arguments, and of the cotangents if they follow, against its fingerprints."""
        for index, now in enumerate(_fingerprints(tensors)):
            if now != before[index] and index not in self._reference.written:
                return self._changed_input(index, tensors[index], backward)
        return None

    def _changed_input(self, index: int, tensor: Tensor, backward: bool) -> KernelFailure:
        cotangents = [(GRAD_OUTPUT, cotangent) for cotangent in self._reference.cotangents]
        name, original = [*self._inputs.named_tensors, *cotangents][index]
        return KernelFailure(
            Kind.BACKWARD_OVERWRITES if backward else Kind.CHANGES_INPUT,
            KernelSymptom.WRITES_AROUND_INPUT if identical(tensor, original) else KernelSymptom.WRITES_INTO_INPUT,
            names=(name,),
            backward=backward,
            index=index,
            needs_graph=backward,
        )


class _PoisonedMemory(_torch.Mode):
    """Fills fresh memory, so that a kernel cannot find zeros or an earlier answer there."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self._value = value
        self._integer_value = 1 if math.isnan(value) else 0  # a larger one could be an index out of range

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if operators.is_uninitialised(_torch.schema(func)) and _torch.is_dense(result):
            result.fill_(self._value if measures.is_float(result.dtype) else self._integer_value)
        return result


def _remembering(
    judge: Callable[[Any], KernelFailure | None],
) -> Callable[[Sequence[Tensor | None]], KernelFailure | None]:
    """`judge`, but results that are identical to earlier ones get the earlier answer."""
    seen: list[tuple[OpResults, KernelFailure | None]] = []

    def judge_once(results: Sequence[Tensor | None]) -> KernelFailure | None:
        for earlier, failure in seen:
            if len(earlier) == len(results) and all(map(identical, earlier, results)):
                return failure
        failure = judge(results)
        seen.append(([None if result is None else result.detach().clone() for result in results], failure))
        return failure

    return judge_once


def _in_own_memory(outputs: list[Tensor], arguments: list[Tensor]) -> list[Tensor]:
    """The outputs that are no views of an argument. A view rightly changes with it."""
    taken = {_torch.storage_id(tensor.untyped_storage()) for tensor in arguments if _torch.is_dense(tensor)}
    dense_outputs = filter(_torch.is_dense, outputs)
    return [output for output in dense_outputs if _torch.storage_id(output.untyped_storage()) not in taken]


def _fingerprints(tensors: list[Tensor]) -> list[object]:
    """For each tensor, a value that changes with its shape or with any byte of its block."""
    return [
        (tensor.shape, memory.fingerprint(_watched_memory(tensor))) if _torch.is_dense(tensor) else None
        for tensor in tensors
    ]


def _watched_memory(tensor: Tensor) -> torch.UntypedStorage:
    """Of a far tensor's block, only what was filled."""
    return (layouts.with_row_ends(tensor).clone() if layouts.is_far(tensor) else tensor).untyped_storage()
