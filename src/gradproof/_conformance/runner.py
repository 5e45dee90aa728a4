"""Runs cases on demand and remembers how they went, for the sweep and for all that looks into its failures."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from gradproof._conformance import layouts, messages
from gradproof._conformance.cases import GRAD_OUTPUT, Case, InputSpace, OpArguments
from gradproof._conformance.comparison import KernelComparison
from gradproof._conformance.failures import CaseResult, KernelFailure, KernelSymptom
from gradproof._conformance.kernel_calls import KernelCalls
from gradproof._conformance.limits import ElementLimits
from gradproof._conformance.reference import ReferenceResult
from gradproof._numerics import measures
from gradproof._numerics.tolerances import is_double
from gradproof._numerics.tolerances.kernels import typical_size
from gradproof._overrides import OVERRIDES, announce
from gradproof._report import Kind
from gradproof._run import user_code


class FailedCase(NamedTuple):
    """A case with its failure."""

    case: Case
    failure: KernelFailure


class CaseRunner:
    """A kernel, its reference, and the inputs that they may get.

    Attributes:
        results: Every case that has run.
        elements: For each of them, how much memory the reference's work took.
        float32_inside: Some float64 results were only as accurate as float32.
        fatal: The first failure after which no later call can be trusted: a crash, or state kept between calls.

    Args:
        known_reason: Gives the reason for which a case with these facts is known to fail, if it is.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        kernel: Callable[..., Any],
        spaces: Sequence[InputSpace],
        known_reason: Callable[[dict[str, Any]], str | None],
    ) -> None:
        self.kernel = kernel
        self.spaces = spaces
        self.results: dict[Case, CaseResult] = {}
        self.elements: dict[Case, int] = {}
        self.float32_inside = False
        self.fatal: FailedCase | None = None
        self._reference = reference
        self._known_reason = known_reason
        # These are large, and the cases that share one come in a row.
        self._recent_references = functools.lru_cache(maxsize=2)(self._run_reference)
        self._typical_sizes: dict[Case, list[float]] = {}

    def run(self, case: Case) -> CaseResult:
        """How the kernel does on a case. It is called only the first time."""
        if case in self.results:
            return self.results[case]
        return self.record(case, self._run_kernel(case))

    def record(self, case: Case, result: CaseResult) -> CaseResult:
        """Keep how a case went, unless a known failure excuses that."""
        if reason := self._excuse(case, result):
            result = CaseResult("known", gradients="known" if result.gradients else None, reason=reason)
        failure = result.failure
        if self.fatal is None and failure is not None and failure.is_fatal:
            self.fatal = FailedCase(case, failure)
        self.results[case] = result
        return result

    def forget(self, space: InputSpace) -> None:
        """Drop what was computed for a space, after it has changed."""
        self.results = {case: result for case, result in self.results.items() if case.space != space.number}
        self._typical_sizes.clear()
        self._recent_references.cache_clear()

    def space_of(self, case: Case) -> InputSpace:
        """The space that a case lies in."""
        return self.spaces[case.space]

    def cost(self, case: Case) -> float:
        """Roughly how many elements a case works on."""
        return self.space_of(case).cost(case.sizes)

    def inputs(self, case: Case) -> OpArguments | None:
        """The values of a case, those of an expanded tensor included. None if it lies outside the domain."""
        inputs = self.space_of(case).build(case)
        if inputs is None or case.layout != layouts.EXPANDED:
            return inputs
        tensors = [
            layouts.expanded_values(tensor) if case.layout_of(name) == layouts.EXPANDED else tensor
            for name, tensor in inputs.named_tensors
        ]
        return inputs.replaced(tensors)

    def earlier_inputs(self, case: Case) -> OpArguments | None:
        """For a case that is a second call, the values of the first."""
        return self.inputs(case.redrawn()) if case.second_call else None

    def reference_or_error(self, case: Case) -> ReferenceResult | user_code.SubjectError | None:
        """What the reference gives or raises. None if the case has no inputs."""
        if case.layout != layouts.EXPANDED:  # the other layouts have the same values, so they share a result
            case = replace(case, layout=layouts.CONTIGUOUS, target=None)
        return self._recent_references(replace(case, second_call=False))

    def reference_result(self, case: Case) -> ReferenceResult | None:
        """What the reference gives, if it takes the case."""
        reference = self.reference_or_error(case)
        return reference if isinstance(reference, ReferenceResult) else None

    def describe(self, case: Case, inputs: OpArguments) -> str:
        """A case in words."""
        return messages.describe_case(self.space_of(case), case, inputs)

    def _run_reference(self, case: Case) -> ReferenceResult | user_code.SubjectError | None:
        inputs = self.inputs(case)
        if inputs is None:
            return None
        space = self.space_of(case)
        expand_cotangents = case.layout_of(GRAD_OUTPUT) == layouts.EXPANDED
        try:
            return ReferenceResult(self._reference, inputs, space.seed, expand_cotangents, space.float64_safe)
        except user_code.SubjectError as error:
            return error

    def _run_kernel(self, case: Case) -> CaseResult:
        reference = self.reference_or_error(case)
        if not isinstance(reference, ReferenceResult):
            return CaseResult("skipped", reason=str(reference or ""))
        self.elements[case] = reference.elements
        earlier = self.earlier_inputs(case)
        if not _layout_is_possible(self.space_of(case), case, reference):
            return CaseResult("skipped")
        if case.second_call and not _fit_same_memory(earlier, reference.inputs):
            return CaseResult("skipped")

        comparison = self.comparison(case, reference)
        self._announce(case, reference.inputs)
        result = KernelCalls(self.kernel, case, comparison, self.space_of(case).backward_optional).run(earlier)
        self.float32_inside |= comparison.needed_float32_limits
        if not _device_still_works(case.device):
            return CaseResult("failed", KernelFailure(Kind.CRASH, KernelSymptom.CRASH))
        return result

    def _announce(self, case: Case, inputs: OpArguments) -> None:
        """Tell the front end, which names the case if the kernel crashes or hangs on it."""
        words = self.describe(case, inputs)
        announce(f"trying {words}")
        if OVERRIDES.trying is not None:
            OVERRIDES.trying(asdict(case), words)

    def comparison(self, case: Case, reference: ReferenceResult) -> KernelComparison:
        """What holds a kernel's results to the reference's on a case."""
        space = self.space_of(case)
        # NaN from the user's own sample, or from a NaN that was put in, is meant. Any other is our variation's doing.
        match_nan = space.is_sample(case) or any(
            measures.dense(tensor).isnan().any() for tensor in reference.inputs.tensors
        )
        usual_size = functools.partial(self._usual_size, case, len(reference.names))
        float32_limits = None
        if is_double(reference.eps) and case.torch_dtype not in space.named_dtypes:
            float32_limits = ElementLimits(reference, usual_size, match_nan, float32_inside=True)
        return KernelComparison(reference, ElementLimits(reference, usual_size, match_nan), float32_limits)

    def _usual_size(self, case: Case, result_count: int, index: int) -> float:
        """The typical size of one of a case's results, with the same options at the usual sizes. 0 if unknown."""
        usual = replace(self.space_of(case).usual_case(case.torch_dtype, case.device), choices=case.choices)
        if usual not in self._typical_sizes:
            reference = self._run_reference(usual)
            results = reference.exact if isinstance(reference, ReferenceResult) else []
            self._typical_sizes[usual] = [
                0.0 if result is None else typical_size(measures.finite(result.abs().double())) for result in results
            ]
        sizes = self._typical_sizes[usual]
        return sizes[index] if len(sizes) == result_count else 0.0

    def _excuse(self, case: Case, result: CaseResult) -> str | None:
        """The reason for which what went wrong is known to. Each tensor at fault needs one."""
        failure = result.failure
        if failure is None and not result.backward_raised:
            return None
        phase = "backward" if failure is None or failure.backward else "forward"
        facts = self.space_of(case).facts(case) | {"phase": phase}
        at_fault = failure.names if failure is not None else ()
        reasons = [self._known_reason({"at_fault": name} | facts) for name in at_fault or [None]]
        return reasons[0] if all(reasons) else None


