"""The evidence that findings take from the tape."""

from typing import Any

from gradproof._shadow.tape import Node


def node_evidence(nodes: list[Node]) -> dict[str, Any]:
    """What every finding about a node says of it."""
    sites = list(dict.fromkeys(node.place.site for node in nodes))
    line = nodes[0].place.line
    return {"node": nodes[0].name, "sites": sites, "called_at": str(line) if line else None}
