"""Faults planted in what is shipped, beside torch's and onnxruntime's own tools, and the cost of an ONNX comparison.

Run `python -m benchmarks.shipping score [PATTERN]` or `python -m benchmarks.shipping cost`. A regular expression keeps
only the formats that it finds.
"""

import copy
import gc
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import onnx
import torch
import torch.onnx.verification
from onnxruntime.quantization import qdq_loss_debug

import gradproof as gp
from benchmarks import aims
from benchmarks.cost import seconds
from gradproof._sources import formats, hf
from gradproof._sources.onnx_graphs.nodes import node_of
from tests.cases import flax_ports, shipping

ARCHITECTURES = [
    "bloom",
    "gemma2",
    "gpt_neox",
    "llama",
    "opt",
    "bert",
    "deberta-v2",
    "bart",
    "convnext",
    "resnet",
    "vit",
    "wav2vec2",
]
FAULTS_EACH = 5
LEAST_TIMES_HEALTHY = 4
"""A quantised layer is planted with a fault that moves its output by this many times the healthy layer's error."""

LEAST_IN_FLOAT16 = 5e-3
SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(SCRATCH.name)


# The formats


def dynamo(model, args):
    with shipping.quietly():
        return torch.onnx.export(copy.deepcopy(model), args, dynamo=True, verbose=False)


def script(model, args, name="float.onnx"):
    return shipping.to_onnx(model, args, FOLDER / name, dynamo=False)


def int8(static):
    return lambda model, args: shipping.to_onnx_int8(script(model, args), FOLDER / "int8.onnx", args, static)


def quantised(kind):
    return lambda model, args: shipping.quantised(model, kind)


def any_fault(model, args, generator, healthy):
    return shipping.damaged_copy(model, args, generator)


def fault_that_keeps_names(model, args, generator, healthy):
    """torch's tool pairs values by name, and an added operator would renumber them."""
    return shipping.damaged_copy(model, args, generator, adds_steps=False)


def fault_above_float16(model, args, generator, healthy):
    return shipping.damaged_copy(model, args, generator, least=LEAST_IN_FLOAT16)


def bad_quantisation(model, args, generator, healthy):
    least = {row["site"]: LEAST_TIMES_HEALTHY * row["error"] for row in healthy.sites if "format" in row}
    return shipping.badly_prepared_copy(model, args, generator, least)


FORMATS = {
    "ONNX, dynamo": (dynamo, fault_that_keeps_names),
    "ONNX, TorchScript": (script, any_fault),
    "ONNX, no names": (lambda model, args: shipping.without_names(script(model, args)), any_fault),
    "ONNX, float16": (
        lambda model, args: shipping.to_onnx_half(script(model, args), FOLDER / "half.onnx"),
        fault_above_float16,
    ),
    "ONNX, dynamic int8": (int8(static=False), bad_quantisation),
    "ONNX, static int8": (int8(static=True), bad_quantisation),
    "export": (lambda model, args: torch.export.export(copy.deepcopy(model), args), any_fault),
    "export, decomposed": (
        lambda model, args: torch.export.export(copy.deepcopy(model), args).run_decompositions(),
        any_fault,
    ),
    "torch.ao, dynamic int8": (quantised("torch.ao"), bad_quantisation),
    "torchao, int8": (quantised("int8 activations"), bad_quantisation),
    "torchao, int4": (quantised("int4"), bad_quantisation),
    "torchao, float8": (quantised("float8"), bad_quantisation),
}


# The tools. Each answers with the sites of its first complaint, or with none.


def ours(model, candidate, args):
    if isinstance(candidate, torch.onnx.ONNXProgram):
        candidate.save(FOLDER / "dynamo.onnx")
        candidate = FOLDER / "dynamo.onnx"
    report = gp.compare(model, candidate, args)
    if report.verdict == "inconclusive":
        return ["(inconclusive)"], report
    return [
        site.partition("#")[0] for finding in report.findings[:1] for site in finding.evidence.get("sites", [""])
    ], report


