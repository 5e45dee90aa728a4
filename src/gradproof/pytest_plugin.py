"""The pytest plugin.

pytest loads it into every test run of an environment that has gradproof installed, so it must never break one. It
imports nothing outside the standard library, and uses only what old releases of pytest and pluggy have too.
"""

from __future__ import annotations

import hashlib
import itertools
import linecache
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

import pytest

from gradproof._overrides import OVERRIDES
from gradproof._report import Report

_CHANGED_SETTINGS = "gradproof changed settings"
"""The key of a test's user property. Those reach the summary even from the workers of pytest-xdist."""

_LONGEST_FOLDER_NAME = 80
_HASH_DIGITS = 8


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
    paths = _snapshot_paths(request)

    def check(model: Any, args: Any, kwargs: Any = None, *, loss: Callable[[Any], Any] | None = None) -> Report:
        __tracebackhide__ = True
        from gradproof._traces import snapshot

        update = request.config.getoption("--gradproof-update")
        report, changed = snapshot.check(next(paths), model, args, kwargs, loss, update)
        if changed is not None:  # not a warning, which many projects turn into a failure
            request.node.user_properties.append((_CHANGED_SETTINGS, changed))
        if not report.ok:
            advice = "Seed the weights and the inputs. If the change is meant, run pytest with --gradproof-update."
            raise AssertionError(f"{report}\n\n{advice}")
        return report

    return check


def _snapshot_paths(request: pytest.FixtureRequest) -> Iterator[Path]:
    """A folder for each snapshot that one test takes."""
    folder = request.path.parent / "gradproof_snapshots" / request.path.stem
    name = _folder_name(request.node.nodeid.partition("::")[2] or request.node.name)
    yield folder / name
    for number in itertools.count(1):
        yield folder / f"{name}.{number}"


def _folder_name(test: str) -> str:
    """Two tests must not share a folder, even on a file system that ignores case. So a changed name gets a hash."""
    safe = re.sub(r"[^a-z0-9_]+", "-", test.lower())[:_LONGEST_FOLDER_NAME].strip("-")
    if safe == test:
        return test
    return f"{safe}-{hashlib.sha256(ascii(test).encode()).hexdigest()[:_HASH_DIGITS]}"


def pytest_configure(config: pytest.Config) -> None:
    before = OVERRIDES.seed, OVERRIDES.exhaustive

    def restore() -> None:
        OVERRIDES.seed, OVERRIDES.exhaustive = before

    config.add_cleanup(restore)
    OVERRIDES.seed = config.getoption("--gradproof-seed")
    OVERRIDES.exhaustive = config.getoption("--gradproof-exhaustive")


def pytest_report_header() -> str | None:
    settings = []
    if OVERRIDES.seed is not None:
        settings.append(f"seed {OVERRIDES.seed}")
    if OVERRIDES.exhaustive:
        settings.append("exhaustive")
    return f"gradproof: {', '.join(settings)}" if settings else None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Tell of changed settings that failed no snapshot, since nobody reads the report of a test that passes."""
    lines = [
        f"{report.nodeid}: {words}"
        for report in terminalreporter.stats.get("passed", ())
        for key, words in getattr(report, "user_properties", ())
        if key == _CHANGED_SETTINGS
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
        for report in _asserted_reports(error):
            if str(report) not in str(error):
                error.add_note(f"\n{report}")


def _asserted_reports(error: AssertionError) -> list[Report]:
    """The reports that did not pass and that the failed statement used."""
    trace = _innermost(error.__traceback__)
    if trace is None:
        return []
    line = linecache.getline(trace.tb_frame.f_code.co_filename, trace.tb_lineno)
    identifiers = re.findall(r"\w+", line)
    reports: dict[int, Report] = {}
    for name, value in trace.tb_frame.f_locals.items():
        if not isinstance(value, Report) or value.ok:
            continue
        # pytest rewrites an assert so that each intermediate value has a local such as "@py_assert1".
        if name.startswith("@") or name in identifiers:
            reports[id(value)] = value
    return list(reports.values())


def _innermost(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise pytest.UsageError(f"--gradproof-seed takes a whole number from 0 to 2**63 - 1, not {text!r}.")
    return int(text)
