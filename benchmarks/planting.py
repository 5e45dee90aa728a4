"""Plants a small fault at one call site of any model."""

import copy
from collections import Counter

from gradproof._run.tree import replace, tensors
from tests.cases.tools import scaled

FAULTS = {
    "forward": lambda tensor: tensor * 1.01,
    "backward": lambda tensor: scaled(1.01)(tensor),
    "rows": lambda tensor: tensor + 0.01 * tensor.roll(1, 0) if tensor.ndim else tensor,
}


def sites(model, run_backward):
    """Each call whose first tracked output gets a gradient in `run_backward(model)`, as (path, number of the call)."""
    found, counts, model = [], Counter(), copy.deepcopy(model)

    def watch(path, output):
        site, counts[path] = (path, counts[path]), counts[path] + 1
        for _, tensor in [pair for pair in tensors(output) if pair[1].requires_grad][:1]:
            _ = tensor.grad_fn  # a view that was written to renews it only now, and torch crashes on a stale one
            tensor.register_hook(lambda g: found.append(site) if g is not None and g.any() else None)

    for path, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, path=path: watch(path, output))
    run_backward(model)
    return sorted(set(found))


def site_name(path, call):
    return f"{path}#{call}" if call else path


class Fault:
    """Wraps a module's forward, and spoils the first tracked output of one of its calls."""

    def __init__(self, module, call, kind):
        self.module, self.call, self.kind, self.count = module, call, kind, 0

    def __call__(self, *args, **kwargs):
        output = type(self.module).forward(self.module, *args, **kwargs)
        self.count += 1
        if self.count - 1 != self.call:
            return output
        floats = [tensor for _, tensor in tensors(output) if tensor.is_floating_point() or tensor.is_complex()]
        first = next((tensor for tensor in floats if tensor.requires_grad), floats[0])
        return replace(output, lambda tensor: FAULTS[self.kind](tensor) if tensor is first else tensor)

    def restart(self, *_):
        self.count = 0


def with_fault(model, path, call, kind):
    """A copy of the model with one of the `FAULTS`."""
    model = copy.deepcopy(model)
    module = model.get_submodule(path)
    module.forward = Fault(module, call, kind)
    model.register_forward_pre_hook(module.forward.restart)
    return model
