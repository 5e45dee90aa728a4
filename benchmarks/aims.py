"""Holds each measured figure to its aim. A benchmark lists its misses as it ends, and the scoreboard collects them."""

import atexit
import math

PREFIX = "Falls short: "

_misses: list[str] = []


def hold(what: str, value: float, *, least: float = -math.inf, most: float = math.inf) -> None:
    if not least <= value <= most:
        aim = f"at most {most:g}" if least == -math.inf else f"at least {least:g}"
        _misses.append(f"{PREFIX}{what} is {value:.4g}; the aim is {aim}.")


@atexit.register
def _list_misses() -> None:
    if _misses:
        print("", *_misses, sep="\n")
