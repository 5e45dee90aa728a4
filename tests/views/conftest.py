"""A real Chromium, which fails a test on a dialog, a script's error or a request."""

import shutil

import pytest

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need Chromium on the PATH; on Debian, apt-get install chromium."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    trouble = []

    def show(report, scheme="light", framed=False):
        file = tmp_path / "report.html"
        file.write_text(report._repr_html_()) if framed else report.save(file)
        page = browser.new_page(color_scheme=scheme, offline=True)
        page.on("dialog", lambda dialog: (trouble.append("dialog"), dialog.dismiss()))
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
        page.goto(file.as_uri())
        return page

    yield show
    assert trouble == []
