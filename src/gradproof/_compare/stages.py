"""The stages of one comparison, in order."""

import math
from collections import defaultdict
from dataclasses import replace

from torch import Tensor, nn

from gradproof._compare import backward, flows, precision, real, sides, slack, summary, totals, wording
from gradproof._compare.draws import Draws
from gradproof._compare.forward import Search, straying
from gradproof._compare.matching import Matcher
from gradproof._compare.names import NameMap
from gradproof._compare.pairs import ROLES, Pair, Role
from gradproof._compare.shadows import Setting, keeping
from gradproof._compare.sides import Side
from gradproof._compare.weights import Weights
from gradproof._numerics import measures
from gradproof._overrides import announce
from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._run import memory
from gradproof._run.subject import Subject
from gradproof._shadow import finite
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.recording import wider_options
from gradproof._shadow.tape import Mark


def run(
    reference: Subject, candidate: Subject, names: NameMap, allow: tuple[str, ...], builder: ReportBuilder
) -> Setting | None:
    """Compare two subjects, whose seeds are shared. Returns the setting if rounding changed the routing."""
    options, draws = sides.OPTIONS, Draws()
    while True:
        announce("recording both models")
        both: dict[Role, Side] = {
            "reference": sides.recorded(reference, draws, options),
            "candidate": sides.recorded(candidate, draws, options),
        }
        trial = ReportBuilder()
        try:
            rerouted = _compare(both, names, allow, draws, trial)
        except NoFloat64Error as error:
            options = wider_options(options, error)
            continue
        builder.absorb(trial)
        return rerouted


def _compare(
    both: dict[Role, Side], names: NameMap, allow: tuple[str, ...], draws: Draws, builder: ReportBuilder
) -> Setting | None:
    matcher = Matcher(both["reference"].root, both["candidate"].root, names)
    root = matcher.root
    builder.sites += summary.sites(root)
    if not _comparable(matcher, builder) or not _all_finite(both, draws, builder):
        return None
    _require_room(both, root)
    both["reference"].subject.guard.reset()  # a forward may have pointed a weight at other memory
    setting = Setting(both, root, Weights(both, root))
    graphs = {role: flows.Graph(both[role]) for role in ROLES}
    couples = {pair: holdings.couples for pair, holdings in setting.weights.of.items()}
    links = {link for pair in root.walk() for link in pair.inputs + pair.outputs}

    announce("running both in the float64 shadow")
    search = Search(setting, {}, set())
    wanted = [link.reference.mark for link in links] + _ends(both["reference"])
    wanted += backward.marks(flows.flows(root, graphs["reference"], graphs["candidate"], links, couples))
    watch = straying(both["reference"].tape.steering, search.strayed, defaultdict(list))
    setting.run("reference", keeping(wanted, search.expected, watch), backward=True)
    exact: dict[Mark, Tensor] = {}
    setting.run("candidate", keeping(_ends(both["candidate"]), exact, search.listeners()), backward=True)
    differing = totals.differing(setting, graphs, search.expected, exact)
    totals.require_some(both["reference"], builder)
    announce("running the candidate as it is")
    really = real.check(both["candidate"], exact, builder)
    summary.note_totals(setting, search.expected, builder)
    exact.clear()

    announce("looking for the cause")
    search.run()
    found = [
        (fault.pair, wording.of_forward(setting, fault, search.expected[fault.link.reference.mark]))
        for fault in search.faults
    ]
    found += _unused_differences(setting, search)
    usable = search.usable()
    flow = flows.flows(root, graphs["reference"], graphs["candidate"], usable, couples)
    if differing:
        explained = (
            {pair for pair, _ in found}
            | search.sealed
            | search.bridged
            | {p for p, t in search.excused.items() if t > 1e-3}
        )
        unseen = backward.recomputed_after(explained)
        if unseen:
            builder.note(
                f"Checkpointing repeats a differing site, so the backward of {len(unseen)} sites was not judged."
            )
        located = backward.locate(search, graphs, flow, explained | unseen)
        for pair in located.unjudged:
            builder.note(
                f"The output of {pair.site} is changed in place before a difference, so its backward was not judged."
            )
        flow = {pair: each for pair, each in flow.items() if pair not in unseen and pair not in located.unjudged}
        found += [(fault.pair, wording.of_backward(setting, graphs, fault)) for fault in located.faults]
        if found or explained or search.excused:
            differing = totals.beyond_parts(setting, graphs, search.expected, located)
        found += totals.unlocated(setting, differing)
        del located
    search.expected.clear()

    announce("measuring the rounding of each site")
    rerouted = search.rerouted()
    unseen = {pair for pair, slack_ in search.excused.items() if slack_ == math.inf} - rerouted
    losses = [
        loss
        for loss in precision.measure(setting, graphs, usable, flow, unseen, draws, builder)
        if loss.pair not in rerouted
    ]
    found += precision.faults(setting, graphs, search, losses, {pair for pair, _ in found})

    sites, faulty = both["candidate"].subject.sites, {pair for pair, _ in found}

    def allowed(pair: Pair) -> bool:
        """A site with no difference of its own stands for those inside it."""
        return any(sites.matches(p.site, allow) for p in pair.lineage() if p is pair or p not in faulty)

    found.sort(key=lambda item: _order(item, search))
    builder.findings += wording.merged(keyed for pair, keyed in found if not allowed(pair))
    builder.findings += [finding for finding in really if not sites.matches(finding.site or "", allow)]
    builder.compared(max([slack.EXACT, *(t for t in search.excused.values() if math.isfinite(t))]))
    for loss in losses:
        if loss.pair in unseen:
            builder.compared(loss.limit)
    summary.describe(setting, matcher, search, losses, {pair: allowed(pair) for pair in faulty}, builder)
    return setting if rerouted else None


