"""What one case can show, and the comparisons that show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from gradproof._conformance.calling import Results
from gradproof._conformance.tolerance import Judgement, Tolerance
from gradproof._conformance.truth import ReferenceResult
from gradproof._numerics import measures, patterns
from gradproof._report import Kind

Status = Literal["passed", "failed", "unsupported", "known", "skipped"]


@dataclass
class Fault:
    """One way in which a kernel went wrong.

    Attributes:
        text: A clause that says so.
        index: The number of the result at fault, or of the argument that was changed.
        expected: What that result should be, within `limit`.
        graph: It shows only when the arguments require gradients.
        poisoned: It shows only when fresh memory is filled with NaN.
    """

    kind: Kind
    text: str
    names: tuple[str, ...] = ()
    backward: bool = False
    index: int = 0
    expected: Any = None
    limit: Tensor | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    graph: bool = False
    poisoned: bool = False

    @property
    def family(self) -> tuple[bool, Kind]:
        """Equal for two faults that may be one bug on two inputs."""
        numeric = (Kind.WRONG_GRADIENT, Kind.NON_FINITE_VALUE, Kind.NON_FINITE_GRADIENT, Kind.STALE_MEMORY)
        return self.backward, Kind.WRONG_VALUE if self.kind in numeric else self.kind


@dataclass
class Outcome:
    """How one case went.

    Attributes:
        gradients: How its gradients went, if it got that far.
        reason: The kernel's error for "unsupported", the spec's words for "known", and ours for "skipped".
        resolution: The limit of its outputs, as a share of their size.
        strain: The largest error, in units of its limit.
        crashed: The kernel took the case, and then its backward raised an error that is no refusal.
    """

    status: Status
    fault: Fault | None = None
    gradients: Status | None = None
    reason: str = ""
    resolution: float = 0.0
    strain: float = 0.0
    crashed: bool = False


class Comparison:
    """Holds results to one truth, and counts what it could judge.

    Args:
        fallback: Used where `tolerance` fails, for a float64 kernel that is allowed to work in float32.
    """

    def __init__(self, truth: ReferenceResult, tolerance: Tolerance, fallback: Tolerance | None) -> None:
        self.truth, self._tolerance, self._fallback = truth, tolerance, fallback
        self.judged = {False: 0, True: 0}
        self.resolution, self.strain, self.narrow = 0.0, 0.0, False

    def outputs(self, outputs: Sequence[Tensor]) -> Fault | None:
        """The first fault among the outputs."""
        truth = self.truth
        if len(outputs) != truth.count:
            text = f"the kernel returns {len(outputs)} tensors where the reference returns {truth.count}"
            return Fault(Kind.WRONG_SHAPE, text, index=-1, expected=truth.count)
        for index, (output, exact) in enumerate(zip(outputs, truth.exact, strict=False)):
            assert exact is not None
            name = truth.names[index]
            if output.shape != exact.shape:
                text = f"{self._subject(index)} has shape {list(output.shape)}, not {list(exact.shape)}"
                return Fault(Kind.WRONG_SHAPE, text, (name,), index=index, expected=tuple(exact.shape))
            if truth.dtypes is not None and output.dtype != truth.dtypes[index]:
                got, wanted = measures.dtype_name(output.dtype), measures.dtype_name(truth.dtypes[index])
                text = f"{self._subject(index)} is {got}, not {wanted}"
                return Fault(Kind.WRONG_DTYPE, text, (name,), index=index, expected=truth.dtypes[index])
            if (fault := self._values(index, output)) is not None:
                return fault
        return None

    def gradients(self, gradients: Results) -> Fault | None:
        """One fault that names all the wrong gradients."""
        truth, faults = self.truth, []
        for index, got in enumerate(gradients, truth.count):
            exact = truth.exact[index]
            if exact is not None:
                zeros = torch.zeros_like(truth.inputs.tensors()[index - truth.count][1]) if got is None else got
                if (fault := self._values(index, zeros)) is not None:
                    if got is None:
                        fault.kind, fault.text = Kind.CUT_GRADIENT, f"no gradient reaches {truth.names[index]}"
                    faults.append(fault)
        if faults:
            faults[0].names = tuple(fault.names[0] for fault in faults)
        return faults[0] if faults else None

    def _values(self, index: int, got: Tensor) -> Fault | None:
        backward, exact = index >= self.truth.count, self.truth.exact[index]
        assert exact is not None
        judgement = self._tolerance.judge(index, got)
        if judgement.wrong.any() and self._fallback is not None:
            judgement = self._fallback.judge(index, got)
            self.narrow |= not judgement.wrong.any()
        self.strain = max(self.strain, judgement.strain)
        if judgement.wrong.any():
            return self._fault(index, measures.wide(got).to(exact.device), exact, judgement)
        self.judged[backward] += judgement.judged
        if (
            not backward
            and measures.is_float(exact.dtype)
            and (size := measures.norm(measures.finite(exact.abs().double())))
        ):
            self.resolution = max(self.resolution, measures.norm(measures.finite(judgement.limit)) / size)
        return None

    def _fault(self, index: int, got: Tensor, exact: Tensor, judgement: Judgement) -> Fault:
        backward, name, wrong = index >= self.truth.count, self.truth.names[index], judgement.wrong
        got, expected = (t if measures.is_float(t.dtype) else t.double() for t in (got, exact))
        kind = Kind.WRONG_GRADIENT if backward else Kind.WRONG_VALUE
        spoiled = wrong & ~got.isfinite() & expected.isfinite()
        if spoiled.any():
            kind, wrong = Kind.NON_FINITE_GRADIENT if backward else Kind.NON_FINITE_VALUE, spoiled
            cause = f"holds {'NaN' if got[spoiled].isnan().any() else 'infinity'} where the reference has a number"
        elif not expected[wrong].isfinite().all():
            wrong = wrong & ~expected.isfinite()
            cause = f"differs where the reference gives {'NaN' if expected[wrong].isnan().any() else 'infinity'}"
        elif not expected[wrong].any():
            cause = "is not zero where the reference's is"
        else:
            shapes = [(given, tuple(tensor.shape)) for given, tensor in self.truth.inputs.tensors()]
            # Where most elements are wrong, the rest are likely off too, only by less than their limit.
            shown = wrong | (judgement.limit.isfinite() & (2 * wrong.sum() > wrong.numel()))
            cause = patterns.find(
                measures.finite(torch.where(shown, got, expected)), measures.finite(expected), shapes
            ).describe()
        evidence = measures.worst_element(torch.where(wrong, got, 0), torch.where(wrong, expected, 0))
        evidence |= {
            "tensor": name,
            "wrong": int(wrong.sum()),
            "limit": float(judgement.limit[tuple(evidence["index"])]),
        }
        return Fault(
            kind,
            f"{self._subject(index)} {cause}",
            (name,),
            backward,
            index,
            exact,
            judgement.limit,
            evidence,
            backward,
        )

    def _subject(self, index: int) -> str:
        name = self.truth.names[index]
        if index >= self.truth.count:
            return f"the gradient of {name}"
        return f"the {name}" if name.startswith("output") else f"the new value of {name}"
