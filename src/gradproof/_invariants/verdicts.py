"""Has each property judged, and enters the result in the report."""

from dataclasses import replace
from fnmatch import fnmatchcase

from gradproof._invariants import findings
from gradproof._invariants.judge import Failure, Judge, Judgement
from gradproof._invariants.properties import PROPERTIES, Property
from gradproof._invariants.target import Target
from gradproof._invariants.trials import UntestableError
from gradproof._numerics.tolerances.invariants import EXACT
from gradproof._overrides import announce
from gradproof._report import Item, Part, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import sites


def check_all(target: Target, builder: ReportBuilder) -> None:
    """Those that are expected, or else those that are promised."""
    if target.why_inexact:
        builder.note(f"The model ran in its own dtypes, so the check is coarser: {target.why_inexact}.")
    left_out: dict[str, list[str]] = {}
    for prop in (kind(target) for kind in PROPERTIES):
        reason = None
        if target.options.expect is None:
            reason = prop.why_not_promised() or _check_property(prop, builder)
        elif target.expects(prop.name):
            reason = _check_property(prop, builder)
        if reason is not None and target.expects(prop.name):
            builder.coverage.miss([_item(prop)], _sentence(reason))
        elif reason is not None:
            builder.coverage.skip([_item(prop)], _sentence(reason))
            left_out.setdefault(reason, []).append(prop.name)
    for reason, names in left_out.items():
        builder.note(f"Left out {', '.join(names)}: {reason}.")
    _note_windows(target, builder)


def _item(prop: Property) -> Item:
    return Item(Part.PROPERTY, prop.name)


def _sentence(reason: str) -> str:
    return f"{reason[0].upper()}{reason[1:]}." if reason.split()[0].isalpha() else f"{reason}."


def _check_property(prop: Property, builder: ReportBuilder) -> str | None:
    """Returns why it could not be tested, if it could not."""
    announce(f"testing {prop.name}")
    try:
        judgement = _judged(prop, builder)
    except UntestableError as error:
        return str(error)
    _note_asides(prop, judgement, builder)
    if judgement.failure is not None:
        _report_failure(prop, judgement.failure, builder)
        return None
    reasons = (f"{reason} (tried {what})" for what, reason in judgement.untested.items())
    reason = next(reasons, "the input is too small to vary")
    if judgement.is_in_doubt:
        builder.coverage.miss([_item(prop)], _sentence(reason))
    elif judgement.resolution is None:
        return reason
    else:
        builder.coverage.verify([_item(prop)], judgement.resolution)
        _note_gaps(prop, judgement, builder)
    return None


def _judged(prop: Property, builder: ReportBuilder) -> Judgement:
    """A leak that only waits for some zero weights to move is a warning, and the verdict is then on the present ones.

    It is a finding where it is expected and lies behind a gate or a matrix, such as a fresh LoRA's.
    """
    judge = Judge(prop)
    judgement = judge.judge(prop.wakes_zeros)
    if judgement.failure is None or not judgement.failure.needs_woken_zeros:
        return judgement
    only_biases = all("bias" in name.rpartition(".")[2] for name in prop.target.runner.zero_weights)
    if _is_allowed(prop, judgement.failure) or (prop.target.expects(prop.name) and not only_biases):
        return judgement
    builder.warn(findings.finding(prop, judgement.failure))
    return judge.judge(wakes_zeros=False)


def _note_gaps(prop: Property, judgement: Judgement, builder: ReportBuilder) -> None:
    if (judgement.resolution or 0.0) > EXACT and prop.target.why_inexact is None:
        builder.note(
            f"{prop.name} holds only to {judgement.resolution:.0e}, since a stored table is rounded or an operator has "
            "no float64 form."
        )
    first_with_reason: dict[str, str] = {}
    for what, reason in judgement.untested.items():
        first_with_reason.setdefault(reason, what)
    for reason, what in first_with_reason.items():
        builder.note(f"{prop.name} was not tested {what}: {reason}.")


def _is_allowed(prop: Property, failure: Failure) -> bool:
    """A glob that names a module covers all inside it."""
    globs, named = prop.target.options.allow, sites.Sites({"": prop.target.model})
    is_at_site = any(named.matches(site, globs) for site in failure.culprit.stack)
    return is_at_site or any(fnmatchcase(prop.name, glob) for glob in globs)


def _note_asides(prop: Property, judgement: Judgement, builder: ReportBuilder) -> None:
    """They mean nothing where the property is broken anyway."""
    for aside in judgement.asides if judgement.failure is None else ():
        if aside.outcome.trial.at_most == "warning":
            builder.warn(findings.finding(prop, aside))
        else:
            builder.note(f"{findings.change(aside.outcome)}. {aside.excuse}")


def _report_failure(prop: Property, failure: Failure, builder: ReportBuilder) -> None:
    target, item = prop.target, [_item(prop)]
    target.broken.add(prop.name)
    finding = findings.finding(prop, failure)
    if _is_allowed(prop, failure):
        builder.accept(f"{prop.name} at {finding.site or 'the model'}")
        builder.coverage.exclude(item, "It broke, and allow= accepts that. A later fault may hide behind it.")
        right = [Item(Part.SITE, site, "forward") for site in failure.culprit.right_sites]
        builder.coverage.verify(right, failure.outcome.tolerance)
        return
    is_finding = failure.excuse is None or target.expects(prop.name)
    told = builder.findings if is_finding else builder.warnings
    causes = [each for each in told if each.evidence["property"] in prop.follows_from and each.site == finding.site]
    if causes:
        also = [*causes[0].evidence.get("also_breaks", []), prop.name]
        told[told.index(causes[0])] = replace(causes[0], evidence=causes[0].evidence | {"also_breaks": also})
    else:
        told.append(finding)
    if is_finding:
        builder.coverage.fail(item)
    else:
        builder.coverage.exclude(item, "It broke in a way that may be by design. See the warning.")


def _note_windows(target: Target, builder: ReportBuilder) -> None:
    """What a window does at its edge shows only on an input that is longer."""
    target.runner.reset()
    length = target.inputs.length and target.inputs.real_row().length
    settings = [each for module in target.model.modules() for each in sites.settings(module).items()]
    settings += [] if target.hf is None else vars(target.hf.model.config.get_text_config()).items()
    widths = {value for name, value in settings if name.endswith(("window", "window_size")) and type(value) is int}
    if wider := sorted(width for width in widths if width >= length > 0):
        builder.note(
            f"The input has {length} positions, which fit within the model's sliding window of "
            f"{listing(list(map(str, wider)))}. Pass a longer one to test the window's edge."
        )
