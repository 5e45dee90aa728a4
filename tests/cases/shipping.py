"""Ships a torch model in each format, whole or with one fault planted at a random site.

What plants a fault returns the model, the path of the module at fault, and what was done to it.
"""

import copy
import logging
import warnings
from contextlib import contextmanager

import torch
from torch import nn

from tests.cases import flax_ports


class MainOutput(nn.Module):
    """A Hugging Face model as people export it: positional inputs, and one tensor out."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        options = {"use_cache": False} if hasattr(self.model.config, "use_cache") else {}
        return self.model(**dict(zip(self.names, inputs, strict=True)), **options)[0]


def architecture(name):
    """A tiny model of transformers with weights as large and uneven as trained ones, and its arguments."""
    from tests.cases import architectures

    model = architectures.build(name)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim == 1 and tensor.min() == tensor.max():
                tensor += 0.2 * torch.rand_like(tensor) - (0.7 if "running_var" in key else 0.1)
        for weight in (each for each in model.parameters() if each.ndim == 2):
            weight += 1e-3 * torch.randn_like(weight)  # torchao's float8 turns a row of zeros into NaN
            weight *= torch.empty(len(weight), 1).uniform_(2, 4)
    inputs = architectures.batch(model)
    return MainOutput(model, list(inputs)).eval(), tuple(inputs.values())


@contextmanager
def quietly():
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


# A fault in the model that is then exported


def _followed_by(module, step):
    """Within the module's own forward, where an exporter takes it for a part of that module."""
    base = type(module)
    module.__class__ = type(
        base.__name__, (base,), {"forward": lambda self, *x, **y: step(base.forward(self, *x, **y))}
    )


def called_leaves(model, args):
    """By path, the layers that are called and change a float tensor."""
    called = {}

    def note(path, module, inputs, output):
        if isinstance(output, torch.Tensor) and output.is_floating_point() and all(output is not x for x in inputs):
            called[path] = module

    leaves = [(path, each) for path, each in model.named_modules() if not list(each.children())]
    hooks = [each.register_forward_hook(lambda *call, path=path: note(path, *call)) for path, each in leaves]
    with torch.no_grad():
        model(*args)
    for hook in hooks:
        hook.remove()
    return called


def _faults_for(module):
    weight = getattr(module, "weight", None)
    if list(module.children()):
        return ["attention scale"]
    if not isinstance(weight, torch.Tensor):
        return ["scaled", "clamped"]
    faults = ["noisy weight", "rolled weight"]
    faults += ["eps"] if hasattr(module, "eps") or hasattr(module, "variance_epsilon") else []
    faults += ["lost bias"] if isinstance(getattr(module, "bias", None), torch.Tensor) else []
    return faults + (["transposed"] if weight.ndim == 2 and len(set(weight.shape)) == 1 else [])


@torch.no_grad()
def _plant(module, fault):
    if fault in ("scaled", "clamped"):
        _followed_by(module, (lambda x: x * 1.002) if fault == "scaled" else (lambda x: x.clamp(max=0.05)))
    elif fault == "attention scale":
        module.scaling *= 1.5
    elif fault == "eps":
        name = "eps" if hasattr(module, "eps") else "variance_epsilon"
        setattr(module, name, getattr(module, name) + 1e-3)
    elif fault == "lost bias":
        module.bias = nn.Parameter(torch.zeros_like(module.bias))
    else:
        weight = module.weight
        noisy = weight * (1 + 0.01 * torch.randn_like(weight))
        changed = {"noisy weight": noisy, "rolled weight": weight.roll(1, 0), "transposed": weight.transpose(0, -1)}
        module.weight = nn.Parameter(changed[fault].contiguous())


def changes_output(model, other, args, least=1e-5):
    with torch.no_grad():
        ours, theirs = model(*args), other(*args)
    return float((ours - theirs).norm() / ours.norm()) > least


def damaged_copy(model, args, random, least=1e-5, adds_steps=True):
    """A torch model with a fault that changes its output by more than `least`. Some faults add an operator."""
    paths = list(called_leaves(model, args))
    paths += [path for path, each in model.named_modules() if isinstance(getattr(each, "scaling", None), float)]
    while True:
        path, twin = random.choice(paths), copy.deepcopy(model)
        fault = random.choice(_faults_for(twin.get_submodule(path)))
        _plant(twin.get_submodule(path), fault)
        if (adds_steps or fault not in ("scaled", "clamped")) and changes_output(model, twin, args, least):
            return twin, path, fault


# ONNX


def to_onnx(model, args, path, dynamo, **options):
    with quietly():
        options |= {"verbose": False} if dynamo else {}
        torch.onnx.export(copy.deepcopy(model), args, path, dynamo=dynamo, opset_version=18, **options)
    return path


