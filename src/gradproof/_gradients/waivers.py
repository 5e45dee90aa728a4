"""What the formula check accepts as it is: the user's `allow=`, and what torch documents as deliberate.

A *surrogate* is a gradient that is not the derivative on purpose, such as a straight-through estimator.
"""

from fnmatch import fnmatchcase

from gradproof import _torch
from gradproof._report import ReportBuilder
from gradproof._report.words import listing
from gradproof._run.sites import Sites
from gradproof._shadow.tape import Node, Place, StopGradient, Tape


class Waivers:
    """Applies `allow=` to one recording.

    Attributes:
        allowed_nodes: The custom nodes that `allow=` names.
        allowed_cuts: The cuts that it names.
        allowed_sites: The call sites of both, and of the hooks that it turns out to name.
        deliberate_nodes: Torch's own nodes that are surrogates.
        deliberate_cuts: The cuts that torch makes on purpose, and reads of a leaf's memory through another tensor.
    """

    def __init__(self, globs: tuple[str, ...], sites: Sites, tape: Tape) -> None:
        self._globs = globs
        self._sites = sites
        custom_nodes = [node for node in tape.nodes if node.custom]
        used_cuts = [cut for cut in tape.cuts if cut.reads]
        self._sites_with_surrogates = _sites_of(custom_nodes, used_cuts)
        self.allowed_nodes = [node for node in custom_nodes if self.allows(node.place, node)]
        self.allowed_cuts = [cut for cut in used_cuts if self.allows(cut.place)]
        self.deliberate_nodes = list(filter(_is_deliberate_node, tape.nodes))
        self.deliberate_cuts = list(filter(_is_deliberate_cut, used_cuts))
        own_cuts = [cut for cut in self.allowed_cuts if not _is_deliberate_cut(cut)]
        self.allowed_sites = sorted(_sites_of(self.allowed_nodes, own_cuts))

    @property
    def nodes(self) -> list[Node]:
        """Every node whose backward is not judged."""
        return self.allowed_nodes + self.deliberate_nodes

    @property
    def held_cuts(self) -> list[StopGradient]:
        """Every cut that counts as part of the function, once."""
        return list(dict.fromkeys(self.allowed_cuts + self.deliberate_cuts))

    def covers(self, node: Node) -> bool:
        """Whether a node's backward is accepted as it is."""
        return node in self.allowed_nodes or node in self.deliberate_nodes

    def allows(self, place: Place, node: Node | None = None) -> bool:
        """Whether a surrogate here is accepted. A glob names a call site, a node or a line."""
        return self._names_line_or_node(place, node) or self._names_site(place)

    def allows_tensor(self, name: str) -> bool:
        """Whether a hook on this tensor is accepted: a glob names the tensor, or the module that owns it."""
        owner, _, _ = name.rpartition(".")
        return self._sites.matches(name, self._globs) or self._sites.matches(owner, self._globs)

    def describe(self, builder: ReportBuilder) -> None:
        """Say what was accepted."""
        accepted = [f"{node.name} {describe_place(node.place)}" for node in self.allowed_nodes]
        for cut in self.allowed_cuts:
            if cut not in self.deliberate_cuts:
                accepted.append(f"{cut.how} {describe_place(cut.place)}")
        if accepted:
            builder.accept(listing(list(dict.fromkeys(accepted))))
        for feature, sites in self._sites_by_feature().items():
            builder.note(_deliberate_note(feature, sites))

    def _names_line_or_node(self, place: Place, node: Node | None) -> bool:
        labels = [str(place.line)] if place.line else []
        if node is not None:
            labels += [node.name, node.name.removesuffix("Backward")]
        globs = [glob for glob in self._globs if _is_about_line_or_node(glob)]
        return any(fnmatchcase(label, glob) for label in labels for glob in globs)

    def _names_site(self, place: Place) -> bool:
        # A module with no surrogate of its own stands for those inside it.
        enclosing = [site for site in place.stack[:-1] if site not in self._sites_with_surrogates]
        return any(self._sites.matches(site, self._globs) for site in [*enclosing, place.site])

    def _sites_by_feature(self) -> dict[str, list[str]]:
        """Where each of torch's deliberate surrogates is used."""
        sites: dict[str, list[str]] = {}
        for cut in self.deliberate_cuts:
            if cut.documented:
                sites.setdefault(cut.documented, []).append(cut.place.site)
        for node in self.deliberate_nodes:
            sites.setdefault(node.opaque or "fake quantization", []).append(node.place.site)
        return sites


def describe_place(place: Place) -> str:
    """Such as "in block.act (model.py:42)"."""
    if not place.site:
        return f"at {place.line}" if place.line else "at the root"
    return f"in {place.site} ({place.line})" if place.line else f"in {place.site}"


def _is_about_line_or_node(glob: str) -> bool:
    """Whether a glob looks like "model.py:42" or "RoundSTE". One for call sites must not match a file by chance."""
    return ":" in glob or glob[:1].isupper()


def _sites_of(custom_nodes: list[Node], cuts: list[StopGradient]) -> set[str]:
    return {node.place.site for node in custom_nodes} | {cut.place.site for cut in cuts if not _is_alias(cut)}


def _is_alias(cut: StopGradient) -> bool:
    """Whether the value comes from a tensor, older than the run, that only shares its memory with a leaf."""
    return cut.how == "alias"


def _is_deliberate_cut(cut: StopGradient) -> bool:
    return bool(cut.documented) or _is_alias(cut)


def _is_deliberate_node(node: Node) -> bool:
    """Whether a node is torch's own gradient of a random draw, or of fake quantization."""
    if node.opaque:
        return node.random and node.defined_at is None
    operator = _torch.schema(node.op.func).name if node.op else ""
    return "fake_quant" in operator or "obs_fq" in operator


def _deliberate_note(feature: str, sites: list[str]) -> str:
    named = listing([site for site in dict.fromkeys(sites) if site])
    where = f" in {named}" if named else ""
    return (
        f"torch departs from the exact derivative on purpose for {feature}{where}. "
        "The rest was checked with that in mind."
    )
