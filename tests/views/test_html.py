"""The HTML report, in a real Chromium."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases.tools import mlp, randn, scaled

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def comparison():
    torch.manual_seed(0)
    reference = nn.Sequential(mlp(nn.Tanh()), mlp(mlp(nn.Tanh())))
    reference.add_module(HOSTILE, nn.Sequential(nn.LayerNorm(16)))
    candidate = copy.deepcopy(reference).bfloat16()
    candidate[2][0].eps = 1e-6
    return gp.compare(reference, candidate, randn(8, 16))


def test_page_holds_no_markup_from_the_user_and_no_address(comparison, tmp_path):
    comparison.save(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert HOSTILE not in text and "&lt;script&gt;alert(1)" in text
    assert "//" not in text.replace("http://www.w3.org/2000/svg", "")
    assert "<script" not in comparison._repr_html_()


def names(page):
    return page.locator(".row .name").all_text_contents()


@pytest.mark.heavy
def test_verdict_plot_tree_and_heat_map(show, comparison):
    page = show(comparison)
    assert page.inner_text("h1").startswith("FAIL")
    tops = [page.locator(part).first.bounding_box()["y"] for part in ("h1", ".finding", "#plot", "#tree", ".heatmap")]
    assert tops == sorted(tops)
    assert f"{HOSTILE}.0" in page.inner_text(".finding")
    assert page.get_attribute("path.gap", "d").count("M") == 1
    assert page.locator(".cell").count() == 8 * 16

    assert names(page) == ["(root)", "0", "1", HOSTILE, f"{HOSTILE}.0"]
    page.locator(".row").nth(1).click()
    assert names(page)[1:5] == ["0", "0.0", "0.1", "0.2"]
    page.keyboard.press("Enter")
    assert "0.0" not in names(page)
    page.fill("#filter", "tanh")
    assert names(page) == ["(root)", "0", "0.1", "1", "1.1", "1.1.1"]
    page.fill("#filter", "")
    page.check("#only")
    assert names(page) == ["(root)", HOSTILE, f"{HOSTILE}.0"]
    page.hover("#plot")
    assert "honest" in page.inner_text("#readout")


@pytest.mark.heavy
def test_other_reports_and_the_notebook_frame(show, comparison):
    x = randn(4, 16)
    failed = show(gp.check_gradients(mlp(scaled(1.01)), x))
    assert failed.locator(".row.differs .name").text_content() == "1" and failed.locator(".cell").count() > 0
    assert show(gp.check_gradients(torch.sin, x)).inner_text("h1").startswith("PASS")
    assert show(gp.check_gradients(lambda x: x + 1e20, x)).inner_text("h1").startswith("INCONCLUSIVE")
    assert show(gp.check(torch.log, x)).locator(".cell").count() > 0
    assert show(comparison, framed=True).frame_locator("iframe").locator(".row").count() == 5


def luminance(colour):
    channels = [int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_contrast(show, comparison, scheme):
    page = show(comparison, scheme)

    def style(selector, key):
        return luminance(page.eval_on_selector(selector, f"e => getComputedStyle(e).{key}"))

    assert (style("body", "backgroundColor") < 0.5) == (scheme == "dark")
    for text, ground in [("h1", "body"), (".verdict", ".verdict"), ("dt", ".finding"), (".finding h2", ".finding")]:
        low, high = sorted((style(text, "color"), style(ground, "backgroundColor")))
        assert (high + 0.05) / (low + 0.05) >= 4.5


@pytest.mark.heavy
def test_five_thousand_sites_start_folded_and_share_one_plot(show, comparison):
    sites = [{"site": "", "type": "Model", "depth": 0, "status": "same"}]
    sites += [
        {"site": f"{i // 50}.{i % 50}", "type": "Linear", "depth": 1 + bool(i % 50), "error": 1e-3, "honest": 2e-3}
        for i in range(5000)
    ]
    page = show(replace(comparison, sites=sites))
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    page.click("#unfold")
    assert page.locator(".row").count() == 5001
    page.fill("#filter", "77.49")
    assert names(page) == ["(root)", "77.0", "77.49"]