def torch_verification(healthy, candidate):
    """The module of the first intermediate value that is further off than a tolerance."""
    candidate.exported_program = healthy.exported_program
    nodes = {node.name: node for node in healthy.exported_program.graph.nodes}
    gc.freeze()  # it collects garbage after each node, which in this process would take a minute for each model
    with shipping.quietly():
        found = torch.onnx.verification.verify_onnx_program(candidate, compare_intermediates=True)
    gc.unfreeze()
    stacks = [(each.max_abs_diff, nodes[each.name].meta.get("nn_module_stack")) for each in found]
    errors = [(error, list(stack.values())[-1][0]) for error, stack in stacks if stack]
    return {
        f"`torch.onnx.verification`, {tolerance:g}": [site for error, site in errors if not error <= tolerance][:1]
        for tolerance in (1e-5, 1e-3)
    }


def onnxruntime_debugger(float_path, int8_path, args):
    """The module of the first activation, or of the worst weight, whose signal-to-noise ratio is below a limit."""
    graph = onnx.load(float_path).graph
    readers = {name: node for node in graph.node for name in node.input}
    producers = {name: node for node in graph.node for name in node.output}
    activations = []
    for path in (int8_path, float_path):
        qdq_loss_debug.modify_model_output_intermediate_tensors(path, FOLDER / "exposed.onnx")
        feeds = {given.name: each.numpy() for given, each in zip(graph.input, args, strict=False)}
        activations.append(qdq_loss_debug.collect_activations(str(FOLDER / "exposed.onnx"), [feeds]))
    matched = qdq_loss_debug.create_activation_matching(*activations)
    errors = qdq_loss_debug.compute_activation_error({name: each for name, each in matched.items() if "float" in each})
    in_order = [(errors[name].get("xmodel_err", 99), node) for name, node in producers.items() if name in errors]
    weights = qdq_loss_debug.compute_weight_error(
        qdq_loss_debug.create_weight_matching(str(float_path), str(int8_path))
    )
    worst = sorted(
        ((ratio, readers[name]) for name, ratio in weights.items() if name in readers), key=lambda each: each[0]
    )
    return {
        f"onnxruntime's debugger, {what}, {least} dB": [_module(node) for ratio, node in found if ratio < least][:1]
        for what, found in (("activations", in_order), ("weights", worst))
        for least in (20, 10)
    }


def _module(node):
    return node_of(node, 0, {}).site


def peers(form, model, twin, args, healthy, candidate):
    if form == "ONNX, dynamo":
        return torch_verification(healthy, candidate)
    if form == "ONNX, static int8":
        # The debugger pairs values by name. A fault in a tied weight unties it, and that renumbers them.
        same_names = copy.deepcopy(twin)
        same_names.load_state_dict(model.state_dict())
        with shipping.quietly():
            return onnxruntime_debugger(script(same_names, args, "reference.onnx"), candidate, args)
    return {}


# The score


def is_right(answer, site):
    """Either half of a folded convolution and norm will do."""
    other_half = {"convolution": "normalization", "normalization": "convolution"}
    parent, _, last = site.rpartition(".")
    return not {site, f"{parent}.{other_half.get(last, last)}"}.isdisjoint(answer)


def score_format(form):
    ship, plant = FORMATS[form]
    named, alarms = Counter(), Counter()
    for name in ARCHITECTURES:
        model, args = shipping.architecture(name)
        healthy, generator = ship(model, args), random.Random(f"{form} {name}")
        answer, report = ours(model, healthy, args)
        alarms.update(
            {
                tool: bool(each)
                for tool, each in ({"gradproof": answer} | peers(form, model, model, args, healthy, healthy)).items()
            }
        )
        for _ in range(FAULTS_EACH):
            twin, site, fault = plant(model, args, generator, report)
            candidate = ship(twin, args)
            answers = {"gradproof": ours(model, candidate, args)[0]} | peers(
                form, model, twin, args, healthy, candidate
            )
            named.update({tool: is_right(each, site) for tool, each in answers.items()})
            if not is_right(answers["gradproof"], site):
                print(f"{form}, {name}: {fault} at {site} was put at {answers['gradproof']}", file=sys.stderr)
    print_rows(form, len(ARCHITECTURES), named, alarms)


