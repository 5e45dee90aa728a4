"""What an explanation calls its columns and its target, and what its report says of each row."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gradproof as gp

NAMES = ["age", "income", "debt"]


def texts(explanation, feature=0):
    return [token["text"] for token in explanation.to_dict()["rows"][0]["features"][feature]["tokens"]]


def label(explanation):
    return explanation.to_dict()["rows"][0]["label"]


def frame(values):
    return SimpleNamespace(columns=NAMES, to_numpy=lambda: np.array(values))


def test_columns_are_named(tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    assert texts(gp.explain(model, x)) == ["[0]", "[1]", "[2]"]
    for columns in (NAMES, {"input": NAMES}, {"args[0]": iter(NAMES)}):
        explanation = gp.explain(model, x, columns=columns)
        assert texts(explanation) == NAMES and "income (" in str(explanation)
    explanation.save(tmp_path / "a.html")
    assert ">income<" in (tmp_path / "a.html").read_text()
    wide = [f"c{number}" for number in range(70)]
    assert texts(gp.explain(nn.Linear(70, 2), torch.ones(1, 70), columns=wide)) == wide


def test_a_data_frame_brings_its_names():
    model = nn.Linear(3, 1).double()
    for args, kwargs in [(frame([[1, 2, 3]]), None), ((), {"input": frame([[1, 2, 3]])})]:
        explanation = gp.explain(model, args, kwargs)
        (scores,) = explanation.attributions.values()
        assert texts(explanation) == NAMES and torch.allclose(scores, model.weight * torch.tensor([1, 2, 3]))
    with pytest.raises(gp.GradproofError, match="does not hold numbers"):
        gp.explain(model, frame([["a", 2, 3]]))


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (NAMES, "fits both"),
        (NAMES[:2], "no float input"),
        ("age", "a list of names"),
        ({"c": NAMES}, "no input"),
        ({"b": NAMES[:2]}, "2 names for the 3 columns"),
    ],
)
def test_columns_that_do_not_fit(columns, words):
    with pytest.raises(gp.GradproofError, match=words):
        gp.explain(lambda a, b: (a * b).sum(1), (torch.ones(2, 3), torch.ones(2, 3)), columns=columns)


def test_a_single_logit_is_no_class():
    x = torch.randn(4, 3)
    for options in ({}, {"target": 0}, {"target": "all"}, {"log_probability": True}):
        assert label(gp.explain(nn.Linear(3, 1), x, **options)) == "the output"
    assert label(gp.explain(lambda x: x.sum(1), x)) == "the output"
    assert label(gp.explain(nn.Linear(3, 2), x, target=0)) == "class 0"
    with pytest.raises(gp.GradproofError, match="Leave target= out"):
        gp.explain(nn.Linear(3, 1), x, target=1)


@pytest.mark.parametrize(("name", "shown"), [("LABEL_0", "the output"), ("toxic", "toxic")])
def test_a_single_logit_keeps_a_name_of_its_own(name, shown):
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, hidden_dim=8, n_layers=1, n_heads=1, id2label={0: name})
    assert label(gp.explain(transformers.DistilBertForSequenceClassification(config), torch.tensor([[3, 4]]))) == shown


def test_each_row_is_accounted_for():
    def function(x):
        return x[:, 0] + (x[:, 0] > 2)

    report = gp.explain(function, torch.tensor([[1.0], [3.0], [0.5]])).report
    assert [(row["name"], row["status"]) for row in report.coverage] == [
        ("row 0", "verified"),
        ("row 1", "not checked"),
        ("row 2", "verified"),
    ]
    assert report.verdict == "inconclusive" and not report.notes
    report = gp.explain(function, torch.tensor([[1.0], [0.5]]), tolerance=0.02).report
    assert report.resolution == 0.02 and "2 rows" in report.summary
