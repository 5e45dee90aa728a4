"""The examples in the docs run and print what they show, and every link within the project leads somewhere."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import gradproof as gp
from gradproof._traces.capture.recorder import Recorder
from gradproof._traces.trace import Trace
from gradproof._watch.api import Watcher
from tests.cases.pages import blocks_of, follow, in_a_shell, in_this_process, shows
from tests.cases.tools import ROOT

README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
FAULTS = ROOT / "docs" / "faults-found.md"
RECIPES = sorted((ROOT / "docs" / "recipes").glob("*.md"))
REFERENCE = [page for page in sorted((ROOT / "docs").glob("*.md")) if page not in (TUTORIAL, FAULTS)]
PAGES = [README, TUTORIAL, FAULTS, *RECIPES, *REFERENCE]
MARKS = {"shipping.md": pytest.mark.heavy}  # it needs Flax, torchao and onnxscript


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=MARKS.get(page.name, ())) for page in REFERENCE if "```python" in page.read_text()],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    assert "assert " in script.read_text()
    names = {"__name__": "example"}
    exec(compile(script.read_text(), script, "exec"), names)
    for name, value in names.items():
        if name.startswith("test_"):
            value()


@pytest.mark.heavy
def test_the_faults_in_other_libraries_reproduce(tmp_path):
    """`make test-all` puts the releases that have them in a folder of their own."""
    script = tmp_path / "faults.py"
    script.write_text("\n".join(block.text for block in blocks_of(FAULTS)))
    settings = {"PYTHONPATH": f"{sys.prefix}/faulty", "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, script], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working directory. It gets no bytecode, which could hide an edit that is made within a second."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return tmp_path


def test_the_readmes_python(folder):
    follow([block for block in blocks_of(README) if block.language != "sh"], in_this_process)


@pytest.mark.parametrize("run", [in_this_process, pytest.param(in_a_shell, marks=pytest.mark.heavy)])
def test_the_tutorial(run, folder, monkeypatch):
    shutil.copytree(ROOT / "examples/tutorial", "examples/tutorial", ignore=shutil.ignore_patterns("__pycache__"))
    setup, *blocks = blocks_of(TUTORIAL)
    code, printed, errors = in_a_shell(setup.text + "pwd")
    assert code == 0, errors
    monkeypatch.chdir(printed.strip())
    # The last two blocks start pytest, which takes a process of its own.
    follow(blocks if run is in_a_shell else blocks[:-2], run)


@pytest.mark.parametrize("name", ["accumulation.md", "resuming.md"])
def test_a_recipe_that_needs_only_torch(name, folder):
    follow(blocks_of(ROOT / "docs" / "recipes" / name), in_this_process)


@pytest.mark.heavy
@pytest.mark.parametrize("page", RECIPES, ids=lambda page: page.name)
def test_a_recipe_in_a_shell(page, folder):
    follow(blocks_of(page), in_a_shell)


def save_files_of(recipe):
    follow(
        [block for block in blocks_of(ROOT / "docs/recipes" / recipe) if block.file and block.language != "diff"], None
    )


def tutorial_project(folder):
    shutil.copytree(ROOT / "examples/tutorial", folder, dirs_exist_ok=True)


def kernel_with_no_maximum(folder):
    source = "def softmax(input, dim):\n    return input.exp() / input.exp().sum(dim, keepdim=True)\n"
    (folder / "kernel.py").write_text(source)


def port_with_another_eps(folder):
    source = (ROOT / "examples/port.py").read_text()
    (folder / "model.py").write_text(source + "build = reference\n")
    (folder / "port.py").write_text(source + "build = port\n")


def export_with_a_fixed_length(folder):
    save_files_of("onnx.md")
    assert in_a_shell("python model.py")[0] == 0


SYMPTOMS = {
    "My loss will not fall": (tutorial_project, "uncleared-gradient"),
    "My kernel is new": (kernel_with_no_maximum, "non-finite-value"),
    "My port differs": (port_with_another_eps, "eps=1e-06"),
    "My export is worse": (export_with_a_fixed_length, "This shows with length"),
    "Batching changes the answer": (tutorial_project, "right padding"),
    "My resume diverges": (lambda folder: save_files_of("resuming.md"), "different-draws"),
}


@pytest.mark.heavy
@pytest.mark.parametrize("symptom", SYMPTOMS)
def test_the_readmes_command_for_a_symptom_finds_its_cause(symptom, folder):
    prepare, cause = SYMPTOMS[symptom]
    prepare(folder)
    (row,) = [line for line in README.read_text().splitlines() if line.startswith(f"| [{symptom}]")]
    code, printed, errors = in_a_shell(" && ".join(re.findall(r"`(.*?)`", row)))
    assert code == 1 and shows(cause, printed), printed + errors


@pytest.mark.parametrize(
    ("shown", "is_real"),
    [
        ("FAIL model\n  off by 34% at 0.51", True),
        ("FAIL\n...\nat 0.5", True),
        ("resolution of 2e-07", True),
        ("eps=1e-05", False),
        ("PASS model", False),
        ("off by 60%", False),
        ("at 0.7", False),
        ("at 0.5\n...\nFAIL", False),
    ],
)
def test_shown_output_is_held_to_the_real_one(shown, is_real):
    assert shows(shown, "FAIL  model off by\n 34% at 0.5, with eps=1e-06 and a resolution of 1e-07") == is_real


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: (.*)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    public = [f"{module.__name__}.{name}" for module in (gp, gp.ops) for name in module.__all__ if name != "ops"]
    returned = [f"{each.__module__}.{each.__name__}" for each in (Watcher, Recorder, Trace)]
    assert sorted(listed) == sorted(public + returned)


def test_the_readme_leads_to_every_page():
    text = README.read_text()
    assert [page for page in PAGES if page != README and f"({page.relative_to(ROOT).as_posix()})" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
