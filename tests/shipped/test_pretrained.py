"""Pretrained models pass against what they ship as, and one damaged node or layer in each is named."""

import shutil

import numpy as np
import onnx
import pytest
import torch

import gradproof as gp
from gradproof._sources import hf
from tests.cases import port_cases, shipping

pytestmark = pytest.mark.heavy


def sites(*args):
    return [finding.site for finding in gp.compare(*args).findings]


def change_constant(path, is_its_reader, change):
    """Changes the largest constant that one node reads."""
    model = onnx.load(path)
    stored = {each.name: each for each in model.graph.initializer}
    node = next(filter(is_its_reader, model.graph.node))
    tensor = max((stored[name] for name in node.input if name in stored), key=lambda each: np.prod(each.dims))
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, path)


def wrapped(name):
    model, inputs = hf.load(name, None)
    inputs.pop("use_cache", None)
    return shipping.MainOutput(model, list(inputs)).eval(), tuple(inputs.values())


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm_against_files_that_others_exported(file, tmp_path):
    from huggingface_hub import hf_hub_download

    model, inputs = hf.load("sentence-transformers/all-MiniLM-L6-v2", None)
    inputs["attention_mask"][1, -6:] = 0
    path = shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), tmp_path / file)
    report = gp.compare(model, path, (), inputs)
    assert report.ok and not report.warnings, report
    layer = "/encoder/layer.3/attention/self/key/MatMul"
    change_constant(path, lambda node: node.name in (layer, f"{layer}_quant"), np.transpose)
    (finding,) = gp.compare(model, path, (), inputs).findings
    assert finding.site == "encoder.layer.3.attention.self.key" and "transposed" in finding.message


def test_resnet_against_its_export(export):
    model, args = wrapped("microsoft/resnet-50")
    path = export(model, *args, dynamo=True, dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))
    assert gp.compare(model, path, args)
    layer = "model.resnet.encoder.stages.2.layers.3.layer.1"
    change_constant(
        path, lambda node: f"{layer}.convolution.weight" in node.input, lambda each: each[:, :, ::-1].copy()
    )
    (finding,) = gp.compare(model, path, args).findings
    assert finding.evidence["sites"] == [f"{layer}.convolution", f"{layer}.normalization"]


def test_distilgpt2_against_its_export(export):
    model, args = wrapped("distilbert/distilgpt2")
    both = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    path = export(model, *args, dynamo=True, dynamic_shapes=((both, both),), external_data=False)
    assert gp.compare(model, path, args)
    port_cases._set_attribute(path, "LayerNormalization", 2, "epsilon", 1e-3)
    assert sites(model, path, args) == ["model.transformer.h.1.ln_1"]


def test_distilgpt2_against_torchao():
    """Its Conv1D layers are made Linear first, or torchao would quantise only the head."""
    model, inputs = hf.load("distilbert/distilgpt2", None)
    assert gp.compare(model, shipping.quantised(model, "int8"), (), inputs)
    candidate = shipping.quantised(shipping.with_linear_layers(model), "int8")
    report = gp.compare(model, candidate, (), inputs)
    assert report.ok and sum("cost" in row for row in report.sites) == 25
    scale = candidate.transformer.h[2].mlp.c_fc.weight.scale
    scale.copy_(scale.flip(0))
    assert sites(model, candidate, (), inputs) == ["transformer.h.2.mlp.c_fc"]
