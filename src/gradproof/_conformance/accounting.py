"""What a sweep has shown of each output, written argument and gradient: first for one case, then for them all."""

from collections.abc import Iterable

from gradproof._conformance.comparison import KernelComparison, Measurement
from gradproof._conformance.failures import CaseResult
from gradproof._conformance.reference import ReferenceResult
from gradproof._numerics import measures
from gradproof._numerics.tolerances import is_double
from gradproof._numerics.tolerances import kernels as tolerances
from gradproof._report import Coverage, Item, Part, Status

_BESIDE_NAN = "No gradient is defined beside a NaN. Give a sample for which the reference has none."
_NOT_FINITE = "The reference gives nothing finite there that rounding leaves intact. Give other values or dtypes."
_EMPTY_INPUT = "It was tried only on empty inputs. Give a sample with elements."


def gradient_of(name: str) -> Item:
    """The item for the gradient of an argument."""
    return Item(Part.ARGUMENT, name, "backward")


def _items(reference: ReferenceResult) -> dict[int, Item]:
    """By the number of the result. Integers and booleans have no gradient to list."""
    items = {}
    for index, name in enumerate(reference.names):
        if not reference.is_gradient(index):
            items[index] = Item(Part.ARGUMENT if reference.is_written_argument(index) else Part.OUTPUT, name, "forward")
        elif measures.is_float(reference.inputs.tensors[index - reference.output_count].dtype):
            items[index] = gradient_of(name)
    return items


def untested(reference: ReferenceResult) -> Coverage:
    """For a case that the kernel refuses."""
    coverage = Coverage()
    coverage.expect(_items(reference).values())
    return coverage


def of_case(comparison: KernelComparison, backward_refusal: str | None) -> Coverage:
    """For a case that the kernel took. `backward_refusal` is its error, if it would give no gradients."""
    reference = comparison.reference
    coverage = Coverage()
    for index, item in _items(reference).items():
        if index in comparison.measured:
            _enter_measured(item, comparison.measured[index], reference, index, coverage)
        elif reference.is_gradient(index):
            _enter_unmeasured_gradient(item, reference, index, backward_refusal, coverage)
        else:
            coverage.expect([item])
    return coverage


def _enter_measured(item: Item, seen: Measurement, reference: ReferenceResult, index: int, coverage: Coverage) -> None:
    exact = reference.exact[index]
    assert exact is not None
    if seen.judged:
        coverage.verify([item], seen.resolution)
    elif not exact.numel():
        coverage.skip([item], "It has no elements.")
    elif seen.from_nothing:
        coverage.expect([item], _EMPTY_INPUT)
    elif seen.resolution and tolerances.is_zero_but_for_rounding(seen.resolution, is_double(reference.eps)):
        coverage.skip([item], "It is zero but for rounding, in the kernel as in the reference.")
    else:
        coverage.expect([item], _NOT_FINITE)


def _enter_unmeasured_gradient(
    item: Item, reference: ReferenceResult, index: int, refusal: str | None, coverage: Coverage
) -> None:
    if not reference.inputs.tensors[index - reference.output_count].requires_grad:
        coverage.skip([item], "It requires no gradient.")
    elif refusal is not None:
        coverage.skip([item], f"The kernel gives no gradient ({refusal}).")
    elif reference.has_gradients and reference.exact[index] is None:
        coverage.skip([item], "The reference gives it no gradient.")
    else:  # finite differences may yet tell
        coverage.expect([item], _BESIDE_NAN if reference.has_nan else None)


def of_sweep(usual: list[CaseResult], with_options: list[CaseResult], every: list[CaseResult]) -> Coverage:
    """The `usual` cases say what there is to verify, and how finely. An option may bring further arguments."""
    coverage = Coverage()
    for result in usual:
        if result.accepted:
            coverage.absorb(result.coverage)
    for result in with_options:
        if result.accepted:
            _add_new_items(result.coverage, coverage)

    # What only a refused sample has is unsupported, and a note says so.
    only_in_others = [item for result in usual for item in result.coverage.entries if item not in coverage.entries]
    if any(result.passed for result in every):
        coverage.skip(
            only_in_others, "It belongs to a sample that the kernel refuses, or that gives nothing to compare."
        )
    else:
        coverage.expect(only_in_others)
    _verify_elsewhere([result.coverage for result in every if result.passed], coverage)
    return coverage


def _add_new_items(other: Coverage, coverage: Coverage) -> None:
    coverage.absorb(Coverage({item: entry for item, entry in other.entries.items() if item not in coverage.entries}))


def _verify_elsewhere(others: Iterable[Coverage], coverage: Coverage) -> None:
    """What the usual cases could not show, another size, option or draw may have. The finest of those counts."""
    still_open = coverage.entries.keys() - coverage.verified()
    finest: dict[Item, float] = {}
    for other in others:
        for item in still_open.intersection(other.having(Status.VERIFIED)):
            resolution = other.entries[item].resolution or 0.0
            finest[item] = min(resolution, finest.get(item, resolution))
    for item, resolution in finest.items():
        coverage.verify([item], resolution)
