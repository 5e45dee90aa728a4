"""The plots of a training run in the HTML report."""

import itertools
import json
import math
import re

import pytest

import gradproof as gp
from gradproof._report.report import to_html

HOSTILE = "</script><script>alert(1)</script>"
PLOTS = ["#history-loss", "#history-rate", "#history-gradient_norm", "#history-updates"]
HISTORY = [
    {"step": 0, "loss": 2.0, "rate": 0.0, "gradient_norm": 3.0, "updates": {"fc": 1e-3, HOSTILE: 0.1, "": 1e-5}},
    {"step": 10, "loss": -1 / 3, "rate": 1e-3},
    {"step": 50, "loss": 1.0, "rate": 1e-3, "gradient_norm": 1.0, "updates": {"fc": 0.0, HOSTILE: 0.1, "": 1e-5}},
    {"step": 90, "loss": -math.inf, "rate": 1e-3},
    {"step": 100, "loss": math.nan, "rate": 1e-3, "gradient_norm": math.inf, "updates": {"fc": 0.0, "late": 1e-4}},
]


def finding(kind, **fields):
    return gp.Finding(kind=kind, message="Wrong.", **fields)


def watched(history=HISTORY, findings=(), warnings=()):
    return gp.Report(
        title="run", verdict="fail", summary="", history=history, findings=list(findings), warnings=list(warnings)
    )


TROUBLED = watched(
    findings=[finding("no-step"), finding("stuck", step=50, names=("fc.weight",)), finding("diverged", step=100)],
    warnings=[
        finding("spike", step=0),
        finding("too-fast", step=50, site=HOSTILE),
        finding("too-fast", step=50, site="fc"),
        finding("no-step"),
    ],
)
LABELS = ["2. stuck", "3. diverged", "warning: spike", "2 warnings: too-fast"]


def data_of(report):
    text = re.search(r'<script id="history-data"[^>]*>(.*?)</script>', to_html(report))[1]
    return json.loads(text, parse_constant=pytest.fail)


def test_only_a_report_with_a_history_has_its_plots_and_script():
    for part in ('id="history"', "drawHistory"):
        assert part in to_html(watched()) and part not in to_html(watched([]))


def test_each_plot_has_the_steps_at_which_it_was_measured():
    plots = data_of(watched())["plots"]
    assert plots["loss"]["lines"] == [{"values": [2.0, -0.333333, 1.0, "-inf", "nan"]}]
    assert plots["rate"]["steps"] == [0, 10, 50, 90, 100]
    assert plots["gradient_norm"] == {"steps": [0, 50, 100], "lines": [{"values": [3.0, 1.0, "inf"]}]}
    assert {line["name"]: line["values"] for line in plots["updates"]["lines"]} == {
        "fc": [1e-3, 0.0, 0.0],
        HOSTILE: [0.1, 0.1, None],
        "(root)": [1e-5, 1e-5, None],
        "late": [None, None, 1e-4],
    }


def test_marks_and_named_layers():
    data = data_of(TROUBLED)
    assert [(mark["step"], mark["label"]) for mark in data["marks"]] == list(zip([50, 100, 0, 50], LABELS, strict=True))
    named = [(line["name"], line["namedBy"]) for line in data["plots"]["updates"]["lines"]]
    assert named == [("(root)", None), ("late", None), (HOSTILE, "warning"), ("fc", "finding")]


def test_a_layer_is_named_among_several_models():
    history = [{"step": 0, "updates": {"critic.fc": 0.1, "actor.fc": 0.1}}]
    report = watched(history, [finding("stuck", names=("fc.weight",), evidence={"model": "critic"})])
    named = [(line["name"], line["namedBy"]) for line in data_of(report)["plots"]["updates"]["lines"]]
    assert named == [("actor.fc", None), ("critic.fc", "finding")]


def test_page_holds_no_markup_from_the_user_and_no_address():
    text = to_html(TROUBLED)
    assert "<script>alert" not in text
    assert "//" not in text.replace("http://www.w3.org/2000/svg", "")