def _order(item: tuple[Pair, wording.Keyed], search: Search) -> tuple[int, int]:
    pair, (_, finding) = item
    if finding.phase == "backward":
        return 1, -pair.candidate.span.stop
    fault = next((fault for fault in search.faults if fault.pair is pair), None)
    return 0, fault.link.candidate.mark.position if fault else pair.candidate.span.stop


def _ends(side: Side) -> list[Mark]:
    gradients = [leaf.gradient for leaf in side.recording.leaves if leaf.gradient is not None]
    return [output.value for output in side.recording.outputs] + gradients


def _comparable(matcher: Matcher, builder: ReportBuilder) -> bool:
    root = matcher.root
    if not (root.reference.outputs and root.candidate.outputs):
        raise GradproofError(
            f"The {'candidate' if root.reference.outputs else 'reference'} returns no tensor with elements to compare."
        )
    linked = {link.name for link in root.outputs}
    unlike = [name for name in root.candidate.outputs if name in root.reference.outputs and name not in linked]
    if linked and not unlike:
        return True
    ours, theirs = matcher.misshapen[0] if matcher.misshapen else (root.reference, root.candidate)
    name = unlike[0] if unlike and theirs is root.candidate else None
    refs = [(call.outputs[name] if name else next(iter(call.outputs.values()))).mark.ref for call in (theirs, ours)]
    got, expected = (f"{measures.dtype_name(ref.dtype)} of shape {list(ref.shape)}" for ref in refs)
    message = f"This site returns {got}, and the reference {expected}."
    evidence = {"reference_site": ours.site}
    builder.findings.append(
        Finding(kind=Kind.DIFFERENT_CODE, message=message, site=theirs.site, phase="forward", evidence=evidence)
    )
    return False


def _all_finite(both: dict[Role, Side], draws: Draws, builder: ReportBuilder) -> bool:
    for role in ROLES:
        side = both[role]
        run = side.recording.native
        if finite.bad_outputs(run) or finite.bad_gradients(run):
            traced = sides.recorded(side.subject, draws, replace(side.recording.options, trace=True)).recording
            bad = finite.bad_outputs(run)
            found = [finite.output_finding(side.subject, traced, run)] if bad else finite.gradient_findings(traced, run)
            builder.findings += [replace(f, message=f"In the {role}: {f.message}") for f in found]
            return False
    return True


def _require_room(both: dict[Role, Side], root: Pair) -> None:
    """The reference's values and gradients at every boundary are kept beside one running shadow."""
    buffers = {link.reference.mark.ref.buffer for pair in root.walk() for link in pair.inputs + pair.outputs}
    leaves = sum(leaf.tensor.numel() for leaf in both["reference"].recording.leaves)
    elements = both["candidate"].tape.peak_elements() + 2 * sum(buffer.size for buffer in buffers) + leaves
    memory.require(8 * elements, root.outputs[0].candidate.mark.ref.buffer.device)


def _unused_differences(setting: Setting, search: Search) -> list[tuple[Pair, wording.Keyed]]:
    """Weights that differ where these inputs do not look, such as other rows of an embedding."""
    faulty, found = {fault.pair for fault in search.faults}, []
    for pair in setting.root.walk():
        parameters = any(
            c.differs and isinstance(c.candidate.tensor, nn.Parameter) for c in setting.weights.of[pair].couples
        )
        agrees = all(search.gaps[link] <= slack.EXACT for link in pair.outputs + pair.inputs)
        same_code = pair.reference.type == pair.candidate.type and not pair.children
        if parameters and agrees and same_code and pair not in faulty and (keyed := wording.of_weights(setting, pair)):
            found += [(pair, keyed)] * (keyed[0][1] not in ("transposed", "permuted", "shifted", "scaled"))
    return found
