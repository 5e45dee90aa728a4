"""A long prefix of the names is shortened on the terminal, and nowhere else."""

import re

import pytest
import torch

import gradproof as gp
from gradproof._views import terminal
from tests.cases.tools import Net, mlp, only_finding, passes

PREFIX = "task.wrapped.network"


def text(names, known=(), message="Wrong.", notes=()):
    finding = gp.Finding(kind="never-stepped", message=message, site=names[0], names=tuple(names))
    sites = [{"site": name, "type": "Linear", "depth": 1} for name in known]
    return str(gp.Report(title="t", verdict="fail", summary="1.", findings=[finding], sites=sites, notes=list(notes)))


def layers(prefix):
    return [f"{prefix}.layers.{number}.weight" for number in range(4)]


def test_the_short_name_works_in_allow():
    model = Net(lambda self, x: self.layers(x), layers=mlp(torch.sin, lambda x: x * x.detach(), width=2))
    for name in reversed(PREFIX.split(".")):
        model = Net(lambda self, x, name=name: getattr(self, name)(x), **{name: model})
    report = gp.check_gradients(model, torch.ones(2))
    assert str(report).count(PREFIX) == 1 and f"* stands for {PREFIX}\n" in str(report)
    site = only_finding(report, "cut-gradient").site
    assert site == report.to_dict()["findings"][0]["site"] == f"{PREFIX}.layers.3"
    assert re.search(r"\n +site +(\S+)", str(report))[1] == "*.layers.3"
    passes(gp.check_gradients(model, torch.ones(2), allow=["*.layers.3"]))


def test_a_name_outside_the_prefix_stays_whole():
    shown = text([*layers(PREFIX), "task.head.weight"])
    assert "*.layers.3.weight, task.head.weight" in shown


def test_keys_in_quotes_and_longer_names_stay_whole():
    message = f"It has 'module.{PREFIX}.a' and old_{PREFIX}.a, not '{PREFIX}.a'."
    shown = " ".join(text(layers(PREFIX), message=message).split())
    assert message in shown and "*.layers.0" in shown


@pytest.mark.parametrize(
    "shown",
    [
        text(layers("model.decoder")),
        text([f"{PREFIX}.layers.0"]),
        text(layers(PREFIX), known=["teacher.layers.0.weight"]),
        text(layers(PREFIX), known=[f"{PREFIX}.inner.layers.0.weight"]),
        text(layers(PREFIX), known=[f"other.{number}" for number in range(9)]),
        text(layers(PREFIX), notes=["allow=['*.act'] matched no finding."]),
        text([f"blocks.0.attention.{name}.weight" for name in "qkvo"]),
    ],
    ids=["short", "said once", "a twin", "a twin within", "a small part", "the user's glob", "an index"],
)
def test_what_is_left_alone(shown):
    assert "stands for" not in shown and "*.layers" not in shown


def test_the_prefix_stays_text():
    assert "* stands for [bold]wrapped_model(+\n" in text(layers("[bold]wrapped_model(+"))


def test_the_table_of_a_trace():
    sites = [{"site": f"{PREFIX}.layers.{number}", "type": "Linear", "depth": 0} for number in range(4)]
    table = terminal.site_table(sites)
    assert "\n*.layers.3  Linear" in table and table.endswith(f"* stands for {PREFIX}")
