"""Compares a kernel's outputs and gradients with the reference's, and says how they differ."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradproof._conformance.calling import OpResults
from gradproof._conformance.failures import KernelFailure, KernelSymptom
from gradproof._conformance.limits import ElementErrors, ElementLimits
from gradproof._conformance.reference import ReferenceResult
from gradproof._numerics import measures, patterns
from gradproof._report import Kind


class KernelComparison:
    """Holds the results of any number of calls to those of the reference on one case.

    Attributes:
        judged_outputs: How many elements of outputs passed, and could have failed.
        judged_gradients: The same for gradients.
        resolution: The widest limit of an output that passed, as a share of its size.
        error_ratio: The largest error so far, in units of its limit.
        needed_float32_limits: Some result passed only by `float32_limits`.

    Args:
        float32_limits: Used where `limits` fail, for a float64 kernel that is allowed to work in float32.
    """

    def __init__(self, reference: ReferenceResult, limits: ElementLimits, float32_limits: ElementLimits | None) -> None:
        self.reference = reference
        self._limits = limits
        self._float32_limits = float32_limits
        self.judged_outputs = 0
        self.judged_gradients = 0
        self.resolution = 0.0
        self.error_ratio = 0.0
        self.needed_float32_limits = False

    def check_outputs(self, outputs: Sequence[Tensor]) -> KernelFailure | None:
        """The first failure among the outputs."""
        count = self.reference.output_count
        if len(outputs) != count:
            return KernelFailure(Kind.WRONG_SHAPE, KernelSymptom.WRONG_OUTPUT_COUNT, got=len(outputs), expected=count)
        for index, output in enumerate(outputs):
            if failure := self._check_form(index, output) or self._check_values(index, output):
                return failure
        return None

    def check_gradients(self, gradients: OpResults) -> KernelFailure | None:
        """The failure of the first wrong gradient, with the names of all the wrong ones."""
        failures = []
        for argument, gradient in enumerate(gradients):
            if failure := self._check_gradient(argument, gradient):
                failures.append(failure)
        if not failures:
            return None
        return replace(failures[0], names=tuple(failure.names[0] for failure in failures))

    def _check_gradient(self, argument: int, gradient: Tensor | None) -> KernelFailure | None:
        index = self.reference.output_count + argument
        if self.reference.exact[index] is None:
            return None
        if gradient is not None:
            return self._check_values(index, gradient)
        # No gradient at all is right where the reference's is zero.
        failure = self._check_values(index, torch.zeros_like(self.reference.inputs.tensors[argument]))
        if failure is None:
            return None
        return replace(failure, kind=Kind.CUT_GRADIENT, symptom=KernelSymptom.NO_GRADIENT)

    def _check_form(self, index: int, output: Tensor) -> KernelFailure | None:
        """Check an output's shape and dtype."""
        exact, dtypes = self.reference.exact[index], self.reference.dtypes
        assert exact is not None
        if output.shape != exact.shape:
            failure = self._failure_of(index, Kind.WRONG_SHAPE, KernelSymptom.WRONG_SHAPE)
            return replace(failure, got=tuple(output.shape), expected=tuple(exact.shape))
        if dtypes is not None and output.dtype != dtypes[index]:
            failure = self._failure_of(index, Kind.WRONG_DTYPE, KernelSymptom.WRONG_DTYPE)
            return replace(failure, got=output.dtype, expected=dtypes[index])
        return None

    def _check_values(self, index: int, result: Tensor) -> KernelFailure | None:
        exact = self.reference.exact[index]
        assert exact is not None
        errors = self._limits.judge(index, result)
        if errors.wrong.any() and self._float32_limits is not None:
            errors = self._float32_limits.judge(index, result)
            self.needed_float32_limits |= not errors.wrong.any()
        self.error_ratio = max(self.error_ratio, errors.error_ratio)
        if errors.wrong.any():
            return self._wrong_values(index, measures.wide(result).to(exact.device), exact, errors)

        if self.reference.is_gradient(index):
            self.judged_gradients += errors.judged
        else:
            self.judged_outputs += errors.judged
            self.resolution = max(self.resolution, _resolution(exact, errors.limit))
        return None

    def _wrong_values(self, index: int, result: Tensor, exact: Tensor, errors: ElementErrors) -> KernelFailure:
        got, expected = _as_floats(result), _as_floats(exact)
        symptom, showing = _symptom(got, expected, errors.wrong)
        kind = _kind_of(symptom, self.reference.is_gradient(index))
        pattern = self._pattern(got, expected, errors) if symptom is KernelSymptom.WRONG_VALUES else None

        evidence = measures.worst_element(torch.where(showing, got, 0), torch.where(showing, expected, 0))
        evidence |= {
            "tensor": self.reference.names[index],
            "wrong": int(showing.sum()),
            "limit": float(errors.limit[tuple(evidence["index"])]),
        }
        failure = self._failure_of(index, kind, symptom)
        return replace(failure, expected=exact, limit=errors.limit, pattern=pattern, evidence=evidence)

    def _pattern(self, got: Tensor, expected: Tensor, errors: ElementErrors) -> patterns.Pattern:
        suspect = errors.wrong
        # Where most elements are wrong, the rest are likely off too, only by less than their limit.
        if 2 * suspect.sum() > suspect.numel():
            suspect = suspect | errors.limit.isfinite()
        without_rounding = torch.where(suspect, got, expected)
        shapes = [(name, tuple(tensor.shape)) for name, tensor in self.reference.inputs.named_tensors]
        return patterns.find(measures.finite(without_rounding), measures.finite(expected), shapes)

    def _failure_of(self, index: int, kind: Kind, symptom: KernelSymptom) -> KernelFailure:
        backward = self.reference.is_gradient(index)
        return KernelFailure(
            kind,
            symptom,
            names=(self.reference.names[index],),
            backward=backward,
            index=index,
            in_place=self.reference.is_written_argument(index),
            needs_graph=backward,
        )


def _symptom(got: Tensor, expected: Tensor, wrong: Tensor) -> tuple[KernelSymptom, Tensor]:
    """The most telling symptom among the wrong elements, and the elements that show it."""
    stray = wrong & ~got.isfinite() & expected.isfinite()
    if stray.any():
        symptom = KernelSymptom.STRAY_NAN if got[stray].isnan().any() else KernelSymptom.STRAY_INFINITY
        return symptom, stray
    missing = wrong & ~expected.isfinite()
    if missing.any():
        symptom = KernelSymptom.MISSING_NAN if expected[missing].isnan().any() else KernelSymptom.MISSING_INFINITY
        return symptom, missing
    if not expected[wrong].any():
        return KernelSymptom.MISSING_ZERO, wrong
    return KernelSymptom.WRONG_VALUES, wrong


def _kind_of(symptom: KernelSymptom, is_gradient: bool) -> Kind:
    if symptom in (KernelSymptom.STRAY_NAN, KernelSymptom.STRAY_INFINITY):
        return Kind.NON_FINITE_GRADIENT if is_gradient else Kind.NON_FINITE_VALUE
    return Kind.WRONG_GRADIENT if is_gradient else Kind.WRONG_VALUE


def _resolution(exact: Tensor, limit: Tensor) -> float:
    """The limit as a share of the output's size. 0 for whole numbers and for zeros."""
    if not measures.is_float(exact.dtype):
        return 0.0
    size = measures.norm(measures.finite(exact.abs().double()))
    return measures.norm(measures.finite(limit)) / size if size else 0.0


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor if measures.is_float(tensor.dtype) else tensor.double()
