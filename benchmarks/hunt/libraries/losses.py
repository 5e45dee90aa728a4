"""Losses and differentiable metrics."""

import torch

from benchmarks.hunt.subjects import ROWS, functions, layers, normal, uniform


def torchmetrics():
    from torchmetrics.functional import audio, image, pairwise, regression

    def pairs(*shapes):
        return {"preds target img x p q": [uniform(*shape) for shape in shapes]}

    return [
        *functions(regression, pairs((24,), (24, 4))),
        *functions(image, pairs((ROWS, 3, 24, 24), (ROWS, 1, 48, 48))),
        *functions(audio, pairs((ROWS, 2, 600))),
        *functions(pairwise, pairs((6, 8))),
    ]


def pytorch_metric_learning():
    from pytorch_metric_learning import distances, losses, regularizers

    table = {
        "num_classes": 4,
        "embedding_size descriptors_dim": 8,
        "pos_margin neg_margin": 0.2,
        "m": 0.5,
        "embeddings query_emb weights": normal(12, 8),
        "labels": lambda: torch.arange(12) % 4,
    }
    return [
        *layers(losses, table, "whole", inputs=["embeddings", "labels"]),
        *(each for part in (distances, regularizers) for each in layers(part, table, "whole")),
    ]
