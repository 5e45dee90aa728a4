"""`gradproof explain`, and the tables that it reads."""

import csv
import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

from gradproof import GradproofError
from gradproof._cli import app
from gradproof._cli.tables import read_column
from tests.cases.tools import ROOT

TEXTS = ["Café, très bon; oui", 'A "fine"\nfilm']


def run(*words, **options):
    return CliRunner().invoke(app, ["explain", *map(str, words)], **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "not"]
    sizes = {
        "dim": 16,
        "hidden_dim": 16,
        "n_layers": 1,
        "n_heads": 2,
        "max_position_embeddings": 8,
        "initializer_range": 0.3,
    }
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=len(words), id2label={0: "NO", 1: "YES"}, **sizes)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return f"hf:{folder}"


def test_text(model, tmp_path):
    result = run(model, "--text", "not good", "--target", "yes", "--html", tmp_path / "out.html")
    assert result.exit_code == 0 and "Row 0: YES" in result.stdout and "[CLS] not (" in result.stdout
    assert ">good</span>" in (tmp_path / "out.html").read_text()
    coloured = run(model, "--text", "not good", env={"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"})
    assert "\x1b[30;48;2;" in coloured.stdout


def test_data(model, tmp_path):
    (tmp_path / "rows.csv").write_text("Reviews\n\nid;Review\n1;good film\n2;\n3;" + "bad " * 20 + "\n4;not bad\n")
    result = run(model, "--data", tmp_path / "rows.csv", "--column", "review", "--target", "all", "--json", "-")
    found = json.loads(result.stdout)
    assert [(row["line"], row["label"]) for row in found["rows"]] == [
        (n, label) for n in (4, 6, 7) for label in ("NO", "YES")
    ]
    assert result.exit_code == 0 and found["notes"] == [
        "Rows without a text were left out: 1.",
        "Cut to the model's length: row 1.",
    ]


def test_a_model_with_its_own_inputs():
    assert run(f"{ROOT / 'examples' / 'port.py'}:reference", "--tolerance", 0.1).exit_code == 0


def test_misuse(model):
    for words, message in [
        ([], "needs --text"),
        (["--text", " "], "is empty"),
        (["--text", "a", "--target", "maybe"], "The closest: "),
        (["--data", "absent.csv"], "Cannot read"),
    ]:
        result = run(model, *words)
        assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("above", ["", "sep={0}\n", "My text, from Monday{0}{0}\n{0}{0}\n"])
def test_as_spreadsheets_save_it(above, separator, encoding, tmp_path):
    quoted = [text.replace('"', '""') for text in TEXTS]
    text = above + 'id{0} Text {0}note\n1{0}"{1}"{0}a\n{0}{0}\n\n2{0}"{2}"\n'
    (tmp_path / "a.csv").write_text(text.format(separator, *quoted), encoding, newline="\r\n")
    assert [cell for _, cell in read_column(str(tmp_path / "a.csv"), "text", None, [])] == TEXTS


@pytest.mark.parametrize(
    "table",
    [
        "Exported,2024-01-05\nid,text\n1,good\n",
        "Source,survey\n\nid,text\n1,good\n",
        "Reviews\nid,text\n1,good\n",
        "Reviews of May\ntext\ngood\n",
        "sep=;\ntext\ngood\n",
        "Reviews\n\ntext\ngood\n",
        "text,2023,2024\ngood,1,2\n",
        "type,text\ntext,good\n",
        pytest.param(f'html,text\n"{"a, " * 70_000}",good\n', id="long cell"),
    ],
)
def test_what_is_above_or_beside_the_column_does_not_matter(table, tmp_path):
    (tmp_path / "a.csv").write_text(table)
    limit = csv.field_size_limit()
    assert [cell.text for cell in read_column(str(tmp_path / "a.csv"), "text", None, [])] == ["good"]
    assert csv.field_size_limit() == limit


def test_a_lone_column_and_a_named_encoding(tmp_path):
    (tmp_path / "a.csv").write_text("text\nはい, そう; です\n", "shift_jis")
    assert read_column(str(tmp_path / "a.csv"), "text", "shift_jis", []) == [(2, "はい, そう; です")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"id,texts\n1,a", "The closest: texts"),
        (b"id,type,content\n1,text,good\n2,image,cat.png", "--column: id, type, content. Line 2 has that word"),
        (b"type;content\nimage;cat.png\nText;good\ntext;dull", "Line 3 .* looks like data"),
        (b"Export\n\n,type,content\n0,text,good\n1,text,dull", "Line 4 .* looks like data"),
        (b"type,content\n\ntext,good\n\ntext,dull\n\n", "Line 3 .* looks like data"),
        (b"id;content\na;sound, text, and film\nb;one, two, three", "Line 2 .* looks like data"),
        (b'id,content\n1,"a long\ntext\nin lines"\n', "Line 3 .* looks like data"),
        (b"type,content\ntext\nimage,cat.png", "Line 2 .* looks like data"),
        (b"type\nimage\ntext\nsound", "Line 3 .* looks like data"),
        (b"id,text\n1,a, b", "Line 2 .* more cells"),
        (b'id,text\n1,"a\n2,b', "Line 2 .* quotes"),
        (b"text,text\na,b", "2 columns"),
        (b"id,text\n1,", "is empty"),
        (b"PK\3\4\x14\0\0\0", "as CSV"),
    ],
)
def test_bad_tables(content, words, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(GradproofError, match=words):
        read_column(str(tmp_path / "a.csv"), "text", None, [])
