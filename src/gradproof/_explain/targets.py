"""`target=`: one number for each row, from the model's output."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradproof._explain.inputs import NamedInputs
from gradproof._report import GradproofError
from gradproof._report.words import counted
from gradproof._run import tree, user_code

_FORMS = 'target= takes a class, a list with one for each row, "all", or a function of the output'
_MOST_CLASSES = 1000


class RowsError(GradproofError):
    """A result does not have one entry for each row, or a row's entry depends on the others."""


class TargetScorer:
    """Turns an output into scores of shape [rows, classes], and says which of those classes to explain.

    Attributes:
        function: The user's function of the output, if the target is one. It gives a single class.
        all_classes: Each class is explained.
        reads_last_position: An output so far had a dimension for positions, as a language model's has.
        has_one_score: The model gives one number for each row, as a regression or a binary classifier does.
    """

    def __init__(self, target: Any, inputs: NamedInputs, log_probability: bool) -> None:
        self.function: Callable[[Any], Tensor] | None = None
        self.all_classes = isinstance(target, str) and target == "all"
        self.reads_last_position = False
        self.has_one_score = False
        self._log_probability = log_probability
        self._mask_name = _attention_mask_name(inputs)
        self._given_classes: Tensor | None = None
        if callable(target):
            self.function = target
        elif target is not None and not self.all_classes:
            self._given_classes = _class_of_each_row(target, inputs.rows)

    def scores(self, output: Any, tensors: Mapping[str, Tensor], rows: int) -> Tensor:
        """The scores in the `output` that the model gave for `rows` rows of the inputs `tensors`."""
        if self.function is not None:
            return _scores_by_function(self.function, output, rows)
        logits = self._logits(output, tensors, rows)
        if not self._log_probability:
            return logits
        if logits.shape[1] == 1:  # a binary classifier
            return torch.nn.functional.logsigmoid(logits)
        return logits.log_softmax(1)

    def classes(self, scores: Tensor, rows: Tensor) -> Tensor:
        """The classes to explain in the shape [rows, classes], given the scores at the input of the numbered rows."""
        count = scores.shape[1]
        self.has_one_score = count == 1
        if self.all_classes:
            if count > _MOST_CLASSES:
                raise GradproofError(
                    f'target="all" takes up to {_MOST_CLASSES:,} classes, and the model has {count:,}. Name one.'
                )
            return torch.arange(count).expand(len(rows), count)
        chosen = scores.argmax(1).cpu() if self._given_classes is None else self._given_classes[rows]
        if not -count <= int(chosen.min()) <= int(chosen.max()) < count:
            if self.has_one_score:
                raise GradproofError("The model gives one number for each row, and has no classes. Leave target= out.")
            raise GradproofError(f"target= must be a class from 0 to {count - 1}, since the model has {count}.")
        return (chosen % count)[:, None]

    def _logits(self, output: Any, tensors: Mapping[str, Tensor], rows: int) -> Tensor:
        named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        logits = _with_rows(_first_float(output if named is None else named), rows)
        if logits.ndim == 2:
            return logits
        # Three dimensions could as well be a convolution's [rows, channels, length]. So they count as positions and
        # classes only under the name "logits", or where an input has as many positions.
        has_positions = named is not None or any(tensor.shape[:2] == logits.shape[:2] for tensor in tensors.values())
        if logits.ndim > 3 or not has_positions:
            sizes = ", ".join(map(str, logits.shape[1:]))
            raise GradproofError(
                f"An output of shape [rows, {sizes}] does not tell which number to explain. Give target= a function "
                "of the output that returns one for each row."
            )
        self.reads_last_position = True
        return _at_last_position(logits, None if self._mask_name is None else tensors[self._mask_name])


def _attention_mask_name(inputs: NamedInputs) -> str | None:
    """The input that masks the positions of the output: the decoder's mask, if the model has a decoder."""
    by_keyword = {inputs.as_keyword(name): name for name in inputs.tensors}
    if "kwargs['decoder_input_ids']" in by_keyword:
        return by_keyword.get("kwargs['decoder_attention_mask']")
    return by_keyword.get("kwargs['attention_mask']")


def _class_of_each_row(target: Any, rows: int) -> Tensor:
    try:
        classes = torch.as_tensor(target).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise GradproofError(f"{_FORMS}, not {target!r:.60}.") from error
    if classes.is_floating_point() or classes.dtype == torch.bool or classes.numel() not in (1, rows):
        raise GradproofError(f"{_FORMS}. The inputs have {counted(rows, 'row')}, and it is {target!r:.60}.")
    return classes.long().reshape(-1).expand(rows)


def _scores_by_function(function: Callable[[Any], Tensor], output: Any, rows: int) -> Tensor:
    scores = user_code.forward(function, (output,), {}, "target=")
    if not isinstance(scores, Tensor):
        returned = type(scores).__name__
    elif not scores.is_floating_point() or scores.numel() != rows:
        returned = f"a {scores.dtype} tensor of shape {list(scores.shape)}"
    else:
        return scores.reshape(rows, 1)
    raise RowsError(f"target= must return a tensor with one float for each of the {rows} rows, not {returned}.")


def _first_float(output: Any) -> Tensor:
    for _, tensor in tree.tensors(output):
        if tensor.is_floating_point():
            return tensor
    raise GradproofError("The model returns no floating-point tensor, so there is nothing to explain.")


def _with_rows(logits: Tensor, rows: int) -> Tensor:
    """With the rows in dim 0 and at least one more dimension. A model may squeeze a lone row or class away."""
    if logits.numel() == rows and logits.shape[:1] in ((), (rows,)):
        return logits.reshape(rows, 1)
    if logits.shape[:1] != (rows,):
        raise RowsError(
            f"The inputs have {rows} rows along dim 0, and the output has the shape {list(logits.shape)}. Put the "
            "rows first in both, as with x[None] for a single one, or give target= a function of the output."
        )
    return logits


def _at_last_position(logits: Tensor, mask: Tensor | None) -> Tensor:
    """From [rows, positions, classes], each row's last position that is not masked."""
    if mask is None or mask.shape != logits.shape[:2]:
        return logits[:, -1]
    last = (mask != 0).long().cumsum(1).argmax(1)  # the count first reaches its maximum at the last real position
    return logits[torch.arange(len(logits), device=logits.device), last.to(logits.device)]
