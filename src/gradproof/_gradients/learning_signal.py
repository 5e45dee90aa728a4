"""Weights that will not learn, although every gradient is right: no optimizer sees them, or a draw stops them."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn

from gradproof import _torch
from gradproof._gradients import nodes
from gradproof._gradients.checked import CheckedRun
from gradproof._gradients.waivers import describe_place
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import listing
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.tape import Buffer, Escape, Load, Node, Op

_DISCRETE_DRAWS = ("bernoulli", "binomial", "multinomial", "poisson")


def check_registered(
    subject: Subject, checked: CheckedRun, optimizers: Sequence[torch.optim.Optimizer], builder: ReportBuilder
) -> None:
    """Report parameters that a module uses and does not list. It is certain only if the `optimizers` lack them too."""
    if not isinstance(subject.function, nn.Module) or subject.root:
        return
    if stray := _unlisted_leaves(subject, subject.function, checked):
        _report_unlisted(stray, optimizers, builder)
    makers = [node for node in checked.recording.tape.new_parameters if not checked.waivers.allows(node.place)]
    if makers and optimizers:
        builder.findings.append(_made_in_forward(makers))
    elif makers:
        builder.warn(_made_in_forward(makers))


def _unlisted_leaves(subject: Subject, model: nn.Module, checked: CheckedRun) -> list[Leaf]:
    """The parameters and tensor attributes that get a gradient, and that no `parameters()` and no argument lists."""
    listed = {id(tensor) for _, tensor in subject.arguments}
    for module in [model, *(passed for _, passed in subject.passed_modules)]:
        listed.update(map(id, module.parameters()))
    held = _held_by_modules(subject)
    used = [leaf for leaf in checked.recording.leaves if leaf.gradient is not None and id(leaf.tensor) not in listed]
    return [leaf for leaf in used if isinstance(leaf.tensor, nn.Parameter) or id(leaf.tensor) in held]


def _report_unlisted(stray: list[Leaf], optimizers: Sequence[torch.optim.Optimizer], builder: ReportBuilder) -> None:
    stepped = {id(tensor) for each in optimizers for group in each.param_groups for tensor in group["params"]}
    never_stepped = [leaf for leaf in stray if id(leaf.tensor) not in stepped]
    if not optimizers:
        builder.warn(_unregistered(stray, "an optimizer would miss"))
    elif never_stepped:
        builder.findings.append(_unregistered(never_stepped, "the optimizer never steps"))
    else:
        builder.warn(_unregistered(stray, "a checkpoint would miss"))


def _held_by_modules(subject: Subject) -> set[int]:
    """Plain tensor attributes, which is also what `nn.Parameter(...).to(device)` gives."""
    modules = subject.sites.modules().values()
    return {id(value) for module in modules for value in _torch.plain_attributes(module).values()}


def _made_in_forward(users: list[Node]) -> Finding:
    return Finding(
        kind=Kind.NEVER_STEPPED,
        message="The forward makes a new layer or parameter here, which no optimizer that was built before can hold, "
        "so it never learns. Make it in __init__.",
        site=users[0].place.site,
        phase="update",
        source=nodes.as_source(users[0].place.line),
    )


def _unregistered(leaves: list[Leaf], consequence: str) -> Finding:
    names = [leaf.name for leaf in leaves]
    pronoun = "it" if len(names) == 1 else "them"
    return Finding(
        kind=Kind.NEVER_STEPPED,
        message=f"The model uses {listing(names)}, which its parameters() and state_dict() leave out, so {consequence} "
        f"{pronoun}. Keep layers in an nn.ModuleList, and assign each tensor as an nn.Parameter.",
        names=tuple(names),
        phase="update",
    )


def check_draws(checked: CheckedRun, builder: ReportBuilder) -> None:
    """Say where a random draw stops a gradient. That is right for a policy, and a mistake in a VAE."""
    by_line: dict[object, list[Escape]] = {}
    for sample in checked.recording.tape.samples:
        by_line.setdefault(sample.place.line, []).append(sample)
    for samples in by_line.values():
        place = samples[0].place
        leaves = checked.recording.feeding([each.mark.ref.buffer for each in samples], samples[-1].mark.position)
        names = [leaf.name for leaf in leaves]
        fact = f"The random draw {describe_place(place)} depends on {listing(names)}, and no gradient flows through it."
        if not _should_learn(checked, samples, leaves):
            builder.note(f"{fact} If one should, as in a VAE, use rsample() or mean + std * torch.randn_like(mean).")
        elif checked.waivers.allows(place):
            builder.accept(f"the random draw {describe_place(place)}")
        else:
            builder.warn(_draw_warning(fact, samples, names))


def _draw_warning(fact: str, samples: list[Escape], names: list[str]) -> Finding:
    first = samples[0]
    if _is_discrete(first):
        cure = "Use gumbel_softmax, a straight-through estimator, or the draw's log_prob as in REINFORCE."
    else:
        cure = "Use rsample(), or mean + std * torch.randn_like(mean)."
    return Finding(
        kind=Kind.CUT_GRADIENT,
        message=f"{fact} Nothing that is computed from the draw trains them. {cure}",
        site=first.place.site,
        names=tuple(names),
        phase="forward",
        source=nodes.as_source(first.place.line),
        evidence={"how": "sample", "sites": list(dict.fromkeys(each.place.site for each in samples))},
    )


def _is_discrete(sample: Escape) -> bool:
    return sample.how.startswith(_DISCRETE_DRAWS)


def _should_learn(checked: CheckedRun, samples: list[Escape], leaves: list[Leaf]) -> bool:
    """Whether a draw feeds a result that is trained, and nothing takes the place of its gradient."""
    recording, tape = checked.recording, checked.recording.tape
    ends = [output.value.ref.buffer for output in recording.outputs]
    trained = tape.sources(ends, tape.forward_end)
    ops = [op for op in tape.ops(range(tape.forward_end)) if any(ref.buffer in trained for ref in op.results)]
    results = {_result_of(recording, sample) for sample in samples}
    drawn = _downstream(ops, results, any)
    if drawn.isdisjoint(trained):
        return False
    if _is_discrete(samples[0]):  # it has no rsample(), so only a weight that learns nothing at all is suspect
        return not set(leaves) <= set(checked.with_gradient)
    return not _is_scored(ops, _downstream(ops, results, all), _distribution(recording, samples, drawn))


def _result_of(recording: Recording, sample: Escape) -> Buffer:
    later = recording.tape.entries[sample.mark.position :]
    return next(entry.ref.buffer for entry in later if isinstance(entry, Load))


def _downstream(ops: list[Op], sources: set[Buffer], needs: Callable[[Iterable[bool]], bool]) -> set[Buffer]:
    """What is computed from some buffers: with `any` from them among others, and with `all` from them alone."""
    reached = set(sources)
    for op in ops:
        if op.reads and needs(ref.buffer in reached for ref in op.reads):
            reached.update(ref.buffer for ref in op.results)
    return reached


def _distribution(recording: Recording, samples: list[Escape], drawn: set[Buffer]) -> set[Buffer]:
    """The parameters of a draw, and what is computed from them alone, such as the variance."""
    ops = recording.tape.ops(range(recording.tape.forward_end))
    found = {sample.mark.ref.buffer for sample in samples}
    for op in ops:
        live = [ref.buffer for ref, is_live in zip(op.reads, op.live, strict=False) if is_live]
        if live and found.issuperset(live) and not any(ref.buffer in drawn for ref in op.reads):
            found.update(ref.buffer for ref in op.results)
    return found


def _is_scored(ops: list[Op], drawn: set[Buffer], distribution: set[Buffer]) -> bool:
    """Whether the draw meets its own parameters again, as in `log_prob`, which is how REINFORCE learns."""
    reads = ({ref.buffer for ref in op.reads} for op in ops)
    return any(buffers & drawn and buffers & (distribution - drawn) for buffers in reads)
