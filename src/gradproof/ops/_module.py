"""The embedding bag as a module."""

import torch
from torch import Tensor, nn

from gradproof._report import GradproofError
from gradproof.ops import _checks
from gradproof.ops._bag import embedding_bag


class EmbeddingBag(nn.Module):
    """A table for `embedding_bag`. Its state dict is that of `nn.EmbeddingBag`.

    Attributes:
        weight: The table, drawn from a standard normal distribution. The row at `padding_idx` is zero.

    Example:
        >>> import torch
        >>> import gradproof as gp
        >>> bags = gp.ops.EmbeddingBag(10, 4, combiner="mean", padding_idx=0)
        >>> result = bags(torch.tensor([[1, 2, 3], [7, 0, 0]]))
        >>> result.shape
        torch.Size([2, 4])
        >>> torch.equal(result[1], bags.weight[7])  # the padding does not count
        True
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        combiner: str = "sum",
        padding_idx: int | None = None,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not all(isinstance(size, int) and size >= 0 for size in (num_embeddings, embedding_dim)):
            raise GradproofError(
                f"A table's sizes must be whole numbers, not {num_embeddings!r} and {embedding_dim!r}."
            )
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.combiner = combiner
        self.sparse = sparse
        self.padding_idx = _checks.check_options(combiner, padding_idx, num_embeddings)
        self.weight = nn.Parameter(torch.empty(num_embeddings, embedding_dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the table again."""
        with torch.no_grad():
            self.weight.normal_()
            if self.padding_idx is not None:
                self.weight[self.padding_idx] = 0

    def forward(self, indices: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """One row for each bag. The arguments are those of `embedding_bag`."""
        return embedding_bag(
            indices,
            self.weight,
            offsets,
            weights=weights,
            combiner=self.combiner,
            padding_idx=self.padding_idx,
            sparse=self.sparse,
        )

    def extra_repr(self) -> str:
        text = f"{self.num_embeddings}, {self.embedding_dim}, combiner={self.combiner!r}"
        if self.padding_idx is not None:
            text += f", padding_idx={self.padding_idx}"
        if self.sparse:
            text += ", sparse=True"
        return text
