"""The pytest plugin.

pytest loads it into every test run of an environment that has gradproof installed, so it must never break one. It
imports nothing outside the standard library, and uses only what old releases of pytest and pluggy have too.
"""

from __future__ import annotations

import hashlib
import itertools
import linecache
import re
from collections.abc import Callable
from typing import Any

import pytest

from gradproof._overrides import OVERRIDES
from gradproof._report import Report

_CHANGED = "gradproof changed settings"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradproof")
    group.addoption("--gradproof-seed", type=_seed, metavar="N", help="use this seed for every gradproof check")
    group.addoption(
        "--gradproof-exhaustive",
        action="store_true",
        help="also compare the whole Jacobian in every gradient check that is small enough",
    )
    group.addoption("--gradproof-update", action="store_true", help="rewrite the sketches of gradproof_snapshot")


@pytest.fixture
def gradproof_snapshot(request: pytest.FixtureRequest) -> Callable[..., Report]:
    """A function `(model, args, kwargs=None, *, loss=None)` that fails the test if the model's numbers have changed.

    The sketch lies in `gradproof_snapshots` beside the test's file, and `--gradproof-update` writes it.
    """
    name = request.node.nodeid.partition("::")[2] or request.node.name
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:80].strip("-")
    # Two names must not share a folder, even on a file system that ignores case.
    stem = name if name == plain else f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
    folder = request.path.parent / "gradproof_snapshots" / request.path.stem
    numbers = itertools.count()

    def check(model: Any, args: Any, kwargs: Any = None, *, loss: Callable[[Any], Any] | None = None) -> Report:
        __tracebackhide__ = True
        from gradproof._traces import snapshot

        path = folder / (f"{stem}.{number}" if (number := next(numbers)) else stem)
        update = request.config.getoption("--gradproof-update")
        report, changed = snapshot.check(path, model, args, kwargs, loss, update)
        if changed is not None:  # not a warning, which many projects turn into a failure
            request.node.user_properties.append((_CHANGED, changed))
        if not report.ok:
            advice = "Seed the weights and the inputs. If the change is meant, run pytest with --gradproof-update."
            raise AssertionError(f"{report}\n\n{advice}")
        return report

    return check


def pytest_configure(config: pytest.Config) -> None:
    before = OVERRIDES.seed, OVERRIDES.exhaustive

    def restore() -> None:
        OVERRIDES.seed, OVERRIDES.exhaustive = before

    config.add_cleanup(restore)
    OVERRIDES.seed = config.getoption("--gradproof-seed")
    OVERRIDES.exhaustive = config.getoption("--gradproof-exhaustive")


def pytest_report_header() -> str | None:
    settings = [f"seed {OVERRIDES.seed}"] * (OVERRIDES.seed is not None) + ["exhaustive"] * OVERRIDES.exhaustive
    return f"gradproof: {', '.join(settings)}" if settings else None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Tell of changed settings that failed no snapshot, since nobody reads the report of a test that passes."""
    lines = [
        f"{report.nodeid}: {words}"
        for report in terminalreporter.stats.get("passed", ())
        for key, words in getattr(report, "user_properties", ())
        if key == _CHANGED
    ]
    if lines:
        terminalreporter.section("gradproof: settings differ from the snapshots, with no effect found")
        for line in [*dict.fromkeys(lines), "If that is meant, run pytest with --gradproof-update."]:
            terminalreporter.line(line)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> None:
    """Attach the whole report to a failed `assert`, of which pytest itself shows only a shortened line."""
    error = call.excinfo.value if call.excinfo is not None else None
    if isinstance(error, AssertionError):
        for report in _asserted(error):
            if str(report) not in str(error):
                error.add_note(f"\n{report}")


def _asserted(error: AssertionError) -> list[Report]:
    """The reports in the failed statement: those that pytest's explanation of it mentions."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    values = trace.tb_frame.f_locals.items() if trace is not None else ()
    reports = {name: value for name, value in values if isinstance(value, Report) and not value.ok}
    line = _statement(trace)
    used = [report for name, report in reports.items() if name.startswith("@") or name in line]
    return list({id(report): report for report in used}.values())


def _statement(trace: Any) -> list[str]:
    """The words of the line that failed."""
    return re.findall(r"\w+", linecache.getline(trace.tb_frame.f_code.co_filename, trace.tb_lineno)) if trace else []


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise pytest.UsageError(f"--gradproof-seed takes a whole number from 0 to 2**63 - 1, not {text!r}.")
    return int(text)
