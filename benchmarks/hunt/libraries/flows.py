"""Normalising flows."""

from benchmarks.hunt.subjects import ROWS, layers, uniform


def nflows():
    from nflows import transforms

    table = {
        "features hidden_features num_channels": 4,
        "num_transforms num_householder": 2,
        "shape": [[4]],
        "inputs": [uniform(ROWS, 4), uniform(ROWS, 4, 4, 4)],
    }
    return layers(transforms, table)
