"""The gradient check's account: what it ought to verify, what a run that held has verified, and its claim."""

import math
from collections.abc import Iterable

from torch import Tensor, nn

from gradproof._gradients.checked import CheckedRun
from gradproof._report import Coverage, Item, Part, Phase
from gradproof._report.words import counted
from gradproof._run.subject import Subject
from gradproof._shadow.recording import upstream
from gradproof._shadow.tape import Node

_ALLOWED = "allow= accepts a surrogate gradient there."


def of_tensor(subject: Subject, tensor: Tensor, phase: Phase = "backward") -> Item:
    """The gradient of a tensor, or in the "forward" its forward-mode tangent. A captured one counts as an argument."""
    return Item(Part.WEIGHT if isinstance(tensor, nn.Parameter) else Part.ARGUMENT, subject.name(tensor), phase)


def of_output(name: str) -> Item:
    """The backward from an output."""
    return Item(Part.OUTPUT, name, "backward")


def of_site(site: str) -> Item:
    """The backward through a call site."""
    return Item(Part.SITE, site, "backward")


def sites_around(subject: Subject, nodes: Iterable[Node]) -> list[Item]:
    """The call sites in which these nodes were made, and those around them. A part does not stand for the root."""
    sites = dict.fromkeys(site for node in nodes for site in node.place.stack)
    return [of_site(site) for site in sites if site or not subject.root]


def expect_gradients(subject: Subject, coverage: Coverage) -> None:
    """List the tensors that are known so far. Those of a module are known before it has run."""
    coverage.expect(of_tensor(subject, tensor) for tensor in subject.leaves)


def expect(subject: Subject, coverage: Coverage) -> None:
    """List the outputs, tensors and call sites of the last run."""
    coverage.expect(map(of_output, subject.output_names))
    expect_gradients(subject, coverage)
    coverage.expect(of_site(row["site"]) for row in subject.sites.called if row["site"] or not subject.root)


def tick_off(subject: Subject, checked: CheckedRun, coverage: Coverage) -> None:
    """Verify what a gradient really went through. Zeros prove nothing, so what got only those is left open."""
    recording = checked.recording
    outputs = zip(subject.output_names, recording.outputs, strict=True)
    filled = [name for name, output in outputs if math.prod(output.value.ref.shape)]
    coverage.verify(map(of_output, filled), checked.resolution)

    idle = set(checked.idle_nodes)
    busy = [node for node in recording.tape.nodes if node.grad_outputs and node not in idle]
    coverage.verify(sites_around(subject, busy), checked.resolution)
    coverage.exclude(map(of_site, checked.waivers.allowed_sites), _ALLOWED)

    resolutions = _inherited_resolutions(checked)
    for leaf in checked.with_gradient:
        coverage.verify([of_tensor(subject, leaf.tensor)], resolutions.get(leaf.node, checked.resolution))
    for node, resolution in checked.coarser.items():
        if not node.leaf:
            coverage.verify(sites_around(subject, [node]), resolution)


def _inherited_resolutions(checked: CheckedRun) -> dict[Node, float]:
    """A gradient is known only as well as the coarsest kernel that it has come through."""
    by_resolution: dict[float, list[Node]] = {}
    for node, resolution in checked.coarser.items():
        by_resolution.setdefault(max(resolution, checked.resolution), []).append(node)
    inherited: dict[Node, float] = {}
    for resolution, nodes in sorted(by_resolution.items()):
        behind = upstream(edge for node in nodes for edge in node.inputs)
        inherited |= dict.fromkeys([*nodes, *behind], resolution)
    return inherited


def coarsen(coverage: Coverage, resolution: float) -> None:
    """A further derivative held, less finely perhaps. All that is verified now stands for that one too."""
    coverage.verify(coverage.verified(phase="backward"), resolution)


def claim(coverage: Coverage, order: int) -> str:
    """What a pass says."""
    backward, forward = (_count_of_tensors(coverage, phase) for phase in ("backward", "forward"))
    if not backward:
        return "The gradient is zero, and finite differences agree"
    what = "first and second derivatives" if order == 2 else "gradients"
    text = f"The {what} of {counted(backward, 'tensor')} match finite differences"
    if not forward:
        return text
    return f"{text} in both modes" if forward >= backward else f"{text}, {forward} of them in forward mode too"


def _count_of_tensors(coverage: Coverage, phase: Phase) -> int:
    return len(coverage.verified(Part.WEIGHT, phase) + coverage.verified(Part.ARGUMENT, phase))