def boxes(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(each => each.getBoundingClientRect().toJSON())")


def overlap(a, b):
    return a["left"] < b["right"] and b["left"] < a["right"] and a["top"] < b["bottom"] and b["top"] < a["bottom"]


def assert_legible(page):
    """In each plot, every text and line lies inside it, and no text covers another."""
    assert not re.search("NaN|Infinity|undefined", page.inner_html("#history"))
    for plot in PLOTS:
        (frame,) = boxes(page, plot)
        texts = boxes(page, f"{plot} text")
        assert not any(overlap(a, b) for a, b in itertools.combinations(texts, 2))
        for box in texts + boxes(page, f"{plot} .series"):
            assert frame["left"] - 1 <= box["left"] and box["right"] <= frame["right"] + 1
            assert frame["top"] - 1 <= box["top"] and box["bottom"] <= frame["bottom"] + 1


def resize(page, width):
    page.set_viewport_size({"width": width, "height": 1400})
    page.wait_for_function("() => byId('history-loss').viewBox.baseVal.width === byId('history-loss').clientWidth")


@pytest.mark.heavy
@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_plots_marks_and_pointing(show, scheme, width):
    page = show(TROUBLED, scheme)
    resize(page, width)
    assert_legible(page)

    for plot in PLOTS:
        assert page.locator(f"{plot} .label text").all_text_contents() == LABELS
    marks = [sorted(box["x"] for box in boxes(page, f"{plot} .mark")) for plot in PLOTS]
    assert marks == [marks[0]] * 4
    # The loss is finite up to step 50, which is halfway along the axis, however many points lie before it.
    start, _, middle, end = marks[0]
    assert middle == pytest.approx((start + end) / 2, abs=1)
    loss = page.get_attribute("#history-loss .series path", "d")
    xs = [float(x) for x in re.findall(r"[ML]([\d.]+)", loss)]
    assert [100 * (x - xs[0]) / (xs[-1] - xs[0]) for x in xs] == pytest.approx([0, 10, 50, 90, 100], abs=0.1)

    off_scale = [page.locator(f"{plot} .off-scale").all_text_contents() for plot in PLOTS]
    assert off_scale == [["nan", "-inf"], [], ["inf"], ["0"]]
    strokes = page.eval_on_selector_all("#history-updates .series", "all => all.map(e => getComputedStyle(e).stroke)")
    assert len(strokes) == 4 and len(set(strokes)) == 3

    page.locator("#history-updates").scroll_into_view_if_needed()
    (line,) = boxes(page, "#history-updates .series.of-warning")
    page.mouse.move(line["left"] + 0.7 * line["width"], line["top"])
    assert page.inner_text("#readout-updates") == f"{HOSTILE}, step 50: 0.1"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "values", [[0.5], [0.0] * 3, [-2.5] * 3, [1.0, 1.000001], [math.nan] * 2, [1e-30, 0.0, 1e38], [-1e30, 12345.6]]
)
def test_odd_series(show, values):
    history = [
        {"step": 10**6 + step, "loss": value, "rate": abs(value), "updates": {"fc": abs(value)}}
        for step, value in enumerate(values)
    ]
    page = show(watched(history))
    resize(page, 360)
    assert_legible(page)
    assert "not measured" in page.text_content("#history-gradient_norm")
    assert page.locator("#history .series").count() == 3
    if len(values) == 1:
        assert page.locator("#history .dots").count() == 3


@pytest.mark.heavy
def test_each_gradient_norm_that_was_read_is_a_dot(show):
    page = show(watched([{"step": step, "loss": 1.0, "gradient_norm": 1.0 + step} for step in (0, 1, 64, 65)]))
    assert page.get_attribute("#history-gradient_norm .dots", "d").count("M") == 4
    assert page.locator("#history-loss .dots").count() == 0


@pytest.mark.heavy
def test_many_layers_and_many_warnings_at_one_step(show):
    layers = {f"layers.{index}": 1e-5 * (index + 1) for index in range(300)}
    history = [{"step": step**2, "loss": 1 / (step + 1), "updates": layers} for step in range(100)]
    page = show(watched(history, warnings=[finding(f"kind-{index}", step=20_000) for index in range(12)]))
    assert_legible(page)
    assert page.locator("#history-updates .layer").count() == 300
    assert [page.locator(f"{plot} .mark").count() for plot in PLOTS] == [12] * 4
    assert [page.locator(f"{plot} .label").count() for plot in PLOTS] == [12, 0, 0, 0]
