"""Loading: external data, damaged files, inputs that do not fit, and what is never read."""

import shutil
import sys

import onnx
import pytest
import torch
from torch import nn

import gradproof as gp

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)).eval()


@pytest.fixture
def external(model, export, tmp_path):
    path = tmp_path / "shipped model" / "modèle.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(export(model, X)), path, save_as_external_data=True, location="weights.bin")
    return path


def point_at(path, location):
    proto = onnx.load(path, load_external_data=False)
    for entry in (entry for each in proto.graph.initializer for entry in each.external_data if entry.key == "location"):
        entry.value = location
    path.write_bytes(proto.SerializeToString())


def test_external_data_is_read_from_any_working_directory(model, external, monkeypatch):
    assert gp.compare(model, external, X)
    monkeypatch.chdir(external.parent)
    model[2].weight.data *= 2
    (finding,) = gp.compare(model, external.name, X).findings
    assert (finding.site, finding.kind) == ("2", "different-weights")


def test_a_hubs_cache_of_links_is_read(model, external, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, name in enumerate((external.name, "weights.bin")):
        (snapshot / name).symlink_to((external.parent / name).rename(external.parent / f"blob{number}"))
    assert gp.compare(model, snapshot / external.name, X)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_data_outside_the_folder_is_refused(model, external, tmp_path, way):
    outside = shutil.move(external.parent / "weights.bin", tmp_path / "weights.bin")
    if way == "link":
        (external.parent / "weights.bin").symlink_to(outside)
    else:
        point_at(external, "../weights.bin" if way == "parent" else str(outside))
    with pytest.raises(gp.GradproofError, match="outside its own folder"):
        gp.compare(model, external, X)


def test_missing_and_short_data_are_told(model, external):
    data = external.parent / "weights.bin"
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(gp.GradproofError, match="is damaged"):
        gp.compare(model, external, X)
    data.unlink()
    with pytest.raises(gp.GradproofError, match=r"'weights\.bin', which is missing"):
        gp.compare(model, external, X)


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"version https://git"]
)
def test_a_damaged_file_is_told(model, export, damage):
    path = export(model, X)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(gp.GradproofError, match="not an ONNX model, or it is damaged"):
        gp.compare(model, path, X)


def test_a_missing_file_is_told(model, tmp_path):
    with pytest.raises(gp.GradproofError, match="No such file"):
        gp.compare(model, tmp_path / "absent.onnx", X)


def test_an_unknown_operator_is_named(model, export):
    path = export(model, X)
    proto = onnx.load(path)
    proto.graph.node[1].op_type, proto.graph.node[1].domain = "Wobble", "made.up"
    proto.opset_import.add(domain="made.up", version=1)
    onnx.save(proto, path)
    with pytest.raises(gp.GradproofError, match=r"cannot load model\.onnx.*Wobble"):
        gp.compare(model, path, X)


def test_inputs_that_do_not_fit_are_told(model, export):
    path = export(model, X, input_names=["rows"])
    with pytest.raises(gp.GradproofError, match=r"'rows' is float32 \[8, 16\], and args\[0\] is float32 \[3, 16\]"):
        gp.compare(model, path, X[:3])
    with pytest.raises(gp.GradproofError, match="no argument is left for its input 'rows'"):
        gp.compare(model, path, ())


def test_a_missing_extra_is_named(model, export, monkeypatch):
    path = export(model, X)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(gp.GradproofError, match=r"pip install 'gradproof\[onnx\]'"):
        gp.compare(model, path, X)


def test_a_pt2_file_is_never_unpickled(model, tmp_path):
    (tmp_path / "model.pt2").write_bytes(b"anything")
    with pytest.raises(gp.GradproofError, match=r"unpickles.*torch\.export\.load"):
        gp.compare(model, tmp_path / "model.pt2", X)
