"""`gradproof ties`, and its files of rules."""

import json

import pytest
from typer.testing import CliRunner

from gradproof import GradproofError
from gradproof._cli import app
from gradproof._cli.files import read_rules

MODEL = "tests.cli.test_ties:model"
RULES = {"head.*": {"decay_mult": 0}, "*": {"decay_mult": 1.5}}


def model():
    from tests.cases.decoder import build, tokens

    return build(), (tokens(1, 4),)


def run(*words):
    return CliRunner().invoke(app, ["ties", MODEL, *map(str, words)])


def test_ties(tmp_path):
    result = run("--tie", "embed.weight, head.weight", "--shares", "--json", "-")
    (tie,) = json.loads(result.stdout)["ties"]
    assert result.exit_code == 0 and sum(tie["shares"].values()) == pytest.approx(1)
    assert run("--tie", "layers.0,layers.1").exit_code == 1 and run("--tie", "a,b").exit_code == 2
    (tmp_path / "rules.json").write_text(json.dumps(RULES))
    result = run("--rules", tmp_path / "rules.json", "--html", tmp_path / "out.html")
    assert (
        result.exit_code == 1
        and "rule-conflict" in result.stdout
        and "rule-conflict" in (tmp_path / "out.html").read_text()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps({"rules": RULES}, indent=1)),
        ("a.toml", '# first match wins\n"head.*" = {decay_mult = 0}\n"*" = {decay_mult = 1.5}\n'),
        ("a.txt", '[rules."head.*"]\ndecay_mult = 0\n\n[rules."*"]\ndecay_mult = 1.5'),
    ],
)
def test_rules_keep_their_order(name, text, encoding, tmp_path):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert list(read_rules(str(tmp_path / name)).items()) == list(RULES.items())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[head.weight]\nlr_mult = 2", "in quotes"),
        ('{"a": 2}', "not a rule"),
        ("", "is empty"),
        ("{}", "no rules"),
        ('{"a": {}, "a": {"lr_mult": 1}}', "two different"),
    ],
)
def test_bad_rules(text, words, tmp_path):
    (tmp_path / "rules").write_text(text)
    with pytest.raises(GradproofError, match=words):
        read_rules(str(tmp_path / "rules"))
