"""`compare`: validates the call, guards the user's state, and runs the stages."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gradproof import _torch
from gradproof._compare import sides, stages, totals, widening
from gradproof._compare.correspondence import plain
from gradproof._compare.names import NameMap
from gradproof._compare.pairs import ROLES
from gradproof._numerics import placement
from gradproof._report import GradproofError, Kind, Report, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import arguments, parts, user_code
from gradproof._run.arguments import Globs
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject, UnsteadyError


def compare(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    names: Mapping[str, str] | None = None,
    backward: bool = True,
    allow: Globs = (),
    include: Globs | None = None,
    seed: int = 0,
    shadow_device: str | torch.device | None = None,
) -> Report:
    """Check that two models compute the same, forward and backward, and name the module in which they part.

    The models may have different dtypes and module trees. There is no tolerance to choose: rounding passes, and a
    difference in the formula is found even when it is far smaller than rounding.

    Args:
        reference: The model that is taken to be right.
        candidate: The model under test. Findings use its names.
        args: A tuple of arguments, or a lone tensor. Floating-point ones are cast to each model's dtype.
        kwargs: Keyword arguments.
        loss: Turns the output into a scalar. Without it the backward starts from a seeded random gradient.
        names: Patterns from the reference's module paths to the candidate's, such as `{"layers.*": "blocks.*"}`.
        backward: False compares only the forward, under `no_grad`.
        allow: Globs of the candidate's call sites that are known to differ.
        include: Globs of the candidate's call sites to compare one by one, instead of the whole.
        seed: Seeds the incoming gradient, and both models' random draws.
        shadow_device: "cpu" runs the float64 shadow there while each model stays on its own device. That is the default
            where the device has no float64.

    Returns:
        A report that is true only on a pass.

    Raises:
        GradproofError: A model raises or returns no tensor, or the work is too large.
    """
    __tracebackhide__ = True
    models = arguments.function(reference, "The reference"), arguments.function(candidate, "The candidate")
    inputs, name_map = arguments.inputs(args, kwargs), NameMap(names)
    allowed, included = (
        arguments.globs("allow", allow),
        None if include is None else arguments.globs("include", include),
    )
    arguments.loss(loss)
    seed, builder = arguments.seed(seed), ReportBuilder()

    with (
        placement.chosen(shadow_device, builder),
        _torch.inconclusive_if_blind(builder),
        Guard(seed) as guard,
        torch.inference_mode(False),
        torch.set_grad_enabled(bool(backward)),
        sides.no_fast_path(),
    ):
        try:
            whole = _subjects(models, inputs, guard, seed, loss)
            if included is None:
                _run(whole, name_map, allowed, builder)
            else:
                for ours, site, theirs in _parts(*whole, included, name_map):
                    within = (whole[0], site), (whole[1], theirs.root[0] if theirs.root else "")
                    pair = _subjects((ours, theirs.function), (theirs.args, theirs.kwargs), guard, seed, None, within)
                    _run(pair, name_map, allowed, builder, within)
                builder.note(f"Only the call sites {list(included)} were compared, each on the candidate's inputs.")
        except UnsteadyError as error:
            builder.doubt(f"A model does not repeat itself under a fixed seed: {error}.")
    if name_map.unused and included is None:
        builder.note(f"These patterns of names= led to no call site of the candidate: {listing(name_map.unused)}.")
    builder.note_idle(allowed, "difference")
    count = sum(row["status"] != "unmatched" for row in builder.sites)
    phases = "forward and backward" if backward and totals.NO_GRADIENT not in builder.notes else "forward"
    claim = f"The models agree, {phases}, in {count} call site{'s' * (count != 1)}"
    return builder.finish(f"{arguments.title(candidate)} against {arguments.title(reference)}", claim)


def _run(
    pair: tuple[Subject, Subject],
    names: NameMap,
    allow: tuple[str, ...],
    builder: ReportBuilder,
    within: Any = (None, None),
) -> None:
    """Compare two subjects, and once more in float32 if rounding changes their routing."""
    first, second = ReportBuilder(), ReportBuilder()
    setting = stages.run(*pair, names, allow, first)
    if setting is not None:
        reference, candidate = pair
        try:
            with widening.widened(setting), Guard(reference.seed) as guard:
                models, inputs = (reference.function, candidate.function), (candidate.args, candidate.kwargs)
                again = _subjects(models, inputs, guard, reference.seed, reference.loss, within)
                settled = stages.run(*again, names, allow, second) is None
        except user_code.SubjectError:
            settled = False
        if settled:
            known = {finding.site for finding in second.findings}
            first.findings = second.findings + [
                f for f in first.findings if f.kind == Kind.LOST_PRECISION and f.site not in known
            ]
            first.doubts += second.doubts
            for what in second.accepted:
                first.accept(what)
            first.note("Rounding changes which experts or branches run, so the formulas were compared in float32.")
        else:
            first.doubt("Rounding changes which experts or branches run, even in float32. Try fewer or other inputs.")
    builder.absorb(first)


def _subjects(
    models: tuple[Any, Any], inputs: Any, guard: Guard, seed: int, loss: Any, within: Any = (None, None)
) -> tuple[Subject, Subject]:
    """Both models with their own copies of the inputs, and with shared seeds."""

    def attempt(track: bool) -> tuple[Subject, Subject]:
        made = []
        for model, other, part, role in zip(models, models[::-1], within, ROLES, strict=True):
            args, kwargs = sides.adapted(inputs, model, other, track)
            made.append(Subject(model, args, kwargs, guard, seed, loss=loss, within=part))
            made[-1].role = f"The {role}"
        sides.share_cotangents(*made)
        return made[0], made[1]

    try:
        return attempt(track=torch.is_grad_enabled())
    except user_code.SubjectError:
        return attempt(track=False)  # some models refuse inputs that require a gradient


def _parts(
    reference: Subject, candidate: Subject, globs: tuple[str, ...], names: NameMap
) -> Iterator[tuple[Any, str, Subject]]:
    """Each included call site of the candidate, with the reference's module of the same or the mapped name."""
    modules = reference.sites.modules()
    wanted = {plain(path): path for path in modules}
    wanted |= {plain(target): path for path in modules for _, target in list(names.targets(path))[:1]}
    for part in parts.split(candidate, globs):
        path = part.root[0].partition("#")[0] if part.root else ""
        if plain(path) not in wanted:
            raise GradproofError(
                f"include= names {path}, and the reference has no module of that name. Map it with names=."
            )
        yield modules[wanted[plain(path)]], wanted[plain(path)], part
