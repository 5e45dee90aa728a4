"""Numbers and lists as messages write them."""

from gradproof._views.terminal import listing

__all__ = ["amount", "counted", "listing", "percent"]

_SMALLEST_PERCENTAGE, _LARGEST_PERCENTAGE = 1e-4, 1e6
_ROUNDS_TO_100_PERCENT = 0.995


def percent(share: float) -> str:
    """Such as "0.31%" or "140%"."""
    return f"{100 * share:.2g}%" if share < _ROUNDS_TO_100_PERCENT else f"{100 * share:,.0f}%"


def amount(share: float) -> str:
    """A percentage, or a power of ten where that reads better."""
    return percent(share) if _SMALLEST_PERCENTAGE <= share < _LARGEST_PERCENTAGE else f"{share:.0e}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 call site" or "3 call sites"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {plural or noun + 's'}"
