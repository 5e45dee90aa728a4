"""Compares a kernel's outputs and gradients with the reference's, and says how they differ."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._conformance.calling import OpResults
from gradproof._conformance.failures import KernelFailure, KernelSymptom
from gradproof._conformance.limits import ElementErrors, ElementLimits
from gradproof._conformance.reference import ReferenceResult
from gradproof._numerics import measures, patterns
from gradproof._numerics.tolerances import kernels as tolerances
from gradproof._report import Kind


class Measurement(NamedTuple):
    """How a result passed.

    Attributes:
        judged: How many of its elements could have failed.
        resolution: Its limit, as a share of its size.
        from_nothing: It is what an empty input gives, such as a sum of no terms, so passing proves little.
    """

    judged: int
    resolution: float
    from_nothing: bool


class KernelComparison:
    """Holds the results of any number of calls to those of the reference on one case.

    Attributes:
        judged_outputs: How many elements of outputs passed, and could have failed.
        judged_gradients: The same for gradients.
        measured: What was seen of each result that passed, by its number.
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
        self.measured: dict[int, Measurement] = {}
        self.resolution = 0.0
        self.error_ratio = 0.0
        self.needed_float32_limits = False

    def check_outputs(self, outputs: Sequence[Tensor]) -> KernelFailure | None:
        """The failure of the worst output, with the names of all the wrong ones."""
        count = self.reference.output_count
        if len(outputs) != count:
            return KernelFailure(Kind.WRONG_SHAPE, KernelSymptom.WRONG_OUTPUT_COUNT, got=len(outputs), expected=count)
        return _worst(
            self._check_form(index, output) or self._check_values(index, output) for index, output in enumerate(outputs)
        )

    def check_gradients(self, gradients: OpResults) -> KernelFailure | None:
        """The failure of the worst gradient, with the names of all the wrong ones."""
        return _worst(self._check_gradient(argument, gradient) for argument, gradient in enumerate(gradients))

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

        from_nothing = self._comes_from_nothing(exact)
        measured = Measurement(0 if from_nothing else errors.judged, _resolution(exact, errors.limit), from_nothing)
        self.measured[index] = measured
        if self.reference.is_gradient(index):
            self.judged_gradients += measured.judged
        else:
            self.judged_outputs += measured.judged
            self.resolution = max(self.resolution, measured.resolution)
        return None

    def _comes_from_nothing(self, exact: Tensor) -> bool:
        """One empty argument among others may be harmless, as an empty cache is. The result is then not all zeros."""
        is_empty = [not tensor.numel() for tensor in self.reference.inputs.tensors]
        return any(is_empty) and (all(is_empty) or not measures.wide(exact).any())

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
        severity = _severity(got[showing], expected[showing], measures.peak(measures.finite(expected)))
        return replace(
            failure, expected=exact, limit=errors.limit, severity=severity, pattern=pattern, evidence=evidence
        )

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


def _worst(results: Iterable[KernelFailure | None]) -> KernelFailure | None:
    """The first failure, unless another is much worse. Its names are followed by those of the others."""
    failures = [failure for failure in results if failure is not None]
    if not failures:
        return None
    worst = max(failures, key=lambda failure: failure.severity)
    shown = worst if tolerances.is_much_worse(worst.severity, failures[0].severity) else failures[0]
    return replace(shown, names=shown.names + tuple(other.names[0] for other in failures if other is not shown))


def _severity(got: Tensor, expected: Tensor, largest: float) -> float:
    """From the wrong elements, and the largest of all right values."""
    error = got - expected
    if not measures.all_finite(error):
        return math.inf
    return min(measures.peak(error) / largest, 1.0) if largest else 1.0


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
    size = measures.norm(measures.finite(measures.wide(exact).abs()))
    return measures.norm(measures.finite(limit)) / size if size else 0.0


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor if measures.is_float(tensor.dtype) else tensor.double()
