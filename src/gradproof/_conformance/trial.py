"""One case on the kernel: several calls, each of which can show another kind of fault."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from gradproof import _torch
from gradproof._conformance import layouts
from gradproof._conformance.calling import Results, evaluate, is_refusal, pull, same
from gradproof._conformance.cases import PLAIN, SEEDS, Case, Inputs
from gradproof._conformance.faults import Comparison, Fault, Outcome, Status
from gradproof._conformance.truth import ReferenceResult
from gradproof._numerics import measures
from gradproof._report import Kind
from gradproof._run import memory, user_code
from gradproof._shadow import operators
from gradproof._shadow.replay import overwrite


class _Poison(_torch.Mode):
    """Fills fresh memory, so that a kernel cannot find zeros or an earlier answer there."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self._value = value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if operators.is_uninitialised(_torch.schema(func)) and _torch.is_dense(result):
            result.fill_(self._value if measures.is_float(result.dtype) else math.isnan(self._value))
        return result


def laid_out(named: list[tuple[str, Tensor]], case: Case) -> list[Tensor]:
    """Fresh copies of tensors, in the layout that the case gives each."""
    return [layouts.arranged(t, case.layout if case.target in (None, name) else PLAIN) for name, t in named]


def leaves_of(truth: ReferenceResult, case: Case) -> list[Tensor]:
    """Fresh copies of the arguments, which require a gradient where the case's do."""
    named = truth.inputs.tensors()
    return [t.requires_grad_(given.requires_grad) for t, (_, given) in zip(laid_out(named, case), named, strict=True)]


def seeds_of(truth: ReferenceResult, case: Case) -> list[Tensor]:
    """Fresh copies of the gradients to start from."""
    return laid_out([(SEEDS, seed) for seed in truth.cotangents], case)


