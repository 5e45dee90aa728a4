"""`explain`: validates the call, guards the model, and integrates row by row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradproof._explain.inputs import Inputs, default_baselines
from gradproof._explain.names import Names
from gradproof._explain.path import Path
from gradproof._explain.result import Explanation, conclude
from gradproof._explain.rows import Row, integrate
from gradproof._explain.runner import Runner
from gradproof._explain.subject import Function, undisturbed
from gradproof._explain.targets import Target
from gradproof._overrides import announce
from gradproof._report import GradproofError, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import arguments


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

    Raises:
        GradproofError: An argument is wrong, the model raises, or the layers are in series.
    """
    __tracebackhide__ = True
    function = arguments.function(model)
    if not isinstance(tolerance, int | float) or not 0 < tolerance < 1:
        raise GradproofError(f"tolerance must be a share between 0 and 1, such as 0.01, not {tolerance!r:.40}.")
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise GradproofError(f"batch_size must be a whole number from 1, not {batch_size!r:.40}.")
    module, builder = function if isinstance(function, nn.Module) else Function(function), ReportBuilder()
    with torch.inference_mode(False), undisturbed(module, builder):
        inputs = Inputs(function, *arguments.inputs(args, kwargs))
        given, runner = (
            inputs.given_baselines(baselines),
            Runner(module, inputs, Target(target, inputs, bool(log_probability)), layers),
        )
        path = Path(runner, lambda: default_baselines(inputs, runner.lookups, module, tokenizer) | given, batch_size)
        size, rows, shapes = path.size, list[list[Row]](), dict[str, torch.Size]()
        while len(rows) < inputs.rows:
            announce(f"explaining row {len(rows) + 1} of {inputs.rows}")
            ends = path.ends(len(rows))
            if shapes and shapes != {name: tensor[0].shape for name, tensor in ends.real.items()}:
                raise GradproofError(
                    "The layers' outputs have another shape for later rows. Explain one row at a time."
                )
            shapes = {name: tensor[0].shape for name, tensor in ends.real.items()}
            classes = runner.target.classes(ends.real_scores, ends.rows)
            rows += map(list, zip(*(integrate(path, ends, column, tolerance) for column in classes.T), strict=True))
    if path.size < size:
        builder.note(f"The memory ran out, so the batch was halved to {path.size}.")
    if runner.target.last_position:
        builder.note("The output was read as [rows, positions, classes], at the last position that is not masked.")
    held = [name for name in inputs.tensors if name not in path.baselines and "mask" not in inputs.spoken(name)]
    if held:
        builder.note(f"Held at their values, so without attributions: {listing(held)}.")
    flat = [row for classes in rows for row in classes]
    lead = (len(rows), len(rows[0])) if runner.target.every else (len(rows),)
    parts = torch.stack([row.attributions for row in flat]).split([shape.numel() for shape in shapes.values()], 1)
    attributions = {
        name: part.reshape(*lead, *shapes[name]).to(ends.real[name].device)
        for name, part in zip(shapes, parts, strict=True)
    }
    for name, lookup in runner.lookups.items() if layers is None else ():
        if not lookup.inputs and name in attributions and not attributions[name].any() and len(attributions) > 1:
            del attributions[name]  # a table that only the padding steers, to no effect
    per_token = {
        name: each.sum(-1) if name in path.sites and shapes[name] else each for name, each in attributions.items()
    }
    figures = {
        key: torch.tensor([getattr(row, key) for row in flat], dtype=torch.float64).view(lead)
        for key in ("delta", "value", "baseline_value")
    }
    reason = next((row.reason for row in flat if row.reason), None)
    names = Names(runner, path, {name: each.shape[len(lead) :] for name, each in per_token.items()}, tokenizer)
    return Explanation(
        attributions=attributions,
        per_token=per_token,
        converged=reason is None,
        reason=reason,
        evaluations=sum(row.evaluations for row in flat),
        target=torch.tensor([row.target for row in flat]).view(lead),
        report=conclude(
            [(n, row.delta, row.reason) for n, each in enumerate(rows) for row in each],
            tolerance,
            builder,
            f"explanation of {arguments.title(function)}",
        ),
        _reasons=[row.reason for row in flat],
        _tokens=names.tokens,
        _label=names.label,
        **figures,
    )
