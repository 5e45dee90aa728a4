"""`explain`: validates the call, guards the model, and integrates row by row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradproof._explain.baselines import default_baselines, given_baselines
from gradproof._explain.batching import find_batching
from gradproof._explain.columns import ColumnNames, given_columns, without_frames
from gradproof._explain.eval_mode import FunctionAsModule, eval_mode
from gradproof._explain.inputs import NamedInputs
from gradproof._explain.labels import find_labels
from gradproof._explain.path import IntegrationPath
from gradproof._explain.result import Completeness, Explanation, conclude
from gradproof._explain.rows import IntegratedRows, integrate_rows
from gradproof._explain.runner import LayerRunner
from gradproof._explain.targets import TargetScorer
from gradproof._report import GradproofError, Item, Part, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import arguments
from gradproof._run.interrupts import interruptible
from gradproof._run.keywords import with_keyword_hints


@with_keyword_hints
@interruptible
def explain(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    layers: str | nn.Module | Iterable[str | nn.Module] | None = None,
    target: int | Sequence[int] | Tensor | Literal["all"] | Callable[[Any], Tensor] | None = None,
    baselines: Any = None,
    tolerance: float = 0.01,
    batch_size: int | None = None,
    tokenizer: Any = None,
    log_probability: bool = False,
    columns: Iterable[str] | Mapping[str, Iterable[str]] | None = None,
) -> Explanation:
    """Attribute a prediction to the inputs with integrated gradients (Sundararajan, Taly and Yan, 2017).

    A module that is called twice, such as a shared embedding, gets an attribution for each call. The integral is
    refined until the attributions of each row add up; they are never rescaled.

    Args:
        model: A module or a function. A module runs in eval mode, and gets its own mode back.
        args: A tuple of arguments, or a lone tensor, with the rows in dim 0. They may be a whole data set.
        kwargs: Keyword arguments.
        layers: The modules, or globs of call sites, whose outputs get the attributions. By default the float inputs
            and the embeddings that integer inputs feed.
        target: A class, one for each row, "all", or a function from the output to one number for each row. By
            default each row's predicted class.
        baselines: Mirrors `args`, or is a dict by the arguments' names. By default zeros, or padding tokens with
            the special tokens kept. Masks and positions keep their values.
        tolerance: The largest `delta` that counts as converged.
        batch_size: Points in one forward. It halves by itself when the memory runs out.
        tokenizer: Tells the special tokens, and the text to show. By default the one saved with a Hugging Face model.
        log_probability: Explain a class's log-probability, and not its logit.
        columns: Names for the columns of an input of shape [rows, columns], or a dict of them by the arguments'
            names. A data frame among the arguments brings its own.

    Raises:
        GradproofError: An argument is wrong, the model raises, or the layers are in series.

    Example:
        For a linear function, each attribution is the input times its weight.

        >>> import torch
        >>> import gradproof as gp
        >>> explanation = gp.explain(lambda x: 2 * x[:, 0] - 3 * x[:, 1], torch.tensor([[1.0, 2.0]]))
        >>> explanation.attributions["args[0]"].round(decimals=3)
        tensor([[ 2., -6.]])
    """
    __tracebackhide__ = True
    function = arguments.function(model)
    _validate(tolerance, batch_size)
    module = function if isinstance(function, nn.Module) else FunctionAsModule(function)
    builder = ReportBuilder()
    with torch.inference_mode(False), eval_mode(module, builder):
        args, kwargs, column_names = without_frames(args, kwargs, module)
        inputs = NamedInputs(function, *arguments.inputs(args, kwargs))
        column_names |= given_columns(inputs, columns)
        given = given_baselines(inputs, baselines)
        runner = LayerRunner(module, inputs, TargetScorer(target, inputs, bool(log_probability)), layers)
        batching = find_batching(runner, lambda lookups: default_baselines(inputs, lookups, module, tokenizer) | given)
        path = IntegrationPath(runner, batching, batch_size)
        integrated = integrate_rows(path, tolerance)
    _add_notes(path, builder)
    title = f"explanation of {arguments.title(function)}"
    return _explanation(integrated, path, tokenizer, column_names, tolerance, builder, title)


def _validate(tolerance: object, batch_size: object) -> None:
    if not isinstance(tolerance, int | float) or not 0 < tolerance < 1:
        raise GradproofError(f"tolerance must be a share between 0 and 1, such as 0.01, not {tolerance!r:.40}.")
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise GradproofError(f"batch_size must be a whole number from 1, not {batch_size!r:.40}.")


def _add_notes(path: IntegrationPath, builder: ReportBuilder) -> None:
    """What was decided on the user's behalf."""
    if path.batch_size < path.first_batch_size:
        builder.note(f"The memory ran out, so the batch was halved to {path.batch_size}.")
    if path.runner.target.reads_last_position:
        builder.note("The output was read as [rows, positions, classes], at the last position that is not masked.")
    inputs = path.runner.inputs
    held = [name for name in inputs.tensors if name not in path.batching.baselines and not inputs.is_mask(name)]
    if held:
        builder.note(f"Held at their values, so without attributions: {listing(held)}.")
        builder.coverage.skip([Item(Part.ARGUMENT, name) for name in held], "It was held at its value.")


def _explanation(
    integrated: IntegratedRows,
    path: IntegrationPath,
    tokenizer: Any,
    column_names: ColumnNames,
    tolerance: float,
    builder: ReportBuilder,
    title: str,
) -> Explanation:
    """Stack the results of all rows and classes into tensors."""
    results, leading = integrated.results, integrated.leading_shape
    attributions = _without_idle_tables(integrated.attributions(), path.runner)
    per_token = _per_token(attributions, path.sites, len(leading))
    token_shapes = {name: scores.shape[len(leading) :] for name, scores in per_token.items()}
    labels = find_labels(path.runner, path.sites, token_shapes, tokenizer, column_names)
    completeness = [Completeness(result.row, result.delta, result.reason) for result in results]
    reason = next(filter(None, (result.reason for result in results)), None)

    def stacked(values: Iterable[float], dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.tensor(list(values), dtype=dtype).view(leading)

    return Explanation(
        attributions=attributions,
        per_token=per_token,
        delta=stacked(result.delta for result in results),
        converged=reason is None,
        reason=reason,
        evaluations=sum(result.evaluations for result in results),
        value=stacked(result.value for result in results),
        baseline_value=stacked(result.baseline_value for result in results),
        target=stacked((result.target for result in results), torch.int64),
        report=conclude(completeness, tolerance, builder, title),
        _completeness=completeness,
        _labels=labels,
    )


def _without_idle_tables(attributions: dict[str, Tensor], runner: LayerRunner) -> dict[str, Tensor]:
    """Leave out an embedding that only the padding steers, such as one of positions, where that has no effect."""
    if runner.has_named_layers:
        return attributions
    kept = dict(attributions)
    for name, lookup in runner.lookups.items():
        is_idle = not lookup.inputs and name in kept and not kept[name].any()
        if is_idle and len(kept) > 1:
            del kept[name]
    return kept


def _per_token(attributions: dict[str, Tensor], sites: Mapping[str, str], leading_dims: int) -> dict[str, Tensor]:
    """The last dimension of a site's output holds one token's vector. That of an input holds separate columns."""
    return {
        name: tensor.sum(-1) if name in sites and tensor.ndim > leading_dims else tensor
        for name, tensor in attributions.items()
    }
