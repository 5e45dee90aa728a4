"""The stable ids of findings. Each has a paragraph in docs/findings.md."""

from enum import StrEnum


class Kind(StrEnum):
    """What went wrong."""

    WRONG_GRADIENT = "wrong-gradient"
    CUT_GRADIENT = "cut-gradient"
    INACCURATE_GRADIENT = "inaccurate-gradient"
    NON_FINITE_GRADIENT = "non-finite-gradient"
    NON_FINITE_VALUE = "non-finite-value"
    GRAD_OUTPUT_LAYOUT = "grad-output-layout"
    BACKWARD_OVERWRITES = "backward-overwrites"
    BACKWARD_NOT_REPEATABLE = "backward-not-repeatable"
    WRONG_TANGENT = "wrong-tangent"
    DIFFERENT_CODE = "different-code"
    DIFFERENT_WEIGHTS = "different-weights"
    DIFFERENT_GRADIENT = "different-gradient"
    LOST_PRECISION = "lost-precision"
    DIFFERENT_BATCH = "different-batch"
    DIFFERENT_DRAWS = "different-draws"
    DIFFERENT_UPDATE = "different-update"
    DIFFERENT_BITS = "different-bits"
    SKIPPED_STEP = "skipped-step"
