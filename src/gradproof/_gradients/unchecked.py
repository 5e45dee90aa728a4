"""Notes on the tensors and paths that a passing gradient check says nothing about."""

import torch

from gradproof._gradients.waivers import at
from gradproof._numerics import measures
from gradproof._report import ReportBuilder
from gradproof._report.words import listing
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording


def note(subject: Subject, recording: Recording, builder: ReportBuilder) -> None:
    """Add the notes."""
    sampled = _note_samples(recording, builder)
    unused = [leaf.name for leaf in recording.leaves if leaf.gradient is None and leaf.name not in sampled]
    if unused and subject.first_order is None:
        builder.note(f"No gradient reaches {listing(unused)}, and the outputs do not depend on {_them(unused)}.")
    pairs = zip(recording.leaves, recording.native.gradients, strict=True)
    dead = [leaf.name for leaf, grad in pairs if grad is not None and grad.numel() and not measures.norm(grad)]
    dead = [name for name in dead if name not in sampled] if len(dead) < len(recording.leaves) else []
    if dead and subject.first_order is None:
        builder.note(f"The gradient of {listing(dead)} is exactly zero at these inputs, and rightly so.")
    if isinstance(subject.function, torch.nn.Module) and not subject.root:
        given = {id(tensor) for tensor in [*subject.function.parameters(), *(t for _, t in subject.arguments)]}
        weights = [leaf for leaf in recording.leaves if isinstance(leaf.tensor, torch.nn.Parameter)]
        if strays := [leaf.name for leaf in weights if id(leaf.tensor) not in given and leaf.gradient is not None]:
            builder.note(
                f"The model uses {listing(strays)}, which its parameters() and state_dict() leave out, so an "
                f"optimizer would miss {_them(strays)}. Keep layers in an nn.ModuleList, not in a plain list."
            )
    frozen = [n for n, t in subject.named() if isinstance(t, torch.nn.Parameter) and not t.requires_grad]
    if frozen and not subject.root:
        builder.note(f"Frozen, so not checked: {listing(frozen)}.")
    sparse = [name for name, tensor in subject.named() if tensor.requires_grad and tensor.layout != torch.strided]
    if sparse:
        builder.note(f"Sparse inputs are held constant, so not checked: {listing(sparse)}.")
    if subject.left_out:
        builder.note(f"Left out because they require no gradient: {listing(subject.left_out)}.")


def _note_samples(recording: Recording, builder: ReportBuilder) -> set[str]:
    """Say where a random draw stops a gradient, which is right for a policy and wrong for a VAE. Returns whose."""
    places: dict[str, dict[str, None]] = {}
    for sample in recording.tape.samples:
        leaves = recording.feeding([sample.mark.ref.buffer], sample.mark.position)
        places.setdefault(at(sample.place), {}).update(dict.fromkeys(leaf.name for leaf in leaves))
    names = list(dict.fromkeys(name for found in places.values() for name in found))
    if names:
        builder.note(
            f"The random draw {listing(list(places))} depends on {listing(names)}, and no gradient flows through it. "
            "If one should, as in a VAE, use rsample() or mean + std * torch.randn_like(mean)."
        )
    return set(names)


def _them(names: list[str]) -> str:
    return "it" if len(names) == 1 else "them"
