"""ONNX graphs: attributes, folds, lost names, dynamic axes, the session's optimisations, and two files."""

import copy
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases import flax_ports, port_cases, shipping
from tests.cases.sweeps import seeds

IDS = port_cases._ids()
REARRANGING = (nn.Flatten, flax_ports.Swap, flax_ports.Tokens)
AXES = {"input_names": ["ids"], "dynamic_axes": {"ids": {0: "batch", 1: "length"}}}


def sites(report):
    return [finding.site for finding in report.findings]


def changed(model, change):
    twin = copy.deepcopy(model)
    with torch.no_grad():
        change(twin)
    return twin


def edit(path, change):
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, path)
    return path


def images():
    return torch.randn(2, 3, 12, 12)


@pytest.mark.parametrize(
    ("layer", "op", "name", "value", "words"),
    [
        (nn.LeakyReLU(0.2), "LeakyRelu", "alpha", None, "alpha=0.01, and the reference negative_slope=0.2"),
        (nn.AvgPool2d(3, 1, 1), "AveragePool", "count_include_pad", 0, "count_include_pad=True"),
        (nn.Conv2d(4, 4, 3, 2, 1), "Conv", "pads", [0, 0, 1, 1], "pads=(0, 0, 1, 1), and the reference padding=(1, 1)"),
        (nn.Hardsigmoid(), "HardSigmoid", "alpha", None, "alpha=0.2"),
    ],
)
@pytest.mark.parametrize("has_names", [True, False])
def test_the_attribute_that_differs_is_named(export, layer, op, name, value, words, has_names):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), layer, nn.Conv2d(4, 2, 1)).eval(), images()
    path = export(model, x) if has_names else shipping.without_names(export(model, x))
    assert gp.compare(model, path, x)
    port_cases._set_attribute(path, op, int(op == "Conv"), name, value)
    (finding,) = gp.compare(model, path, x).findings
    assert (finding.site, finding.evidence["attribute"]["name"]) == ("1", name)
    assert words in finding.message
    assert op in finding.evidence["candidate"]


@seeds(1, 12)
@pytest.mark.parametrize("has_names", [True, False])
def test_a_fault_at_a_random_site_is_named(export, seeds, has_names):
    for seed in seeds:
        for name in ["gpt", "resnet", "mixer"] if seed else ["gpt"]:
            model, x = flax_ports.build(name, seed)
            twin, site, fault = shipping.damaged_copy(model, (x,), random.Random(seed))
            if not has_names and isinstance(model.get_submodule(site), REARRANGING):
                continue  # nothing tells a step after these from one before them
            healthy, damaged = (export(each, x) for each in (model, twin))
            for path in () if has_names else (healthy, damaged):
                shipping.without_names(path)
            assert gp.compare(model, healthy, x), (name, seed)
            (finding,) = gp.compare(model, damaged, x).findings
            assert site in finding.evidence["sites"], (name, seed, fault)


def test_a_fault_just_above_float32_rounding_is_seen(export):
    model = port_cases._decoder(0)
    twin = changed(model, lambda each: each.blocks[0].mlp.up.weight.mul_(1 + 2e-5))
    (finding,) = gp.compare(model, export(twin, IDS), IDS).findings
    assert (finding.site, finding.kind, finding.names) == (
        "blocks.0.mlp.up",
        "different-weights",
        ("blocks.0.mlp.up.weight",),
    )
    assert finding.source.endswith("port_cases.py:65")


def test_in_float16_a_fault_of_one_percent_is_seen(export, tmp_path):
    model = port_cases._decoder(0)
    twin = changed(model, lambda each: each.blocks[0].mlp.up.weight.mul_(1.01))
    assert gp.compare(model, shipping.to_onnx_half(export(model, IDS), tmp_path / "a.onnx"), IDS)
    assert sites(gp.compare(model, shipping.to_onnx_half(export(twin, IDS), tmp_path / "b.onnx"), IDS)) == [
        "blocks.0.mlp.up"
    ]


def test_a_stray_cast_is_no_declared_precision(export):
    class Rounds(nn.SiLU):
        def forward(self, x):
            return super().forward(x.half().float())

    model = port_cases._decoder(0)
    twin = changed(model, lambda each: setattr(each.blocks[1].mlp, "act", Rounds()))
    (finding,) = gp.compare(model, export(twin, IDS), IDS).findings
    assert (finding.site, finding.kind) == ("blocks.1.mlp.act", "lost-precision")


