"""`gradproof explain`."""

from dataclasses import replace
from typing import Annotated, Any

import typer

import gradproof
from gradproof._cli import options, output, tables
from gradproof._overrides import announce
from gradproof._report import GradproofError, Report, ReportBuilder, closest
from gradproof._report.words import listing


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
        texts = _texts(model, text, data, column, encoding, notes)
        settings: dict[str, Any] = {
            "layers": layer or None,
            "tolerance": tolerance,
            "batch_size": batch_size,
            "log_probability": log_probability,
        }
        with output.working():
            announce(f"loading {model}")
            from gradproof._cli import models

            subject, args, kwargs = models.load(model, None, device, False, 0, inputs=not texts)
            if texts:
                report, rows = _explain_texts(subject, model.removeprefix("hf:"), texts, target, settings, notes)
            else:
                result = gradproof.explain(subject, args, kwargs, target=_target(target, subject, None), **settings)
                report, rows = result.report, result.to_dict()["rows"]
        output.finish(replace(report, title=f"explanation of {model}"), json, html, rows)


def _texts(
    model: str, text: list[str] | None, data: str | None, column: str, encoding: str | None, notes: list[str]
) -> list[tuple[int | None, str]]:
    """Each text, with its line in the file."""
    if text and data is not None:
        raise GradproofError("Give either --text or --data.")
    if model.startswith("hf:") != bool(text or data is not None):
        raise GradproofError(
            'An hf: model needs --text "..." or --data FILE. Any other brings its own inputs, and takes neither.'
        )
    if text and not all(each.strip() for each in text):
        raise GradproofError("--text is empty, so there is nothing to explain.")
    if data is not None:
        return list(tables.read_column(data, column, encoding, notes))
    return [(None, each.encode(errors="replace").decode()) for each in text or ()]


def _target(given: str | None, model: Any, tokenizer: Any) -> Any:
    if given is None or given == "all":
        return given
    generates = tokenizer is not None and model.can_generate()
    known = {} if generates else getattr(getattr(model, "config", None), "id2label", None) or {}
    labels = {str(label).casefold(): number for number, label in known.items()}
    if given.casefold() in labels or (given.isdecimal() and len(given) < 18):
        return labels[given.casefold()] if given.casefold() in labels else int(given)
    for spelling in [f" {given}"] * (not given.startswith(" ")) + [given] if generates else ():  # the next word
        if len(ids := tokenizer.encode(spelling, add_special_tokens=False)) == 1:
            return ids[0]
    raise GradproofError(
        f"--target {given!r:.60} is not one class or one token of the model." + closest(given.casefold(), labels)
    )


def _explain_texts(
    model: Any,
    name: str,
    texts: list[tuple[int | None, str]],
    target: str | None,
    settings: dict[str, Any],
    notes: list[str],
) -> tuple[Report, list[dict[str, Any]]]:
    """Texts of one length go together, so that no work is spent on padding."""
    import torch

    from gradproof._explain.result import conclude
    from gradproof._sources import hf

    tokenizer, builder = hf.load_tokenizer(name), ReportBuilder(notes=notes)
    chosen, encoded = _target(target, model, tokenizer), hf.text_inputs(model, tokenizer, [text for _, text in texts])
    groups: dict[int, list[int]] = {}
    for number, (inputs, _) in enumerate(encoded):
        groups.setdefault(len(inputs["input_ids"]), []).append(number)
    if cut := [str(number) for number, (_, too_long) in enumerate(encoded) if too_long]:
        builder.note(f"Cut to the model's length: row {listing(cut)}.")
    rows: list[dict[str, Any]] = []
    for numbers in [group[start : start + 64] for group in groups.values() for start in range(0, len(group), 64)]:
        kwargs = {
            key: torch.tensor([encoded[n][0][key] for n in numbers], device=model.device) for key in encoded[0][0]
        }
        result = gradproof.explain(model, (), kwargs, target=chosen, tokenizer=tokenizer, **settings)
        for row in result.to_dict()["rows"]:
            line, text = texts[numbers[row["row"]]]
            rows.append(row | {"row": numbers[row["row"]], "text": text} | ({} if line is None else {"line": line}))
        for note in result.report.notes:
            builder.note(note)
    rows.sort(key=lambda row: row["row"])
    return conclude(
        [(row["row"], row["delta"], row["reason"]) for row in rows], settings["tolerance"], builder, name
    ), rows