class Trial:
    """Runs the kernel on one case.

    Args:
        lenient: A kernel with no backward at all is unsupported, not wrong.
    """

    def __init__(self, kernel: Callable[..., Any], case: Case, comparison: Comparison, lenient: bool) -> None:
        self._kernel, self._case, self._comparison, self._lenient = kernel, case, comparison, lenient
        self._truth = comparison.truth
        self._named = self._truth.inputs.tensors()
        self._seen: dict[bool, list[tuple[Results, Fault | None]]] = {False: [], True: []}
        self._gradients: Status | None = None
        self._refusal, self._crashed = "", False
        self._poison: float | None = None

    def run(self, before: Inputs | None = None) -> Outcome:
        """Judge the kernel. With `before`, it first gets those values in the same memory."""
        try:
            fault = self._after(before) if before is not None else self._calls()
        except user_code.SubjectError as error:
            return Outcome("unsupported", reason=error.brief)
        if fault is not None:
            strain = self._comparison.strain if fault.limit is not None else math.inf
            return Outcome("failed", fault, "failed" if fault.backward else None, strain=strain)
        if not self._comparison.judged[False]:
            return Outcome("skipped", reason="the reference gives nothing finite that rounding leaves intact")
        resolution, strain = self._comparison.resolution, self._comparison.strain
        return Outcome("passed", None, self._gradients, self._refusal, resolution, strain, self._crashed)

    def _calls(self) -> Fault | None:
        fault = self._forward()
        if fault is not None:
            return self._unwritten(self._forward, fault) or fault
        if self._differentiable() and (fault := self._both()) is not None:
            return self._unwritten(self._both, fault) or (None if fault.backward else self._repeated()) or fault
        if self._case.layout != PLAIN:
            return None
        both = self._gradients == "passed"
        fault = self._quietly(lambda: self._both(twice=True) if both else self._forward(), poison=math.nan)
        if fault is None or fault.kind == Kind.BACKWARD_NOT_REPEATABLE:
            return fault
        return self._unwritten(self._both if both else self._forward, fault) or self._repeated(both) or fault

    def _forward(self, tensors: list[Tensor] | None = None) -> Fault | None:
        tensors = tensors or laid_out(self._named, self._case)
        prints = _prints(tensors)
        outputs = self._call(tensors)
        return self._changed(tensors, prints) or self._judged([*outputs], backward=False)

    def _both(self, twice: bool = False, between: Inputs | None = None) -> Fault | None:
        """A forward with a graph, and its backward. Another forward may come `between` them."""
        tensors, cotangents = leaves_of(self._truth, self._case), seeds_of(self._truth, self._case)
        prints, taken = _prints(tensors + cotangents), False
        try:
            outputs = self._call(tensors)
            fault = self._changed(tensors, prints) or self._judged([*outputs], backward=False)
            if fault is not None:
                return replace(fault, text=f"with arguments that require a gradient, {fault.text}", graph=True)
            if self._lenient and not any(output.requires_grad for output in outputs):
                self._gradients, self._refusal = "unsupported", "its output has no backward"
                return None
            if between is not None:
                self._call([t.detach().clone().requires_grad_(t.requires_grad) for _, t in between.tensors()])
            taken = True
            with self._memory():
                gradients = pull(outputs, cotangents, tensors, retain=twice)
        except user_code.SubjectError as error:
            self._gradients, self._refusal = "unsupported", error.brief
            # A backward may insist on aligned memory, as that of torch's own view_as_real does.
            self._crashed = taken and not is_refusal(error) and self._case.layout != layouts.OFFSET
            return None
        fault = self._changed(tensors + cotangents, prints, backward=True) or self._judged(gradients, backward=True)
        self._gradients = "passed" if self._comparison.judged[True] else None
        if fault is None and twice:
            fault = self._quietly(lambda: self._judged(pull(outputs, cotangents, tensors), backward=True))
            if fault is not None:
                text = f"a second backward on a retained graph differs from the first: {fault.text}"
                return replace(fault, kind=Kind.BACKWARD_NOT_REPEATABLE, text=text)
        return fault

    def _after(self, before: Inputs) -> Fault | None:
        tensors = laid_out(before.tensors(), self._case)
        first = self._call(tensors)
        given = {_torch.storage_id(t.untyped_storage()) for t in tensors if _torch.is_dense(t)}
        first = [t for t in first if _torch.is_dense(t) and _torch.storage_id(t.untyped_storage()) not in given]
        kept = [output.detach().clone() for output in first]
        for tensor, (_, values) in zip(tensors, self._named, strict=True):
            if _torch.is_dense(tensor):
                overwrite(tensor, values.detach())
        fault = self._forward(tensors)
        if fault is None and not all(map(same, first, kept)):
            text = "a second call overwrites the output of the first, so the kernel hands out memory that it reuses"
            return Fault(Kind.STALE_MEMORY, text, ("output",))
        if fault is None:
            return self._interleaved(before)
        if fault.family != (False, Kind.WRONG_VALUE):
            return fault
        if (stale := self._unwritten(self._forward, fault)) is not None:
            return stale
        try:
            fresh = self._call(laid_out(self._named, self._case))
        except user_code.SubjectError:
            return fault
        if (kept and all(map(same, fresh, kept))) or self._judged([*fresh], backward=False) is None:
            return replace(fault, kind=Kind.NOT_REPEATABLE, text=f"after a call on other values, {fault.text}")
        return self._by_itself(fault)

    def _by_itself(self, fault: Fault) -> Fault:
        """A fault that needs no other call before it, as the plain case would describe it."""
        text = f"a later call with the same input is right, but at first {fault.text}"
        return self._quietly(self._calls) or replace(fault, kind=Kind.NOT_REPEATABLE, text=text)

    def _interleaved(self, other: Inputs) -> Fault | None:
        """A model calls a kernel many times before any backward, so each call must keep its own state."""
        if not self._differentiable():
            return None
        if (fault := self._both()) is not None:
            return self._by_itself(fault)
        fault = self._quietly(lambda: self._both(between=other))
        if fault is None or not fault.backward:
            return None
        text = f"when another call comes between the forward and its backward, {fault.text}. Keep what it needs in ctx"
        return replace(fault, kind=Kind.NOT_REPEATABLE, text=text)

    def _differentiable(self) -> bool:
        """Whether there are gradients to check. None is defined beside a NaN."""
        truth = self._truth
        values = [*truth.exact[: truth.count], *(tensor for _, tensor in self._named)]
        spoiled = any(value is not None and measures.wide(value).isnan().any() for value in values)
        return not spoiled and any(gradient is not None for gradient in truth.exact[truth.count :])

    def _repeated(self, both: bool = False) -> Fault | None:
        """The fault of the very call that passed a moment ago."""
        fault = self._quietly(self._both if both else self._forward)
        if fault is None:
            return None
        return replace(
            fault,
            kind=Kind.NOT_REPEATABLE,
            text=f"the first call is right, but on a later one with the same input {fault.text}",
        )

    def _unwritten(self, step: Callable[[], Fault | None], fault: Fault) -> Fault | None:
        """The fault of a kernel whose result changes with what fresh memory holds, if this is one."""
        if fault.family[1] != Kind.WRONG_VALUE:
            return None
        strain = self._comparison.strain
        with_nan, with_zeros = (self._quietly(step, poison) for poison in (math.nan, 0.0))
        spoiled = [
            f is not None and f.kind in (Kind.NON_FINITE_VALUE, Kind.NON_FINITE_GRADIENT)
            for f in (with_nan, with_zeros)
        ]
        if with_nan is None or not (spoiled == [True, False] or (with_zeros is None and self._quietly(step, math.nan))):
            self._comparison.strain = strain
            return None
        what = f"the gradient of {with_nan.names[0]}" if with_nan.backward else "the result"
        text = f"{what} depends on memory that was never written, such as a part of torch.empty that the kernel skips"
        return replace(with_nan, kind=Kind.STALE_MEMORY, text=text, poisoned=True)

    def _quietly(self, step: Callable[[], Fault | None], poison: float | None = None) -> Fault | None:
        """A further call, in which an error of the kernel's changes nothing."""
        state, self._poison = (self._gradients, self._refusal, self._crashed, self._poison), poison
        try:
            return step()
        except user_code.SubjectError:
            return None
        finally:
            self._gradients, self._refusal, self._crashed, self._poison = state

    def _call(self, tensors: list[Tensor]) -> list[Tensor]:
        inputs = self._truth.inputs.replaced(tensors)
        with self._memory():
            return [output for _, output in evaluate(self._kernel, inputs, self._truth.written, "The kernel")]

    @contextmanager
    def _memory(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._poison is not None:
                stack.enter_context(_torch.eager_if_compiled())
                stack.enter_context(_Poison(self._poison))
            yield

    def _judged(self, results: Results, backward: bool) -> Fault | None:
        for earlier, verdict in self._seen[backward]:
            if len(earlier) == len(results) and all(map(same, earlier, results)):
                return verdict
        outputs = [result for result in results if result is not None]
        fault = self._comparison.gradients(results) if backward else self._comparison.outputs(outputs)
        self._seen[backward].append(([None if r is None else r.detach().clone() for r in results], fault))
        return fault

    def _changed(self, tensors: list[Tensor], prints: list[Any], backward: bool = False) -> Fault | None:
        names = [name for name, _ in self._named] + [SEEDS] * len(self._truth.cotangents)
        values = [tensor for _, tensor in self._named] + self._truth.cotangents
        for index, (now, then) in enumerate(zip(_prints(tensors), prints, strict=False)):
            if now != then and index not in self._truth.written:
                where = "outside the elements of" if same(tensors[index], values[index]) else "into"
                text = (
                    f"the {'backward' if backward else 'kernel'} writes {where} {names[index]}, which the reference "
                    "leaves alone"
                )
                kind = Kind.BACKWARD_OVERWRITES if backward else Kind.CHANGES_INPUT
                return Fault(kind, text, (names[index],), backward, index, graph=backward)
        return None


def _prints(tensors: list[Tensor]) -> list[Any]:
    return [(t.shape, memory.fingerprint(t.untyped_storage())) if _torch.is_dense(t) else None for t in tensors]
