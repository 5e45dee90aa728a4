"""Notes on the tensors and paths that a passing gradient check says nothing about."""

import torch
from torch import nn

from gradproof._gradients.waivers import describe_place
from gradproof._numerics import measures
from gradproof._report import ReportBuilder
from gradproof._report.words import listing
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording


def note(subject: Subject, recording: Recording, builder: ReportBuilder) -> None:
    """Add the notes."""
    sampled = _note_random_draws(recording, builder)
    if subject.first_order is None:  # a second derivative is often zero, as for anything linear
        _note_unused(recording, sampled, builder)
        _note_zero_gradients(recording, sampled, builder)
    if not subject.root:  # a part that `include=` picked knows the names of the whole model's tensors
        _note_unregistered(subject, recording, builder)
        _note_frozen(subject, builder)
    sparse = [name for name, tensor in subject.named() if tensor.requires_grad and tensor.layout != torch.strided]
    if sparse:
        builder.note(f"Sparse inputs are held constant, so not checked: {listing(sparse)}.")
    if subject.left_out:
        builder.note(f"Left out because they require no gradient: {listing(subject.left_out)}.")


def _note_random_draws(recording: Recording, builder: ReportBuilder) -> set[str]:
    """Say where a random draw stops a gradient, which is right for a policy and wrong for a VAE.

    Returns the names of the leaves that feed one. This note explains them, so the later ones leave them out.
    """
    names_by_place: dict[str, list[str]] = {}
    for sample in recording.tape.samples:
        leaves = recording.feeding([sample.mark.ref.buffer], sample.mark.position)
        names_by_place.setdefault(describe_place(sample.place), []).extend(leaf.name for leaf in leaves)
    names = list(dict.fromkeys(name for at_place in names_by_place.values() for name in at_place))
    if names:
        builder.note(
            f"The random draw {listing(list(names_by_place))} depends on {listing(names)}, and no gradient flows "
            "through it. If one should, as in a VAE, use rsample() or mean + std * torch.randn_like(mean)."
        )
    return set(names)


def _note_unused(recording: Recording, sampled: set[str], builder: ReportBuilder) -> None:
    unused = [leaf.name for leaf in recording.leaves if leaf.gradient is None and leaf.name not in sampled]
    if unused:
        builder.note(f"No gradient reaches {listing(unused)}, and the outputs do not depend on {_pronoun(unused)}.")


def _note_zero_gradients(recording: Recording, sampled: set[str], builder: ReportBuilder) -> None:
    zero = [
        leaf.name
        for leaf, gradient in zip(recording.leaves, recording.native.gradients, strict=True)
        if gradient is not None and gradient.numel() and not measures.norm(gradient)
    ]
    if len(zero) == len(recording.leaves):  # the formula check has a note for that
        return
    unexplained = [name for name in zero if name not in sampled]
    if unexplained:
        builder.note(f"The gradient of {listing(unexplained)} is exactly zero at these inputs, and rightly so.")


def _note_unregistered(subject: Subject, recording: Recording, builder: ReportBuilder) -> None:
    """Say if a module uses parameters that it does not list."""
    if not isinstance(subject.function, nn.Module):
        return
    listed = {id(parameter) for parameter in subject.function.parameters()}
    listed |= {id(tensor) for _, tensor in subject.arguments}
    used = [leaf for leaf in recording.leaves if isinstance(leaf.tensor, nn.Parameter) and leaf.gradient is not None]
    unregistered = [leaf.name for leaf in used if id(leaf.tensor) not in listed]
    if unregistered:
        builder.note(
            f"The model uses {listing(unregistered)}, which its parameters() and state_dict() leave out, so an "
            f"optimizer would miss {_pronoun(unregistered)}. Keep layers in an nn.ModuleList, not in a plain list."
        )


def _note_frozen(subject: Subject, builder: ReportBuilder) -> None:
    frozen = [name for name, tensor in subject.named() if isinstance(tensor, nn.Parameter) and not tensor.requires_grad]
    if frozen:
        builder.note(f"Frozen, so not checked: {listing(frozen)}.")


def _pronoun(names: list[str]) -> str:
    return "it" if len(names) == 1 else "them"
