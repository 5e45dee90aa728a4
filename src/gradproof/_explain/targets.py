"""`target=`: one number for each row, from the model's output."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradproof._explain.inputs import Inputs
from gradproof._report import GradproofError
from gradproof._run import tree, user_code

_FORMS = 'target= takes a class, a list with one for each row, "all", or a function of the output'


class RowsError(GradproofError):
    """A result does not have one entry for each row."""


class Target:
    """Turns an output into scores of shape [rows, classes]. A function gives one class.

    Attributes:
        every: Each class is explained.
        last_position: The output had a dimension for positions.
    """

    def __init__(self, target: Any, inputs: Inputs, log_probability: bool) -> None:
        self._log_probability = log_probability
        self.function = target if callable(target) else None
        self.every = isinstance(target, str) and target == "all"
        self.last_position = False
        self._classes = None if target is None or self.function or self.every else _classes(target, inputs.rows)
        spoken = {inputs.spoken(name): name for name in inputs.tensors}
        side = "decoder_" if "kwargs['decoder_input_ids']" in spoken else ""
        self._mask = spoken.get(f"kwargs['{side}attention_mask']")

    def scores(self, output: Any, tensors: Mapping[str, Tensor], rows: int) -> Tensor:
        """Of an output for `rows` rows of the inputs `tensors`."""
        scores = self._raw(output, tensors, rows)
        if not self._log_probability or self.function is not None:
            return scores
        return scores.log_softmax(1) if scores.shape[1] > 1 else torch.nn.functional.logsigmoid(scores)

    def _raw(self, output: Any, tensors: Mapping[str, Tensor], rows: int) -> Tensor:
        if self.function is not None:
            scores = user_code.forward(self.function, (output,), {}, "target=")
            if not (isinstance(scores, Tensor) and scores.is_floating_point() and scores.numel() == rows):
                what = (
                    f"a {scores.dtype} tensor of shape {list(scores.shape)}"
                    if isinstance(scores, Tensor)
                    else type(scores).__name__
                )
                raise RowsError(f"target= must return a tensor with one float for each of the {rows} rows, not {what}.")
            return scores.reshape(rows, 1)
        named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        scores = next((t for _, t in tree.tensors(output if named is None else named) if t.is_floating_point()), None)
        if scores is None:
            raise GradproofError("The model returns no floating-point tensor, so there is nothing to explain.")
        if scores.numel() == rows and scores.shape[:1] in ((), (rows,)):
            return scores.reshape(rows, 1)
        if scores.shape[:1] != (rows,):
            raise RowsError(
                f"The inputs have {rows} rows along dim 0, and the output has the shape {list(scores.shape)}. Put the "
                "rows first in both, as with x[None] for a single one, or give target= a function of the output."
            )
        if scores.ndim == 2:
            return scores
        if scores.ndim > 3 or (named is None and not any(t.shape[:2] == scores.shape[:2] for t in tensors.values())):
            raise GradproofError(
                f"An output of shape [rows, {str(list(scores.shape[1:]))[1:]} does not tell which number to "
                "explain. Give "
                "target= a function of the output that returns one for each row."
            )
        self.last_position, mask = True, tensors.get(self._mask or "")
        if mask is None or mask.shape != scores.shape[:2]:
            return scores[:, -1]
        last = (mask != 0).long().cumsum(1).argmax(1)
        return scores[torch.arange(rows, device=scores.device), last.to(scores.device)]

    def classes(self, scores: Tensor, rows: Tensor) -> Tensor:
        """For the real scores of some rows, the classes to explain, in the shape [rows, classes]."""
        count = scores.shape[1]
        if self.every:
            if count > 1000:
                raise GradproofError(f'target="all" takes up to 1,000 classes, and the model has {count:,}. Name one.')
            return torch.arange(count).expand(len(rows), count)
        chosen = scores.argmax(1).cpu() if self._classes is None else self._classes[rows]
        if not -count <= int(chosen.min()) <= int(chosen.max()) < count:
            raise GradproofError(f"target= must be a class from 0 to {count - 1}, since the model has {count}.")
        return (chosen % count)[:, None]


def _classes(target: Any, rows: int) -> Tensor:
    try:
        classes = torch.as_tensor(target).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise GradproofError(f"{_FORMS}, not {target!r:.60}.") from error
    if classes.is_floating_point() or classes.dtype == torch.bool or classes.numel() not in (1, rows):
        raise GradproofError(f"{_FORMS}. The inputs have {rows} row{'s' * (rows > 1)}, and it is {target!r:.60}.")
    return classes.long().reshape(-1).expand(rows)
