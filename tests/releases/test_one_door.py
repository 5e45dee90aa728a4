"""Torch's private names are used in `_torch` and nowhere else."""

import ast

import pytest
import torch
from torch import nn

from tests.cases.tools import ROOT

SOURCE = ROOT / "src/gradproof"
OWNERS = (torch, torch.autograd, torch.autograd.Function, torch.ones(1), nn.Identity(), torch.ops.aten.add.Tensor)
PRIVATE = {name for owner in OWNERS for name in dir(owner) if name.startswith("_") and not name.endswith("__")}


def private_names(code):
    """Attributes, strings as `getattr` takes them, and imports."""
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) if name in PRIVATE:
                yield name
            case ast.Import() | ast.ImportFrom():
                paths = (f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".") for alias in node.names)
                yield from (path for path in paths if path.startswith("torch.") and "._" in path)


def test_no_other_package_uses_them():
    files = [path for path in SOURCE.rglob("*.py") if path.parent.name != "_torch"]
    files.remove(SOURCE / "__init__.py")  # it names gradproof's own `_check`
    assert len(files) > 100
    assert [(path.name, name) for path in files for name in private_names(path.read_text())] == []


@pytest.mark.parametrize(
    "code",
    ["torch._C.f()", "x._version", "getattr(m, '_modules')", "import torch._ops", "from torch.utils import _pytree"],
)
def test_each_way_to_use_one_is_seen(code):
    assert list(private_names(code))
