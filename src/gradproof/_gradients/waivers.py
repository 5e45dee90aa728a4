"""What the formula check accepts as it is: the user's `allow=`, and what torch documents as deliberate."""

from fnmatch import fnmatchcase

from gradproof import _torch
from gradproof._report import ReportBuilder
from gradproof._report.words import listing
from gradproof._run.sites import Sites
from gradproof._shadow.tape import Node, Place, Tape


class Waivers:
    """Applies `allow=` to one recording."""

    def __init__(self, globs: tuple[str, ...], sites: Sites, tape: Tape) -> None:
        self._globs, self._sites = globs, sites
        self._own = {node.place.site for node in tape.nodes if node.custom}
        self._own |= {cut.place.site for cut in tape.cuts if cut.reads and cut.how != "alias"}
        self.nodes = [node for node in tape.nodes if node.custom and self.allows(node.place, node)]
        self.cuts = [cut for cut in tape.cuts if cut.reads and self.allows(cut.place)]
        self.stock = [node for node in tape.nodes if _deliberate(node)]
        self.documented = [cut for cut in tape.cuts if cut.reads and (cut.documented or cut.how == "alias")]

    def allows(self, place: Place, node: Node | None = None) -> bool:
        """Whether a surrogate here is accepted.

        A glob names a call site, a node or a line. A module with no surrogate of its own stands for those inside it.
        """
        labels = [str(place.line)] if place.line else []
        labels += [node.name, node.name.removesuffix("Backward")] if node else []
        exact = [glob for glob in self._globs if ":" in glob or glob.rstrip("*")[:1].isupper()]
        if any(fnmatchcase(label, glob) for label in labels for glob in exact):
            return True
        sites = [site for site in place.stack[:-1] if site not in self._own] + [place.site]
        return any(self._sites.matches(site, self._globs) for site in sites)

    def allows_tensor(self, name: str) -> bool:
        """Whether a hook on this tensor is accepted: a glob names the tensor, or the module that owns it."""
        return any(self._sites.matches(site, self._globs) for site in (name, name.rpartition(".")[0]))

    def describe(self, builder: ReportBuilder) -> None:
        """Say what was accepted."""
        accepted = [f"{node.name} {at(node.place)}" for node in self.nodes]
        accepted += [f"{cut.how} {at(cut.place)}" for cut in self.cuts if cut not in self.documented]
        if accepted:
            builder.accept(listing(list(dict.fromkeys(accepted))))
        features: dict[str, list[str]] = {}
        for cut in self.documented:
            if cut.documented:
                features.setdefault(cut.documented, []).append(cut.place.site)
        for node in self.stock:
            features.setdefault(node.opaque or "fake quantization", []).append(node.place.site)
        for feature, sites in features.items():
            named = listing([site for site in dict.fromkeys(sites) if site])
            builder.note(
                f"torch departs from the exact derivative on purpose for {feature}{f' in {named}' if named else ''}. "
                "The rest was checked with that in mind."
            )


def at(place: Place) -> str:
    """Such as "in block.act (model.py:42)"."""
    line = f"at {place.line}" if place.line else "at the root"
    return f"in {place.site}" + (f" ({place.line})" if place.line else "") if place.site else line


def _deliberate(node: Node) -> bool:
    if node.opaque:
        return node.opaque.startswith("the random") and node.defined_at is None
    name = _torch.schema(node.op.func).name if node.op else ""
    return "fake_quant" in name or "obs_fq" in name
