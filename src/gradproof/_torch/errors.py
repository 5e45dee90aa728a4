"""Errors for which torch raises a plain RuntimeError, so that only their text tells them apart."""


def is_in_place_on_leaf(error: BaseException) -> bool:
    """Whether an operator tried to write into a leaf that requires a gradient."""
    return "leaf Variable that requires grad" in str(error)


def is_missing_formula(error: BaseException | None) -> bool:
    """Whether a backward went through a `custom_op` that has none."""
    return "no autograd formula was registered" in str(error)
