"""Why a gradient is wrong under reentrant checkpointing, when it is right with the same code run plainly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradproof import _torch
from gradproof._run import frames
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Load, Place


class CheckpointAdvice(NamedTuple):
    """The end of a message, and the checkpoint that it is about if that is known."""

    words: str
    place: Place | None


class _Checkpoint(NamedTuple):
    place: Place
    has_node: bool
    keeps_draws: bool


class _Listener(_torch.FunctionListener):
    def __init__(self, subject: Subject) -> None:
        self.checkpoints: list[_Checkpoint] = []
        self._sites = subject.sites

    @contextmanager
    def around_forward(self, call: _torch.FunctionCall) -> Iterator[None]:
        if call.is_checkpoint and call.grad_enabled:
            place = Place(self._sites.stack, frames.current_line())
            self.checkpoints.append(_Checkpoint(place, call.makes_node, call.preserves_rng_state))
        yield


def advise(subject: Subject, recording: Recording) -> CheckpointAdvice:
    """Run the forward once more, to see how each checkpoint is called."""
    listener = _Listener(subject)
    subject.reset()
    with _torch.eager(), _torch.FUNCTIONS.installed_if_working(listener), subject.followed():
        subject.forward()
    checkpoints = listener.checkpoints

    if detached := [each for each in checkpoints if not each.has_node]:
        words = "a reentrant checkpoint has no argument that requires a gradient, so it makes none"
        return CheckpointAdvice(f"{words}. Use use_reentrant=False", detached[0].place)
    draws = any(isinstance(entry, Load) and entry.random for entry in recording.tape.entries)
    if redrawn := [each for each in checkpoints if draws and not each.keeps_draws]:
        words = "a checkpoint computes its part again with other random numbers. Keep preserve_rng_state=True"
        return CheckpointAdvice(words, redrawn[0].place)
    state = "an attribute, a flag or a random generator of its own" if draws else "an attribute or a flag"
    words = (
        "it is right without checkpointing, so a checkpoint computes something else in the backward than in the "
        f"forward. Look for state that changes in between, such as {state}, and pass it as an argument"
    )
    places = {each.place for each in checkpoints}
    return CheckpointAdvice(words, places.pop() if len(places) == 1 else None)
