"""Lets the same pages read well in the repository and on the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

README = Path(__file__).parents[2] / "README.md"


def on_files(files, config):
    """The README is the home page."""
    text = README.read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=text))
    return files


def on_page_markdown(markdown, **_):
    """Links to the README follow it there."""
    return re.sub(r"\]\(\.\./((?:\.\./)*)README\.md", r"](\1index.md", markdown)
