"""No module imports itself by way of others, so each can be read with only those below it in mind."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import gradproof


def imports_on_load(node):
    """The import statements that run when a module is loaded: none in a function, and none under `TYPE_CHECKING`."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif isinstance(node, ast.If) and ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
        for statement in node.orelse:
            yield from imports_on_load(statement)
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imports_on_load(child)


def imported_modules(statement, package, modules):
    """`from a import b` needs the module `a.b` if there is one, and otherwise `a`."""
    if isinstance(statement, ast.Import):
        return {alias.name for alias in statement.names}
    source = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
    names = {f"{source}.{alias.name}" for alias in statement.names}
    return {name if name in modules else source for name in names}


def import_graph(root):
    """For each module under a package's folder, those of them that it imports."""
    paths = {}
    for path in root.rglob("*.py"):
        paths[".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")] = path
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        package = ".".join(path.parent.relative_to(root.parent).parts)
        for statement in imports_on_load(ast.parse(path.read_bytes())):
            graph[name] |= imported_modules(statement, package, paths) & paths.keys()
    return graph


def find_circle(root):
    try:
        graphlib.TopologicalSorter(import_graph(root)).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_the_package_has_no_import_circle():
    assert find_circle(Path(gradproof.__file__).parent) is None


@pytest.mark.parametrize(
    ("code", "is_circle"),
    [
        ("import toy.a", True),
        ("from toy import a", True),
        ("from .a import name", True),
        ("try:\n    import toy.a\nexcept ImportError:\n    pass", True),
        ("if TYPE_CHECKING:\n    import toy.a", False),
        ("def later():\n    import toy.a", False),
    ],
)
def test_what_counts_as_a_circle(tmp_path, code, is_circle):
    root = tmp_path / "toy"
    root.mkdir()
    (root / "a.py").write_text("from toy.b import name")
    (root / "b.py").write_text(code)
    assert (find_circle(root) is not None) == is_circle