def score_flax():
    named, alarms = Counter(), Counter()
    for name in flax_ports.NAMES:
        (model, x), generator = flax_ports.build(name, seed=1), random.Random(name)
        alarms["gradproof"] += bool(ours(model, flax_ports.port(model), x)[0])
        for _ in range(FAULTS_EACH):
            port, site, fault = shipping.flax_with_fault(model, (x,), generator)
            answer = ours(model, port, x)[0]
            named["gradproof"] += site in answer
            if site not in answer:
                print(f"Flax, {name}: {fault} at {site} was put at {answer}", file=sys.stderr)
    print_rows("Flax", len(flax_ports.NAMES), named, alarms)


def print_rows(form, models, named, alarms):
    faults = models * FAULTS_EACH
    for tool in alarms:
        print(f"| {form} | {tool} | {named[tool]} of {faults} | {alarms[tool]} of {models} |", flush=True)
    aims.hold(f"The share of faults named in {form}", named["gradproof"] / faults, least=0.95)
    aims.hold(f"The number of false alarms in {form}", alarms["gradproof"], most=0)


def score(pattern=""):
    print("| Format | Tool | Faults named | False alarms |\n| --- | --- | --- | --- |")
    for form in FORMATS:
        if re.search(pattern, form):
            score_format(form)
    if re.search(pattern, "Flax"):
        score_flax()


# The cost


def pretrained(name, length=None):
    model, inputs = hf.load(name, None)
    inputs.pop("use_cache", None)
    if length is not None:
        inputs = {key: each.repeat(2, length)[:, :length].contiguous() for key, each in inputs.items()}
    return shipping.MainOutput(model, list(inputs)).eval(), tuple(inputs.values())


def exported(model, args):
    sizes = tuple(dict.fromkeys(range(1 if each.is_floating_point() else 2), torch.export.Dim.DYNAMIC) for each in args)
    with shipping.quietly():
        program = torch.onnx.export(copy.deepcopy(model), args, dynamo=True, verbose=False, dynamic_shapes=(sizes,))
    program.save(FOLDER / "large.onnx")
    return FOLDER / "large.onnx", program


def from_hub(file):
    from huggingface_hub import hf_hub_download

    return lambda model, args: (hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), None)


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
COSTS = {
    "ResNet-50, 2 images": ("microsoft/resnet-50", None, exported),
    "distilgpt2, 4 x 128": ("distilbert/distilgpt2", 128, exported),
    "MiniLM, 4 x 128": (MINILM, 128, from_hub("model.onnx")),
    "MiniLM in int8, 4 x 128": (MINILM, 128, from_hub("model_quantized.onnx")),
    "MiniLM, 2 x 20": (MINILM, None, from_hub("model.onnx")),
}


def cost():
    print("| Model | A forward | gradproof | Its loading | `torch.onnx.verification`, outputs only |")
    print("| --- | --- | --- | --- | --- |")
    for row, (name, length, ship) in COSTS.items():
        model, args = pretrained(name, length)
        path, program = ship(model, args)
        start = time.perf_counter()
        loaded = formats.OnnxModel(path, model)
        loading = time.perf_counter() - start
        with torch.no_grad():
            forward = seconds(lambda: model(*args), 7)  # noqa: B023
        with mock.patch.object(formats, "OnnxModel", return_value=loaded):
            passes = seconds(lambda: gp.compare(model, path, args).raise_if_failed(), 3) / forward  # noqa: B023
        peer = "" if program is None else f"{verification_seconds(program) / forward:.1f} forwards"
        print(f"| {row} | {1000 * forward:.0f} ms | {passes:.1f} forwards | {loading:.1f} s | {peer} |", flush=True)
        aims.hold(f"The cost of an ONNX comparison of {row}, in forwards", passes, most=15)


def verification_seconds(program):
    """Outputs only: for the values inside, it builds a session for each node, which takes minutes."""
    with shipping.quietly():
        return seconds(lambda: torch.onnx.verification.verify_onnx_program(program), 3)


if __name__ == "__main__":
    {"score": score, "cost": cost}[sys.argv[1]](*sys.argv[2:])
