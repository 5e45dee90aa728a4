"""The plain attributes, such as `eps` or `training`, in which the two modules of a pair differ."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from gradproof._compare.alignment import Alignment, CallPair
from gradproof._compare.roles import Both, Role, for_both
from gradproof._run.sites import SettingChange, setting_changes

TRAINING = "training"

IDLE = ("inplace", TRAINING)
"""Settings that most modules compute the same with, whatever their values."""

_MOST_HINTS = 3


@dataclass(frozen=True)
class OtherSetting:
    """A hint that the modules differ in a plain attribute: those of the site itself, or of the `outer` one."""

    change: SettingChange
    outer: str | None = None

    def describe(self) -> str:
        """The sentence."""
        if self.outer is None:
            return f"The candidate has {self.change.describe()}."
        return f"In {self.outer or 'the root'}, the candidate has {self.change.describe()}."


def hints(alignment: Alignment, pair: CallPair) -> list[OtherSetting]:
    """A site's own settings that differ. If none does, the numbers that differ in the nearest site around it."""
    if changes := changed_settings(alignment, pair):
        return [OtherSetting(change) for change in _likeliest(changes)]
    for outer in pair.ancestors():
        changes = [each for each in changed_settings(alignment, outer) if type(each.candidate) in (int, float)]
        if changes:
            return [OtherSetting(change, outer.site) for change in _likeliest(changes)]
    return []


def _likeliest(changes: list[SettingChange]) -> list[SettingChange]:
    """Floats first, since ids and sizes seldom change a formula. A value that is kept in two places is told once."""
    distinct = {
        repr((each.reference, each.candidate)) if isinstance(each.candidate, float) else each.key: each
        for each in reversed(changes)
    }
    ordered = [each for each in changes if each in distinct.values()]
    return sorted(ordered, key=lambda each: not isinstance(each.candidate, float))[:_MOST_HINTS]


def changed_settings(alignment: Alignment, pair: CallPair) -> list[SettingChange]:
    """Most modules ignore their train mode, so that counts only when nothing else tells the two apart."""
    modules = alignment.modules(pair)
    changes = setting_changes(modules.reference.settings, modules.candidate.settings)
    changes = [change for change in changes if change.key != TRAINING]
    modes = train_modes(alignment, pair)
    if changes or modes is None or modes.reference == modes.candidate or not alignment.same_class(pair):
        return changes
    return [SettingChange(TRAINING, *modes)]


def first_of_each(alignment: Alignment, pairs: Iterable[CallPair], ignored: Container[str]) -> list[str]:
    """For a note: words for each setting that differs in some pairs, at the first site that has it."""
    sites: dict[str, str] = {}
    for pair in pairs:
        for change in changed_settings(alignment, pair):
            if change.key not in ignored:
                sites.setdefault(change.describe(), pair.site or "the root")
    return [f"{site} has {words}" for words, site in sites.items()]


def train_modes(alignment: Alignment, pair: CallPair) -> Both[bool] | None:
    """Whether a pair's modules were in train mode in this call. None if a run does not tell.

    A run holds each module's mode at its first call, which may be a validation pass. If the model has been switched
    since, only the model's own mode is known, and a part may have been set apart from that. So a difference then
    counts only if the models themselves differ.
    """
    modules = alignment.modules(pair)
    if not all(TRAINING in module.settings for module in modules):
        return None
    recorded = modules.map(lambda module: bool(module.settings[TRAINING]))
    models = for_both(lambda role: _model_mode(alignment, pair, role))
    switched = for_both(lambda role: _first_mode(alignment, pair, role) not in (None, models[role]))
    if any(switched) and models.reference == models.candidate:
        return models
    return for_both(lambda role: models[role] if switched[role] else recorded[role])


def _model_mode(alignment: Alignment, pair: CallPair, role: Role) -> bool:
    """The whole model's mode during a pair's call."""
    run = alignment.runs[role]
    if not run.switches_mode:
        return bool(run.module("").settings.get(TRAINING, run.micro_batches[0].train_mode))
    return (alignment.micro_batch(pair, role) or run.training_batches()[0]).train_mode


def _first_mode(alignment: Alignment, pair: CallPair, role: Role) -> bool | None:
    """The whole model's mode when a pair's module was first called. None if the mode never changes."""
    run = alignment.runs[role]
    return run.first_modes.get(pair.calls[role].path) if run.switches_mode else None
