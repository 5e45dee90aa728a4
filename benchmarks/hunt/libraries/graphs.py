"""Layers for graphs and sets."""

import torch

from benchmarks.hunt.subjects import integers, layers, normal, uniform

NODES, EDGES = 10, 30


def torch_geometric():
    from torch_geometric.nn import aggr, conv, dense, norm

    def groups():
        return torch.arange(NODES) // 4

    table = {
        "in_channels out_channels channels hidden_channels in_size": 8,
        "K num_layers num_relations kernel_size k heads groups num_groups": 2,
        "dim": 3,
        "alpha": 0.1,
        "nn local_nn": lambda: torch.nn.Linear(8, 8),
        "x x_0": normal(NODES, 8),
        "edge_index hyperedge_index": integers(NODES, 2, EDGES),
        "edge_attr": uniform(EDGES, 3),
        "edge_type": integers(2, EDGES),
        "pos normal": normal(NODES, 3),
        "adj": uniform(NODES, NODES),
        "q": 0.3,
    }
    return [
        *(each for part in (conv, dense, norm) for each in layers(part, table, "whole")),
        *layers(aggr, table | {"index": groups}, "whole", inputs=["x", "index"]),
    ]