def test_two_faults_are_two_findings_and_one_can_be_allowed(export):
    def damage(model):
        model.blocks[0].attn.k.weight.copy_(model.blocks[0].attn.k.weight.T.clone())
        model.norm.eps = 1e-3

    model = port_cases._decoder(0)
    path = shipping.without_names(export(changed(model, damage), IDS))
    assert sites(gp.compare(model, path, IDS)) == ["blocks.0.attn.k", "norm"]
    assert sites(gp.compare(model, path, IDS, allow=["blocks.0.attn"])) == ["norm"]
    assert sites(gp.compare(model, path, IDS, include=["blocks.*"])) == ["blocks.0.attn.k"]
    assert gp.compare(model, path, IDS, allow=["*.k", "norm"])


def test_include_claims_nothing_of_the_rest_and_must_name_a_site(export):
    model = port_cases._decoder(0)
    path = export(changed(model, lambda each: each.head.bias.zero_()), IDS)
    report = gp.compare(model, path, IDS, include=["norm"])
    assert report.ok and [row["name"] for row in report.coverage if row["status"] == "verified"] == ["norm"]
    with pytest.raises(gp.GradproofError, match=r"include='haed' matches no call site that ran\. The closest: head"):
        gp.compare(model, path, IDS, include=["haed"])


@pytest.mark.parametrize("has_names", [True, False])
def test_a_step_that_is_left_out_is_named(export, has_names):
    model = port_cases._decoder(0)
    path = export(changed(model, lambda each: setattr(each.blocks[0].mlp, "act", nn.Identity())), IDS)
    (finding,) = gp.compare(model, path if has_names else shipping.without_names(path), IDS).findings
    assert finding.site == "blocks.0.mlp.act" and "is missing" in finding.message


def test_another_checkpoint_is_one_finding(export):
    (finding,) = gp.compare(port_cases._decoder(0), export(port_cases._decoder(1), IDS), IDS).findings
    assert finding.site == "embed" and "the same checkpoint" in finding.message


def test_two_files_are_ranked_as_the_model_and_its_file_are(export, tmp_path):
    model = port_cases._decoder(0)
    first = export(model, IDS)
    second = shipping.to_onnx_int8(first, tmp_path / "int8.onnx", (IDS,), static=False)
    ours, theirs = (
        {row["site"]: row["cost"] for row in gp.compare(each, second, IDS).sites if "cost" in row}
        for each in (model, first)
    )
    assert len(ours) == 13 and ours == pytest.approx(theirs, rel=0.6)


def test_the_same_fault_in_every_layer_is_one_finding(export):
    model = port_cases._decoder(0)
    twin = copy.deepcopy(model)
    norms = [path for path, each in twin.named_modules() if isinstance(each, nn.LayerNorm)]
    for path in norms:
        twin.get_submodule(path).eps = 1e-3
    (finding,) = gp.compare(model, export(twin, IDS), IDS).findings
    assert finding.evidence["sites"] == norms


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_a_wrong_fold_is_one_finding_on_the_pair(export, dynamo):
    model, x = flax_ports.build("resnet")
    assert gp.compare(model, export(model, x, dynamo=dynamo), x)
    twin = changed(model, lambda each: setattr(each[3].branch[1], "eps", 1e-2))
    (finding,) = gp.compare(model, export(twin, x, dynamo=dynamo), x).findings
    assert (finding.site, finding.evidence["sites"]) == ("3.branch.0", ["3.branch.0", "3.branch.1"])
    with torch.no_grad():
        ours, theirs = (each[3].branch[:2](model[:3](x)) for each in (model, twin))
    assert finding.evidence["error"] == pytest.approx(float((ours - theirs).norm() / ours.norm()), rel=1e-2)


def test_weights_that_make_up_for_each_other_pass(export):
    def smooth(model):
        factors = torch.linspace(0.8, 1.25, 32)
        model.blocks[0].norm2.weight.div_(factors)
        model.blocks[0].norm2.bias.div_(factors)
        model.blocks[0].mlp.up.weight.mul_(factors)

    model = port_cases._decoder(0)
    assert gp.compare(model, export(changed(model, smooth), IDS), IDS)


@pytest.mark.parametrize("strength", [0.5, 1.0])
def test_a_merged_adapter_is_judged_as_one_layer(export, strength):
    model = port_cases._decoder(0)
    merged = copy.deepcopy(model)
    adapter = model.blocks[1].attn.v = port_cases._LowRankLinear(model.blocks[1].attn.v, 0.5).eval()
    merged.blocks[1].attn.v.weight.data += strength * adapter.widen.weight.data @ adapter.narrow.weight.data
    assert sites(gp.compare(model, export(merged, IDS), IDS)) == ([] if strength == 0.5 else ["blocks.1.attn.v"])


@pytest.mark.parametrize(("window", "size"), [(16, 25), (100, 102)])
def test_a_branch_that_only_a_longer_input_takes_is_found(export, window, size):
    model = port_cases._decoder(1)
    model.blocks[1].attn.window = window
    (finding,) = gp.compare(model, export(model, IDS, **AXES), IDS).findings
    assert (finding.site, finding.evidence["axis"], finding.evidence["size"]) == ("blocks.1.attn", "length", size)
    assert gp.compare(model, export(model, port_cases._ids(length=window + 1), **AXES), IDS)


