"""The memory behind a jagged tensor."""

from torch import Tensor


def jagged_values(tensor: Tensor) -> Tensor:
    """Its rows end to end. `values()` would need the subclass's own dispatch, which a recorder switches off."""
    values: Tensor = vars(tensor)["_values"]
    return values
