"""Losses and differentiable metrics."""

import torch

from benchmarks.hunt.subjects import ROWS, functions, integers, layers, normal, uniform, without_downloads


def torchmetrics():
    from torchmetrics.functional import audio, image, pairwise, regression

    def pairs(*shapes):
        return {"preds target img x p q": [uniform(*shape) for shape in shapes]}

    found = [
        *functions(regression, pairs((24,), (24, 4))),
        *functions(image, pairs((ROWS, 3, 24, 24), (ROWS, 1, 48, 48))),
        *functions(audio, pairs((ROWS, 2, 600))),
        *functions(pairwise, pairs((6, 8))),
    ]
    return without_downloads(found, "arniqa deep_image_structure_and_texture_similarity")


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


def lightly():
    from lightly import loss
    from lightly.models import modules

    views = "x x0 x1 out0 out1 z_a z_b z0 z1 z anchors targets online target predictions features embeddings"
    table = {views: normal(12, 16), "input_dim hidden_dim output_dim bottleneck_dim": 16, "prototypes": normal(5, 16)}
    return [*layers(loss, table, "whole"), *layers(modules, table | {"x": normal(ROWS, 16)})]


def piq():
    import piq

    table = {"x y": [uniform(2, 3, 32, 32), uniform(1, 3, 168, 168)]}
    found = layers(piq, table, "whole")
    return without_downloads(found, "ContentLoss StyleLoss LPIPS DISTS PieAPP CLIPIQA BRISQUELoss")


def auraloss():
    from auraloss import freq, time

    table = {"input target x y": normal(2, 1, 2400), "sample_rate": 16000}
    return [*layers(time, table, "whole"), *layers(freq, table, "whole")]


def entmax():
    import entmax

    table = {"X": normal(ROWS, 12), "target": integers(12, ROWS)}
    return [*layers(entmax, table, "whole"), *functions(entmax, table)]