def test_a_length_that_was_baked_in_is_found(export):
    class Baked(nn.Module):
        def forward(self, x):
            return x + torch.linspace(0, 1, int(x.shape[1]))[:, None]

    model = nn.Sequential(nn.Embedding(50, 8), Baked(), nn.Linear(8, 8)).eval()
    (finding,) = gp.compare(model, export(model, IDS, **AXES), IDS).findings
    assert (finding.kind, finding.site, finding.evidence["axis"]) == ("crash", "1", "length")


def session_of(path, **entries):
    options = onnxruntime.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(f"optimization.{key}", value)
    return onnxruntime.InferenceSession(path, options)


def test_optimisations_that_alone_are_at_fault_are_named(export):
    model, x = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)).eval(), 3 * torch.randn(2, 8, 16)
    path = export(model, x)
    assert gp.compare(model, session_of(path), x)
    session = session_of(path, enable_gelu_approximation="1")
    (finding,) = gp.compare(model, session, x).findings
    assert finding.message.startswith("Only the session's optimisations are at fault")
    assert finding.evidence["optimisations_only"] and "1" in finding.evidence["sites"]
    assert session.get_session_options().optimized_model_filepath == ""


def test_a_session_from_bytes_is_compared(export):
    model = port_cases._decoder(0)
    twin = changed(model, lambda each: each.head.bias.zero_())
    assert sites(gp.compare(model, onnxruntime.InferenceSession(export(twin, IDS).read_bytes()), IDS)) == ["head"]


def test_the_verdict_on_a_dropout_in_train_mode_is_the_sessions(export):
    model, x = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.5), nn.Linear(64, 16)).eval(), torch.randn(8, 16)
    path = export(model, x, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    optimised = gp.compare(model, path, x)
    assert optimised.ok and [each.site for each in optimised.warnings] == ["1"]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (finding,) = gp.compare(model, onnxruntime.InferenceSession(path, options), x).findings
    assert finding.site == "1" and "export it again" in finding.message


def test_a_reference_that_draws_is_inconclusive(export):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5)), torch.randn(8, 16)
    report = gp.compare(model, export(model, x), x)
    assert report.verdict == "inconclusive" and ".eval()" in report.summary


def test_two_files_are_compared(export):
    model = port_cases._decoder(0)
    first, second = export(model, IDS), export(model, IDS)
    assert gp.compare(first, shipping.without_names(export(model, IDS)), IDS)
    port_cases._set_attribute(second, "Softmax", 1, "axis", -2)
    (finding,) = gp.compare(first, second, IDS).findings
    assert (finding.site, finding.evidence["candidate"]) == ("blocks.1.attn", "/blocks.1/attn/Softmax")
    assert finding.evidence["attribute"] == {"name": "axis", "got": -2, "expected": -1}


def test_the_file_may_be_the_reference(export):
    model = port_cases._decoder(0)
    twin = changed(model, lambda each: setattr(each.norm, "eps", 1e-3))
    assert gp.compare(export(model, IDS), model, IDS)
    assert sites(gp.compare(export(model, IDS), twin, IDS)) == ["norm"]


def test_a_function_around_the_model_keeps_its_sites(export):
    model = port_cases._decoder(0)
    twin = changed(model, lambda each: setattr(each.norm, "eps", 1e-3))
    assert sites(gp.compare(lambda ids: model(ids), export(twin, IDS), IDS)) == ["norm"]


def test_keywords_go_to_the_inputs_of_their_names(export):
    model, keep = port_cases._decoder(0), torch.ones_like(IDS)
    keep[0, -3:] = 0
    path = export(model, IDS, keep, input_names=["ids", "keep"])
    assert gp.compare(model, path, (), {"keep": keep, "ids": IDS})
    assert gp.compare(model, export(model, IDS, keep), (), {"keep": keep, "ids": IDS})


def test_swapped_outputs_and_other_shapes_are_findings(export):
    class Two(nn.Module):
        def __init__(self, order):
            super().__init__()
            self.order = order

        def forward(self, x):
            return (x.sin(), x.cos())[:: self.order]

    x = torch.randn(8, 16)
    assert gp.compare(Two(1), export(Two(1), x), x)
    assert gp.compare(Two(1), export(Two(-1), x), x).verdict == "fail"
    (finding,) = gp.compare(nn.Linear(16, 4), export(nn.Linear(16, 5), x), x).findings
    assert finding.kind == "wrong-shape"