def _layout_is_possible(space: InputSpace, case: Case, reference: ReferenceResult) -> bool:
    """Whether the case's layout changes some tensor, and is one that the operator can work on."""
    if case.layout == layouts.CONTIGUOUS:
        return True
    # Other sizes, dtypes and values lose a sample's own strides, and then say nothing about those.
    if case.layout == layouts.GIVEN and not space.keeps_strides(case):
        return False
    if case.target == GRAD_OUTPUT:
        return any(layouts.applies(cotangent, case.layout) for cotangent in reference.cotangents)
    changed = {
        index
        for index, (name, tensor) in enumerate(reference.inputs.named_tensors)
        if case.target in (None, name) and layouts.applies(tensor, case.layout)
    }
    writes_into_expanded = case.layout == layouts.EXPANDED and not changed.isdisjoint(reference.written)
    return bool(changed) and not writes_into_expanded


def _fit_same_memory(earlier: OpArguments | None, inputs: OpArguments) -> bool:
    """Whether the tensors of one call can be overwritten with those of the other."""

    def forms(call: OpArguments) -> list[tuple[torch.Size, bool]]:
        return [(tensor.shape, tensor.layout == torch.strided) for tensor in call.tensors]

    return earlier is not None and forms(earlier) == forms(inputs)


def _device_still_works(device: str) -> bool:
    """False once an illegal access has left a GPU unusable for the rest of the process."""
    try:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
