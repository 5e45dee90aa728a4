"""Numbers and lists as messages write them."""

from gradproof._views.terminal import listing

__all__ = ["amount", "amounts", "counted", "listing", "percent", "steps_text"]

_SMALLEST_PERCENTAGE, _LARGEST_PERCENTAGE = 1e-4, 1e6
_ROUNDS_TO_100_PERCENT = 0.995


def percent(share: float) -> str:
    """Such as "0.31%" or "140%"."""
    return f"{100 * share:.2g}%" if share < _ROUNDS_TO_100_PERCENT else f"{100 * share:,.0f}%"


def amount(share: float) -> str:
    """A percentage, or a power of ten where that reads better."""
    return percent(share) if _SMALLEST_PERCENTAGE <= share < _LARGEST_PERCENTAGE else f"{share:.0e}"


def amounts(shares: list[float]) -> list[str]:
    """Several amounts in one unit, so that they can be compared at a glance."""
    as_percent = all(_SMALLEST_PERCENTAGE <= share < _LARGEST_PERCENTAGE for share in shares if share)
    return ["0" if not share else percent(share) if as_percent else f"{share:.0e}" for share in shares]


def steps_text(numbers: list[int]) -> str:
    """Such as "steps 0 to 19" or "steps 3, 7"."""
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"steps {numbers[0]} to {numbers[-1]}"
    return f"{'steps' if len(numbers) > 1 else 'step'} {listing([str(number) for number in numbers], 6)}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 call site" or "3 call sites"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {plural or noun + 's'}"
