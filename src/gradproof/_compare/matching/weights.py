"""Pairs the weights of two runs, once their calls are paired."""

from collections.abc import Callable, Mapping, Sequence

from gradproof._compare.alignment import Alignment, CallPair, SiteWeights, WeightPair, nearest_layout
from gradproof._compare.names import NameMap, plain
from gradproof._compare.roles import CANDIDATE, Both, Role, for_both
from gradproof._run.model import Run, Weight

OwnWeights = Callable[[CallPair, Role], Sequence[Weight]]
"""The weights that belong to one side of a pair's own code."""


def align_weights(runs: Both[Run], tops: list[CallPair], names: NameMap, own_weights: OwnWeights) -> Alignment:
    """Pair the weights within each site. Then pair the rest by name, since a model may read one in another site."""
    pairs = [pair for top in tops for pair in top.walk()]
    named = _by_name(runs, pairs, names)
    own = {pair: Both(*(own_weights(pair, role) for role in Role)) for pair in pairs}
    homes: dict[Weight, list[CallPair]] = {}
    for pair in pairs:
        for weight in own[pair][CANDIDATE]:
            homes.setdefault(weight, []).append(pair)
    made: dict[Both[Weight], WeightPair] = {}

    def weight_pair(both: Both[Weight]) -> WeightPair:
        by_name = both.candidate in named.get(both.reference, ())
        return made.setdefault(both, WeightPair(*both, by_name, tuple(homes.get(both.candidate, ()))))

    site_weights = {}
    for pair in pairs:
        # Around the model lie the weights of all that was not recorded, which need not be the same on both sides.
        matches, spare = pair_up(own[pair], named, guess=not pair.outside)
        site_weights[pair] = SiteWeights([weight_pair(both) for both in matches], spare)
    taken = {weight for both in made for weight in both}
    rest = runs.map(lambda run: [weight for weight in run.weights if weight not in taken])
    for both in pair_up(rest, named, guess=False)[0]:
        weight_pair(both)
    return Alignment(runs, tops, _in_order_of_use(list(made.values()), pairs, runs.candidate), site_weights)


def pair_up(
    weights: Both[Sequence[Weight]], named: Mapping[Weight, Sequence[Weight]], guess: bool = True
) -> tuple[list[Both[Weight]], Both[list[Weight]]]:
    """Pair the weights of one site by their `named` counterparts and then by `guess`. Also returns the rest."""
    spare: Both[list[Weight]] = weights.map(list)
    found = []

    def by_name(weight: Weight, spare: Both[list[Weight]]) -> Weight | None:
        return next((other for other in named.get(weight, ()) if other in spare.candidate), None)

    for rule in (by_name, *_GUESSES) if guess else (by_name,):
        for weight in list(spare.reference):
            if (other := rule(weight, spare)) is not None:
                spare.reference.remove(weight)
                spare.candidate.remove(other)
                found.append(Both(weight, other))
    return found, spare


def by_owner(runs: Both[Run], tops: list[CallPair]) -> OwnWeights:
    """For runs that do not tell what each site reads: a weight belongs to the innermost pairs around its module."""
    owned = for_both(lambda role: _owned(runs[role], tops, role))
    return lambda pair, role: owned[role].get(pair, [])


def _owned(run: Run, tops: list[CallPair], role: Role) -> dict[CallPair, list[Weight]]:
    at_path: dict[str, list[CallPair]] = {}
    for pair in (pair for top in tops for pair in top.descendants()):
        at_path.setdefault(pair.calls[role].path, []).append(pair)

    def around(path: str) -> list[CallPair]:
        while path and path not in at_path:
            path = path.rpartition(".")[0]
        return at_path.get(path, tops)

    found: dict[CallPair, list[Weight]] = {}
    for weight in run.weights:
        for pair in dict.fromkeys(pair for owner in weight.owners for pair in around(owner)):
            found.setdefault(pair, []).append(weight)
    return found


def _by_name(runs: Both[Run], pairs: list[CallPair], names: NameMap) -> dict[Weight, list[Weight]]:
    """For each name of each of the reference's weights, the candidate's weight of that name and form."""
    paired = {pair.reference.path: pair.candidate.path for pair in pairs}
    theirs = {plain(name): weight for weight in runs.candidate.weights for name in weight.names}

    def counterpart(weight: Weight, name: str) -> Weight | None:
        options = (theirs.get(plain(target)) for target in names.targets(name, paired))
        return next((other for other in options if other and other.value.form == weight.value.form), None)

    return {
        weight: [other for name in weight.names if (other := counterpart(weight, name))]
        for weight in runs.reference.weights
    }


def _in_order_of_use(found: list[WeightPair], pairs: list[CallPair], candidate: Run) -> list[WeightPair]:
    position: dict[object, int] = {pair: index for index, pair in enumerate(pairs)}
    listed = {weight: index for index, weight in enumerate(candidate.weights)}
    return sorted(found, key=lambda each: (position.get(each.home, len(pairs)), listed[each.candidate]))


def _same_size(weight: Weight, spare: Both[list[Weight]]) -> list[Weight]:
    return [other for other in spare.candidate if other.value.count == weight.value.count]


def _same_module_and_name(weight: Weight, spare: Both[list[Weight]]) -> Weight | None:
    ending = weight.name.split(".")[-2:]
    return next((other for other in _same_size(weight, spare) if other.name.split(".")[-2:] == ending), None)


def _same_values(weight: Weight, spare: Both[list[Weight]]) -> Weight | None:
    layouts = {other: nearest_layout(weight.value, other.value) for other in _same_size(weight, spare)}
    alike = {other: layout[1] for other, layout in layouts.items() if layout is not None}
    return min(alike, key=alike.__getitem__, default=None)


def _same_last_name(weight: Weight, spare: Both[list[Weight]]) -> Weight | None:
    if len(spare.reference) != len(spare.candidate):
        return None
    last = weight.name.rpartition(".")[2]
    return next((other for other in _same_size(weight, spare) if other.name.rpartition(".")[2] == last), None)


def _same_dims(weight: Weight, spare: Both[list[Weight]]) -> Weight | None:
    if len(spare.reference) != len(spare.candidate):
        return None
    dims = sorted(weight.value.shape)
    return next((other for other in spare.candidate if sorted(other.value.shape) == dims), None)


_GUESSES = (_same_module_and_name, _same_values, _same_last_name, _same_dims)
"""The surest first. The last two need as many weights left on each side, since else some were fused or split."""