def test_integer_outputs_are_compared(export):
    class Classes(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    model, x = nn.Sequential(Classes(16, 9)).eval(), torch.randn(64, 16)
    assert gp.compare(model, export(model, x), x)
    assert sites(gp.compare(model, export(changed(model, lambda each: each[0].bias.neg_()), x), x)) == ["0"]


def test_zeros_verify_nothing(export):
    model, x = changed(nn.Linear(16, 4, bias=False), lambda each: each.weight.zero_()), torch.randn(8, 16)
    assert gp.compare(model, export(model, x), x).verdict == "inconclusive"


@pytest.mark.parametrize("static", [False, True])
def test_int8_passes_and_a_wrong_scale_is_named(export, tmp_path, static):
    model = port_cases._decoder(0)
    path = shipping.to_onnx_int8(export(model, IDS), tmp_path / "int8.onnx", (IDS,), static)
    report = gp.compare(model, path, IDS)
    assert report.ok and "Best left in float" in " ".join(report.notes)

    def halve_a_scale(graph):
        stored = {each.name: each for each in graph.initializer}
        codes = [name for name in stored if name.startswith("onnx::MatMul") and name.endswith("_quantized")]
        scale = stored[sorted(codes)[-2].replace("_quantized", "_scale")]
        scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(0.5), scale.name))

    finding = gp.compare(model, edit(path, halve_a_scale), IDS).findings[0]
    assert (finding.site, finding.kind, finding.evidence["how"]) == (
        "blocks.1.mlp.down",
        "wrong-quantisation",
        "scaled",
    )


def test_the_model_is_left_as_it_was(export):
    model, x = flax_ports.build("resnet")
    path = export(changed(model, lambda each: each[-1].weight.mul_(2)), x)
    model.train()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    before = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state(), model[0].weight.data_ptr()
    assert "train mode" in gp.compare(model, path, x).findings[0].message
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state(), model[0].weight.data_ptr()), before, rtol=0, atol=0
    )
    assert model.training and bool((model[0].weight.grad == 1).all())


def llama(attention):
    from tests.cases import architectures

    model = architectures.build("llama")
    model.set_attn_implementation(attention)
    inputs = architectures.batch(model)
    return model, inputs | {"attention_mask": inputs["attention_mask"].flip(1)}


@pytest.mark.heavy
def test_attention_kernels_may_differ_at_padding_and_a_shared_mask_takes_no_blame(export):
    (model, inputs), (twin, _) = llama("eager"), llama("sdpa")
    shipped = shipping.MainOutput(twin, list(inputs)).eval()
    report = gp.compare(model, export(shipped, *inputs.values(), input_names=list(inputs)), (), inputs)
    assert report.ok and "does not mark as padding" in " ".join(report.notes)
    twin.model.layers[1].self_attn.scaling *= 2
    report = gp.compare(model, export(shipped, *inputs.values(), input_names=list(inputs)), (), inputs)
    assert sites(report) == ["model.layers.1.self_attn"]


def test_nodes_may_be_in_any_order(export):
    def reverse(graph):
        nodes = copy.deepcopy(list(graph.node))[::-1]
        del graph.node[:]
        graph.node.extend(nodes)

    model = port_cases._decoder(0)
    twin = changed(model, lambda each: setattr(each.blocks[1].norm1, "eps", 1e-3))
    assert sites(gp.compare(model, edit(shipping.without_names(export(twin, IDS)), reverse), IDS)) == ["blocks.1.norm1"]


class TwoOrThreeOutputs(nn.Module):
    def __init__(self, width, extra):
        super().__init__()
        self.width, self.extra = width, extra

    def forward(self, x):
        return (x[:, : self.width].sin(), x.cos(), *([x.sum(1)] if self.extra else []))


@pytest.mark.parametrize(("width", "verdict"), [(3, "pass"), (2, "fail")])
def test_a_main_output_of_another_shape_beside_a_dropped_one(tmp_path, width, verdict):
    x = torch.randn(4, 5)
    shipping.to_onnx(TwoOrThreeOutputs(width, extra=False), (x,), tmp_path / "model.onnx", dynamo=False)
    assert gp.compare(TwoOrThreeOutputs(3, extra=True), tmp_path / "model.onnx", x).verdict == verdict


@pytest.mark.parametrize(("rows", "verdict"), [(lambda x: x.shape[0], "pass"), (lambda x: 2, "fail")])
def test_equal_numbers_in_another_shape_at_another_size(tmp_path, rows, verdict):
    class Regroup(nn.Module):
        def __init__(self, rows):
            super().__init__()
            self.rows = rows

        def forward(self, x):
            return x.sin().reshape(self.rows(x), -1)

    x, axes = torch.randn(2, 6), {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    shipping.to_onnx(Regroup(rows), (x,), tmp_path / "model.onnx", dynamo=False, **axes)
    assert gp.compare(Regroup(lambda x: x.shape[0]), tmp_path / "model.onnx", x).verdict == verdict
