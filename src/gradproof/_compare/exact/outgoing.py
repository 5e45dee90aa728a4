"""Adds up what each site sends back to an input or a weight, while the candidate's shadow runs."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor

from gradproof._compare.alignment import CallPair
from gradproof._compare.exact.expected import Expected
from gradproof._compare.exact.gradient_flow import GradInput
from gradproof._compare.exact.shadows import ShadowValues
from gradproof._compare.roles import Both
from gradproof._numerics import measures
from gradproof._shadow.replay import Watch
from gradproof._shadow.tape import Mark

Listener = Callable[[CallPair, GradInput, Both[Tensor] | None, Tensor | None], None]
"""Gets a gradient on both sides, and the candidate's last part of it, which it may change. It copies what it keeps."""


class Outgoing:
    """Tells a listener of each gradient as soon as it is complete, so that few are held at one time."""

    def __init__(self, expected: Expected, listener: Listener) -> None:
        self._expected, self._listener = expected, listener
        self._never_sent: list[tuple[CallPair, GradInput]] = []

    def add(self, pair: CallPair, gradients: Iterable[GradInput], watch: Watch) -> None:
        """Listen for some of a pair's gradients."""
        for gradient in gradients:
            parts: ShadowValues = {}
            for mark in gradient.candidate:
                watch[mark].append(partial(self._take, pair, gradient, parts, mark))
            if not gradient.candidate:
                self._never_sent.append((pair, gradient))

    def finish(self) -> None:
        """After the pass, tell of the gradients of which the candidate sent no part."""
        for pair, gradient in self._never_sent:
            self._listener(pair, gradient, self._expected.sums(gradient, {}), None)

    def _take(self, pair: CallPair, gradient: GradInput, parts: ShadowValues, mark: Mark, value: Tensor) -> None:
        is_last = len(parts) + 1 == len(gradient.candidate)
        parts[mark] = measures.dense(value) if is_last else measures.dense(value).clone()
        if is_last:
            self._listener(pair, gradient, self._expected.sums(gradient, parts), value)
            parts.clear()
