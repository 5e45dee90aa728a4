"""`gradproof explain`."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import typer

import gradproof
from gradproof._cli import options, output, tables
from gradproof._overrides import announce
from gradproof._report import GradproofError, Report, ReportBuilder, closest
from gradproof._report.words import listing

_TEXTS_PER_CALL = 64
_LONGEST_CLASS_NUMBER = 17
"""In digits. More might not fit a tensor of int64."""


class _GivenText(NamedTuple):
    """A text to explain, with its line in the file if it comes from --data."""

    text: str
    line: int | None = None


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL)],
    text: Annotated[list[str] | None, typer.Option(help="A text for an hf: model. Repeat it for several.")] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="A CSV file of texts.")] = None,
    column: Annotated[str, typer.Option(metavar="NAME", help="Its column of texts.")] = "text",
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Its encoding, if that is not Unicode.")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="CLASS", help="A number, a label or all. By default the prediction.")
    ] = None,
    layer: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Attribute to these call sites.")] = None,
    tolerance: Annotated[float, typer.Option(metavar="SHARE", help="How closely the attributions must add up.")] = 0.01,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="Points in one forward.")] = None,
    log_probability: Annotated[bool, typer.Option("--log-probability", help="Explain that, not the logit.")] = False,
    device: options.Device = None,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Show which tokens or inputs a model's prediction comes from."""
    with output.clear_errors():
        output.require_writable(json, html)
        notes: list[str] = []
        _validate_sources(model, text or [], data)
        texts = _given_texts(text or [], data, column, encoding, notes)
        settings: dict[str, Any] = {
            "layers": layer or None,
            "tolerance": tolerance,
            "batch_size": batch_size,
            "log_probability": log_probability,
        }
        with output.working():
            announce(f"loading {model}")
            from gradproof._cli import models

            loaded = models.load(model, models.LoadSettings(device=device), needs_inputs=not texts, notes=notes)
            if texts:
                report, rows = _explain_texts(loaded.model, model.removeprefix("hf:"), texts, target, settings, notes)
            else:
                chosen = _parse_target(target, loaded.model, tokenizer=None)
                explanation = gradproof.explain(loaded.model, loaded.args, loaded.kwargs, target=chosen, **settings)
                report = explanation.report
                rows = explanation.to_dict()["rows"]
        output.finish(replace(report, title=f"explanation of {model}"), json, html, rows)


def _validate_sources(model: str, texts: list[str], data: str | None) -> None:
    if texts and data is not None:
        raise GradproofError("Give either --text or --data.")
    has_texts = bool(texts) or data is not None
    if model.startswith("hf:") != has_texts:
        raise GradproofError(
            'An hf: model needs --text "..." or --data FILE. Any other brings its own inputs, and takes neither.'
        )
    if not all(text.strip() for text in texts):
        raise GradproofError("--text is empty, so there is nothing to explain.")


def _given_texts(
    texts: list[str], data: str | None, column: str, encoding: str | None, notes: list[str]
) -> list[_GivenText]:
    if data is not None:
        return [_GivenText(cell.text, cell.line) for cell in tables.read_column(data, column, encoding, notes)]
    # Bytes of the command line that are not valid text arrive as lone surrogates, which a tokenizer refuses.
    return [_GivenText(text.encode(errors="replace").decode()) for text in texts]


def _parse_target(given: str | None, model: Any, tokenizer: Any) -> Any:
    """`--target` as `target=` takes it. A label wins over a number, and a number over a token."""
    if given is None or given == "all":
        return given
    predicts_tokens = tokenizer is not None and model.can_generate()
    classes = {} if predicts_tokens else _classes_by_label(model)
    if given.casefold() in classes:
        return classes[given.casefold()]
    if given.isdecimal() and len(given) <= _LONGEST_CLASS_NUMBER:
        return int(given)
    if predicts_tokens and (token := _single_token(given, tokenizer)) is not None:
        return token
    raise GradproofError(
        f"--target {given!r:.60} is not one class or one token of the model." + closest(given.casefold(), classes)
    )


def _classes_by_label(model: Any) -> dict[str, int]:
    labels = getattr(getattr(model, "config", None), "id2label", None) or {}
    return {str(label).casefold(): number for number, label in labels.items()}


def _single_token(word: str, tokenizer: Any) -> int | None:
    """The next word of a text has a space before it, and that is another token. So that one is tried first."""
    spellings = [word] if word.startswith(" ") else [f" {word}", word]
    for spelling in spellings:
        ids: list[int] = tokenizer.encode(spelling, add_special_tokens=False)
        if len(ids) == 1:
            return ids[0]
    return None


def _explain_texts(
    model: Any, name: str, texts: list[_GivenText], target: str | None, settings: dict[str, Any], notes: list[str]
) -> tuple[Report, list[dict[str, Any]]]:
    """One report for all texts, and their rows in the order in which they were given."""
    from gradproof._explain.result import Completeness, conclude
    from gradproof._sources import hf

    builder = ReportBuilder(notes=notes)
    tokenizer = hf.load_tokenizer(name, model)
    chosen = _parse_target(target, model, tokenizer)
    encoded = hf.text_inputs(model, tokenizer, [given.text for given in texts])
    if cut := [str(number) for number, text in enumerate(encoded) if text.was_cut]:
        builder.note(f"Cut to the model's length: row {listing(cut)}.")
    inputs = [text.inputs for text in encoded]
    rows: list[dict[str, Any]] = []
    for numbers in _batches_of_equal_length(inputs):
        kwargs = _stacked(inputs, numbers, model.device)
        explanation = gradproof.explain(model, (), kwargs, target=chosen, tokenizer=tokenizer, **settings)
        for row in explanation.to_dict()["rows"]:
            rows.append(_with_its_text(row, numbers[row["row"]], texts))
        for note in explanation.report.notes:
            builder.note(note)
    rows.sort(key=lambda row: row["row"])
    completeness = [Completeness(row["row"], row["delta"], row["reason"]) for row in rows]
    return conclude(completeness, settings["tolerance"], builder, name), rows


def _batches_of_equal_length(inputs: list[dict[str, list[int]]]) -> list[list[int]]:
    """The numbers of the texts that go together, so that no work is spent on padding."""
    by_length: dict[int, list[int]] = {}
    for number, keywords in enumerate(inputs):
        by_length.setdefault(len(keywords["input_ids"]), []).append(number)
    return [
        numbers[start : start + _TEXTS_PER_CALL]
        for numbers in by_length.values()
        for start in range(0, len(numbers), _TEXTS_PER_CALL)
    ]


def _stacked(inputs: list[dict[str, list[int]]], numbers: list[int], device: Any) -> dict[str, Any]:
    """The keyword arguments of these texts, as tensors with a row for each."""
    import torch

    return {key: torch.tensor([inputs[number][key] for number in numbers], device=device) for key in inputs[0]}


def _with_its_text(row: dict[str, Any], number: int, texts: list[_GivenText]) -> dict[str, Any]:
    """A row of one batch's explanation, under its `number` among all texts."""
    given = texts[number]
    row = row | {"row": number, "text": given.text}
    if given.line is not None:
        row["line"] = given.line
    return row
