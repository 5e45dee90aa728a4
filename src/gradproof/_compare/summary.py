"""What a comparison says beside its findings: the table of sites, and the notes."""

import math
from typing import Any

from torch import Tensor, nn

from gradproof._compare import wording
from gradproof._compare.accuracy import Loss
from gradproof._compare.forward import Search
from gradproof._compare.matching import Matcher
from gradproof._compare.pairs import ROLES, Pair
from gradproof._compare.shadows import Setting, gap
from gradproof._numerics import measures
from gradproof._report import ReportBuilder
from gradproof._report.words import amount, listing
from gradproof._shadow.calls import Call
from gradproof._shadow.tape import Mark

_RANKED = 5


def sites(root: Pair) -> list[dict[str, Any]]:
    """A row for each call site of the candidate."""
    matched = {pair.candidate for pair in root.walk()}
    depths: dict[Call | None, int] = {None: -1}
    rows = []
    for call in root.candidate.walk():
        depths[call] = depths[call.parent] + 1
        status = "same" if call in matched else "unmatched"
        rows.append({"site": call.site, "type": call.type, "depth": depths[call], "status": status})
    return rows


def note_totals(setting: Setting, expected: dict[Mark, Tensor], builder: ReportBuilder) -> None:
    """For a cast model, say how far its real output is from the exact one."""
    reference, candidate = (setting.sides[role].precision for role in ROLES)
    links = [link for link in setting.root.outputs if measures.is_float(link.candidate.mark.ref.dtype)]
    if measures.eps(candidate) > measures.eps(reference) and links and links[0].candidate.mark.native is not None:
        size = gap(links[0].candidate.mark.native, expected[links[0].reference.mark])
        builder.note(
            f"In {measures.dtype_name(candidate)} the candidate's {links[0].name} is {amount(size)} from the exact one."
        )


def describe(
    setting: Setting,
    matcher: Matcher,
    search: Search,
    losses: list[Loss],
    faulty: dict[Pair, bool],
    builder: ReportBuilder,
) -> None:
    """Fill in the table, and add the notes. `faulty` tells for each differing pair whether it is allowed."""
    rows = {row["site"]: row for row in builder.sites}
    for loss in sorted((loss for loss in losses if not loss.backward), key=lambda loss: loss.error):
        rows[loss.pair.site] |= {"error": min(loss.error, 1e30), "honest": min(loss.honest, 1e30)}
    for fault in search.faults:
        rows[fault.pair.site]["gap"] = min(fault.gap, 1e30)
    for pair, allowed in faulty.items():
        rows[pair.site]["status"] = "allowed" if allowed else "differs"

    reference, candidate = (setting.sides[role].precision for role in ROLES)
    ranked = sorted(
        (row for row in rows.values() if row.get("error") and row["status"] == "same"), key=lambda r: -r["error"]
    )
    if measures.eps(candidate) > measures.eps(reference) and ranked:
        worst = ", ".join(f"{row['site'] or '(root)'} {amount(row['error'])}" for row in ranked[:_RANKED])
        builder.note(f"The sites that lose most precision, each on its own inputs: {worst}.")
    accepted = [pair.site or "(root)" for pair, allowed in faulty.items() if allowed]
    if accepted:
        builder.accept(listing(sorted(accepted)))
    if matcher.by_structure:
        first, count = min(matcher.by_structure, key=lambda match: match[1].span.start), len(matcher.by_structure)
        builder.note(
            f"Matched {count} call site{'s' * (count > 1)} by weights and structure, such as {first[0].site} to "
            f"{first[1].site}."
        )
    rerouted = search.rerouted()
    for role in ROLES:
        matched = {pair.call(role) for pair in setting.root.walk()}
        matched |= {call for pair in rerouted for call in pair.call(role).walk()}
        alone = [call.site for call in setting.root.call(role).walk() if call not in matched]
        if alone:
            builder.note(f"Only in the {role}, so judged through their parents: {listing(alone)}.")
    coarse = [
        pair.site or "(root)"
        for pair, allowed in search.excused.items()
        if allowed == math.inf and pair not in rerouted
    ]
    if coarse:
        builder.note(f"Judged only to the precision of the real run, because of code outside torch: {listing(coarse)}.")
    idle = [(pair, wording.settings(pair)) for pair in setting.root.walk() if pair not in faulty and not pair.children]
    changes = {
        words: pair.site
        for pair, found in reversed(idle)
        for words in found
        if not words.startswith(("inplace", "training"))
    }
    if changes:
        shown = [f"{site or 'the root'} has {words}" for words, site in reversed(changes.items())]
        builder.note(f"Settings that differ but change nothing in this run: {listing(shown, 2)}.")
    couples = [c for c in setting.weights.couples() if isinstance(c.candidate.tensor, nn.Parameter)]
    frozen = [c.candidate.name for c in couples if c.candidate.tensor.requires_grad != c.reference.tensor.requires_grad]
    if frozen:
        builder.note(f"Frozen in only one of the models, so their gradients were not compared: {listing(frozen)}.")
    for role in ROLES:
        linked = [link.port(role) for link in setting.root.outputs]
        extra = [name for name, port in setting.root.call(role).outputs.items() if port not in linked]
        if extra:
            builder.note(f"Only the {role} returns {listing(extra)}.")
