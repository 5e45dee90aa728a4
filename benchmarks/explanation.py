"""`gp.explain` beside Captum's integrated gradients, one sentence at a time.

Run `python -m benchmarks.explanation`. The tools take turns on each sentence, with the same baseline and target.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import gradproof as gp
from benchmarks import aims

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

SENTENCES = [
    "Not bad at all.",
    "A complete waste of an evening.",
    "I loved every minute of it.",
    "The plot is thin, but the acting saves it.",
    "It never quite finds its feet.",
    "What a dull, lifeless sequel.",
    "The soup was cold and the waiter was rude.",
    "Surprisingly moving.",
    "I would not recommend this to anyone.",
    "A warm, funny and wise little film.",
    "The battery died after two days.",
    "Nothing about it works, and yet I could not look away.",
    "It is hardly a masterpiece.",
    "The best bread I have had in years.",
    "Too long by at least an hour.",
    "She gives the performance of her career.",
    "The room was clean, quiet and cheap.",
    "I expected more from this director.",
    "No one asked for this remake.",
    "The ending made up for a slow start.",
    "It does exactly what it promises.",
    "The jokes fall flat, one after another.",
    "Far from perfect, but full of heart.",
    "My order arrived late and broken.",
    "An honest look at a hard subject.",
    "I can't say that I hated it.",
    "The music is lovely, and the story is a mess.",
    "You will want to see it twice.",
    "Loud, crude and oddly boring.",
    "It was fine, I suppose.",
]


def main() -> None:
    from captum.attr import LayerIntegratedGradients
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(NAME).eval(),
        AutoTokenizer.from_pretrained(NAME),
    )
    method = LayerIntegratedGradients(lambda ids: model(ids).logits, model.distilbert.embeddings.word_embeddings)

    def captum(ids: Tensor, base: Tensor, target: int, change: float, until: float, steps: int) -> tuple[Tensor, int]:
        spent = 0
        while True:
            found = method.attribute(ids, base, target, n_steps=steps, internal_batch_size=100 if steps > 100 else None)
            spent, steps = spent + steps, 2 * steps
            if abs(float(found.sum()) - change) <= until * abs(change) or steps > 3200:
                return found, spent

    def ours(ids: Tensor, base: Tensor, target: int, change: float) -> tuple[Tensor, int]:
        result = gp.explain(model, ids, target=target)
        return next(iter(result.attributions.values())), result.evaluations

    tools: dict[str, Callable[..., tuple[Tensor, int]]] = {
        "gradproof": ours,
        "Captum, default 50 steps": partial(captum, until=float("inf"), steps=50),
        "Captum, doubling from 25": partial(captum, until=0.01, steps=25),
    }
    figures: dict[str, list[tuple[float, int, float]]] = {name: [] for name in tools}
    for sentence in [SENTENCES[0], *SENTENCES]:  # the first warms up
        ids = tokenizer(sentence, return_tensors="pt").input_ids
        base = torch.where(torch.isin(ids, torch.tensor(tokenizer.all_special_ids)), ids, tokenizer.pad_token_id)
        with torch.no_grad():
            real, start = model(torch.cat([ids, base])).logits
        target, change = int(real.argmax()), float((real - start)[real.argmax()])
        for name, tool in tools.items():
            began = time.perf_counter()
            found, count = tool(ids, base, target, change)
            figures[name].append((time.perf_counter() - began, count, abs(float(found.sum()) - change) / abs(change)))
    print(
        "| Tool | Time | Against gradproof | Evaluations, mean | Within 1% | Worst |\n| --- | --- | --- "
        "| --- | --- | --- |"
    )
    for name, (_, *rows) in figures.items():
        seconds, counts, deltas = zip(*rows, strict=True)
        ratio = sum(seconds) / sum(row[0] for row in figures["gradproof"][1:])
        within = f"{sum(delta <= 0.01 for delta in deltas)} of {len(rows)}"
        print(
            f"| {name} | {sum(seconds):.1f} s | {ratio:.2f} | {sum(counts) / len(rows):.0f} | {within} | "
            f"{max(deltas):.1%} |"
        )
        if name == "gradproof":
            aims.hold("The worst delta of an explanation", max(deltas), most=0.01)
        else:
            aims.hold(f"The time of explaining, against {name},", 1 / ratio, most=0.5 if "doubling" in name else 1)


if __name__ == "__main__":
    main()