def without_names(path):
    """Takes out all that tells where a node came from."""
    import onnx

    model = onnx.load(path)
    graph, names = model.graph, {"": ""}
    for each in [*graph.input, *graph.initializer]:
        each.name = names.setdefault(each.name, f"v{len(names)}")
    for node in graph.node:
        node.name = node.doc_string = ""
        del node.metadata_props[:]
        node.input[:] = [names[each] for each in node.input]
        node.output[:] = [names.setdefault(each, f"v{len(names)}") for each in node.output]
    for each in graph.output:
        each.name = names[each.name]
    del graph.value_info[:]
    onnx.save(model, path)
    return path


def to_onnx_half(source, path):
    """By onnxruntime's converter."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with quietly():
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)
    return path


def to_onnx_int8(source, path, args, static):
    """By onnxruntime's quantiser. A static one is calibrated on the arguments."""
    import onnx
    from onnxruntime import quantization

    names = [each.name for each in onnx.load(source).graph.input]

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{name: each.numpy() for name, each in zip(names, args, strict=False)}])

        def get_next(self):
            return next(self.batches, None)

    with quietly():
        if static:
            types = {
                "op_types_to_quantize": ["MatMul", "Gemm", "Conv"],
                "activation_type": quantization.QuantType.QUInt8,
            }
            quantization.quantize_static(source, path, Reader(), reduce_range=True, **types)
        else:
            quantization.quantize_dynamic(
                source, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
            )
    return path


# Quantised copies


def torchao_configs():
    from torchao import quantization as ao

    return {
        "int8": ao.Int8WeightOnlyConfig,
        "int8 activations": ao.Int8DynamicActivationInt8WeightConfig,
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(8)),
        "float8": ao.Float8WeightOnlyConfig,
    }


def quantised(model, kind):
    """With torchao, or for "torch.ao" with torch's own dynamic int8."""
    with quietly():
        if kind == "torch.ao":
            return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
        from torchao.quantization import quantize_

        twin = copy.deepcopy(model)
        quantize_(twin, torchao_configs()[kind]())
    return twin


def with_linear_layers(model):
    """A copy of GPT-2 whose Conv1D layers are Linear."""
    twin = copy.deepcopy(model)
    for path, layer in model.named_modules():
        if type(layer).__name__ == "Conv1D":
            linear = nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            twin.set_submodule(path, linear.eval())
    return twin


def badly_prepared(weight, fault):
    """The weight that a faulty quantiser stores in effect."""
    peaks = weight.abs().amax(1, keepdim=True)
    return {
        "clipped": lambda: weight.clamp(-0.25 * peaks, 0.25 * peaks),
        "offset": lambda: weight + 0.3 * peaks,
        "reordered": lambda: weight.unflatten(1, (-1, 2)).flip(2).flatten(1),
        "scaled": lambda: weight * torch.linspace(0.4, 2.2, len(weight))[:, None],
    }[fault]()


def badly_prepared_copy(model, args, random, least):
    """A float model that, once it is quantised, has one bad layer. Its output is off by more than `least[path]`."""
    paths = [path for path, each in called_leaves(model, args).items() if type(each) is nn.Linear and path in least]
    for _ in range(100):
        path, twin = random.choice(paths), copy.deepcopy(model)
        fault, layer = random.choice(["clipped", "offset", "reordered", "scaled"]), twin.get_submodule(path)
        layer.weight = nn.Parameter(badly_prepared(layer.weight.detach(), fault))
        if changes_output(model.get_submodule(path), layer, _inputs_of(model, path, args), least[path]):
            return twin, path, fault
    raise LookupError("No fault is that large.")


def _inputs_of(model, path, args):
    seen = []
    with model.get_submodule(path).register_forward_pre_hook(lambda _, inputs: seen.append(inputs)), torch.no_grad():
        model(*args)
    return seen[0]


# Flax


def flax_with_fault(model, args, random):
    """A slip that porters make, or else a wrong weight or an added step."""
    slips = {
        nn.GELU: {"approximate": True},
        nn.LayerNorm: {"epsilon": 1e-6},
        nn.RMSNorm: {"epsilon": 1e-6},
        nn.GroupNorm: {"epsilon": 1e-6},
        nn.BatchNorm2d: {"use_running_average": False},
        nn.LeakyReLU: {"negative_slope": 0.01},
    }
    twin, path, fault = damaged_copy(model, args, random)
    if (slip := slips.get(type(model.get_submodule(path)))) is not None:
        return flax_ports.port(model, {path: slip}), path, str(slip)
    if fault not in ("scaled", "clamped"):
        return flax_ports.port(twin), path, fault
    change = (lambda x: x * 1.002) if fault == "scaled" else (lambda x: x.clip(max=0.05))
    return flax_ports.port(model, {path: {"wrap": lambda call: lambda x: change(call(x))}}), path, fault
