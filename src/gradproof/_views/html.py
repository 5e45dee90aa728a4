"""The HTML view: one file that needs no network. Text from the user's code is only ever text."""

import functools
import json
from collections.abc import Mapping
from html import escape
from importlib import resources
from typing import Any

from gradproof._views import coverage, history, terminal


def page(report: Mapping[str, Any]) -> str:
    """The report as a whole document."""
    findings = [
        {**finding, "facts": list(terminal.facts(finding)), "heatmap": finding["evidence"].get("heatmap")}
        for finding in report["findings"]
    ]
    for_script = {
        "sites": report["sites"],
        "drift": report["drift"],
        "faulty": [terminal.sites_of(finding) for finding in findings],
        "heatmaps": [finding["heatmap"] for finding in findings],
    }
    text: str = template("report.html").render(
        report=report,
        findings=findings,
        warnings=[{**warning, "facts": list(terminal.facts(warning))} for warning in report["warnings"]],
        covered=coverage.one_line(report["coverage"]),
        coverage=coverage.groups(report["coverage"]),
        grid=terminal.grid(report["grid"]),
        measured=any("error" in site for site in report["sites"]),
        data=_script_data(for_script),
        history_data=_script_data(history.for_script(report)) if report["history"] else None,
        style=asset("report.css"),
        script=asset("report.js"),
        history_script=asset("history.js") if report["history"] else None,
    )
    return text


def _script_data(data: Mapping[str, Any]) -> str:
    """JSON that can stand in a script element, since no "</script>" in it can end that."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def frame(document: str) -> str:
    """A page in a frame of its own, so that it and a notebook leave each other's styles alone."""
    style = "width:100%;height:640px;border:0;resize:vertical"
    attributes = f'title="gradproof report" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {attributes} srcdoc="{escape(document)}"></iframe>'


def asset(name: str) -> str:
    """The text of a file in this package."""
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def template(name: str) -> Any:
    """A template that escapes all that it is given."""
    import jinja2  # late, since the pytest plugin loads this module into every test run

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["printable"] = terminal.printable
    return environment.get_template(name)
