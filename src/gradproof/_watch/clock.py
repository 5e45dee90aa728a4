"""Counts the steps of a run, and chooses those in which to look."""

from gradproof._watch.registry import Stepper

FIRST_LOOKS = 16
DEFAULT_EVERY = 64

_FIRST_DEEP_LOOKS = 3
_MOST_DEEP_LOOKS = 24
_LOOKS_AFTER_A_CHANGE = 4
_SPARE_LOOKS = 48
_STEPS_FOR_A_SPARE_LOOK = 25
_MOST_BACKWARDS = 512
"""A look ends after this many backwards, since a loop that never steps would never end it."""


def is_planned_look(step: int, every: int = DEFAULT_EVERY) -> bool:
    """Two in a row, since some laws are about what one step leaves to the next. A short run gets a pair of its own."""
    return step < FIRST_LOOKS or step % every < 2 or step - 2 * FIRST_LOOKS in (0, 1)


class Clock:
    """A step ends when all optimizers that took part in the last one have updated, or one updates again.

    Attributes:
        step: The number of the present step, from 0.
        looking: Whether values are read in it, and `began_looking` whether they were at its start.
        deep: Whether it is a deep look.
        looks: How many steps have been looks.
    """

    def __init__(self, every: int) -> None:
        self.step = 0
        self.looking = self.began_looking = self.deep = True
        self.looks = 1
        self._every = every
        self._updated: set[Stepper] = set()
        self._expected: set[Stepper] = set()
        self._look_until = FIRST_LOOKS
        self._deep_until = _FIRST_DEEP_LOOKS
        self._deep_looks = self._extra_looks = self._backwards = 0

    def expect(self, stepper: Stepper) -> None:
        """An optimizer has been made, so the step is not over without it."""
        self._expected.add(stepper)

    def has_updated(self, stepper: Stepper) -> bool:
        """Whether an optimizer has had its turn in this step."""
        return stepper in self._updated

    def count_update(self, stepper: Stepper) -> bool:
        """Returns whether the step is over."""
        self._updated.add(stepper)
        return all(each in self._updated or each.optimizer() is None for each in self._expected)

    def count_backward(self) -> None:
        """Note a backward of this step."""
        self._backwards += 1
        if self._backwards > _MOST_BACKWARDS:
            self.looking = self.deep = False

    def look_again(self) -> None:
        """A law suspects something, and needs the next step to be sure."""
        self._look_until = max(self._look_until, self.step + 2)

    def look_deeply(self) -> None:
        """A law needs to know how the loss of the next step comes about."""
        self.look_again()
        self._deep_until = max(self._deep_until, self.step + 2)

    def note_change(self) -> None:
        """The run has another mode, optimizer or set of frozen weights, which is when new mistakes begin."""
        self._look_until = max(self._look_until, self.step + 1 + _LOOKS_AFTER_A_CHANGE)

    def advance(self) -> None:
        """Begin the next step."""
        self.step += 1
        self._expected, self._updated, self._backwards = self._updated, set(), 0
        is_planned = is_planned_look(self.step, self._every)
        can_spare = self._extra_looks < _SPARE_LOOKS + self.step // _STEPS_FOR_A_SPARE_LOOK
        self.looking = is_planned or (self.step < self._look_until and can_spare)
        self.deep = self.looking and self.step < self._deep_until and self._deep_looks < _MOST_DEEP_LOOKS
        self.began_looking = self.looking
        self.looks += self.looking
        self._extra_looks += self.looking and not is_planned
        self._deep_looks += self.deep
