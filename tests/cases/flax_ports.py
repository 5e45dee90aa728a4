"""Small torch architectures, and their ports to Flax nnx as people write them: channels last, and renamed."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, WORDS = 16, 2, 40


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.branch(x)


class Gated(nn.Module):
    def __init__(self, value, gate):
        super().__init__()
        self.value, self.gate = value, gate

    def forward(self, x):
        return self.value(x) * self.gate(x)


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (self.query, self.key, self.value))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2))


class PackedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x, need_weights=False)[0]


class Tokens(nn.Module):
    """From an image or a signal to a sequence."""

    def forward(self, x):
        return x.flatten(2).transpose(1, 2)


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def _mlp(act, width=WIDTH):
    return nn.Linear(width, 2 * width), act, nn.Linear(2 * width, width)


def _block(attention, norm=nn.LayerNorm):
    return nn.Sequential(Residual(norm(WIDTH), attention), Residual(norm(WIDTH), *_mlp(nn.GELU())))


def _conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def _rms(width):
    return nn.RMSNorm(width, eps=1e-5)


def _swiglu():
    gate = nn.Sequential(nn.Linear(WIDTH, 24, bias=False), nn.SiLU())
    return Residual(_rms(WIDTH), Gated(nn.Linear(WIDTH, 24, bias=False), gate), nn.Linear(24, WIDTH, bias=False))


def _excite(channels):
    squeeze = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, channels, 1), nn.Sigmoid())
    return Gated(nn.Identity(), squeeze)


def _basic(channels):
    layers = _conv(channels, channels), nn.BatchNorm2d(channels), nn.ReLU(), _conv(channels, channels)
    return Residual(*layers, nn.BatchNorm2d(channels))


def _head(inputs):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 40)


def _post_norm():
    return Residual(PackedAttention()), nn.LayerNorm(WIDTH), Residual(*_mlp(nn.ReLU())), nn.LayerNorm(WIDTH)


def _mixer():
    across = Residual(nn.LayerNorm(WIDTH), Swap(), *_mlp(nn.GELU(), 9), Swap())
    return across, Residual(nn.LayerNorm(WIDTH), *_mlp(nn.GELU()))


def _words():
    return nn.Embedding(WORDS, WIDTH)


_IDS, _IMAGES, _ROWS, _SIGNAL = None, (2, 3, 12, 12), (8, 12), (2, 3, 24)
_ARCHITECTURES = {
    "perceptron": (
        _ROWS,
        lambda: [nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 20), nn.LeakyReLU(0.1), nn.Linear(20, 9)],
    ),
    "gpt": (_IDS, lambda: [_words(), _block(Attention(True)), _block(Attention(True)), nn.Linear(WIDTH, WORDS)]),
    "llama": (_IDS, lambda: [_words(), Residual(_rms(WIDTH), Attention(True)), _swiglu(), _swiglu(), _rms(WIDTH)]),
    "bert": (_IDS, lambda: [_words(), nn.LayerNorm(WIDTH), *_post_norm(), *_post_norm()]),
    "vit": (
        _IMAGES,
        lambda: [nn.Conv2d(3, WIDTH, 4, 4), Tokens(), _block(Attention(False)), Mean(), nn.Linear(WIDTH, 40)],
    ),
    "mixer": (_IMAGES, lambda: [nn.Conv2d(3, WIDTH, 4, 4), Tokens(), *_mixer(), nn.LayerNorm(WIDTH)]),
    "vgg": (
        _IMAGES,
        lambda: [_conv(3, 6), nn.ReLU(), nn.MaxPool2d(2), _conv(6, 6), nn.ReLU(), nn.Flatten(), nn.Linear(216, 40)],
    ),
    "resnet": (_IMAGES, lambda: [_conv(3, 8, stride=2), nn.BatchNorm2d(8), nn.ReLU(), _basic(8), _basic(8), *_head(8)]),
    "mobilenet": (
        _IMAGES,
        lambda: [_conv(3, 8), nn.SiLU(), _conv(8, 8, groups=8, stride=2), nn.GroupNorm(2, 8), _excite(8), *_head(8)],
    ),
    "wavenet": (
        _SIGNAL,
        lambda: [
            nn.Conv1d(3, 8, 5, 2, 2),
            nn.ELU(),
            Residual(nn.Conv1d(8, 8, 3, padding=2, dilation=2), nn.GELU()),
            Tokens(),
        ],
    ),
}
NAMES = list(_ARCHITECTURES)


def build(name, seed=0):
    """The torch model, with norms as training leaves them, and its input."""
    shape, layers = _ARCHITECTURES[name]
    torch.manual_seed(seed)
    model = nn.Sequential(*layers()).eval()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.min() == tensor.max():
                tensor += 0.2 * torch.rand_like(tensor) - (0.1 if "var" not in key else 0.7)
    return model, torch.randint(WORDS, (2, 10)) if shape is None else torch.randn(shape)


def port(model, changes=None):
    """The nnx module. `changes` has, by the path of a torch module, options for its port, and a `wrap` around it."""
    from flax import nnx

    class Node(nnx.Module):
        def __init__(self, call, parts):
            self.call, self.parts = call, nnx.List(parts)

        def __call__(self, x):
            return self.call(x, *self.parts)

    def convert(path, module):
        options = dict((changes or {}).get(path, {}))
        wrap = options.pop("wrap", lambda call: call)
        children = [] if isinstance(module, Attention | PackedAttention) else module.named_children()
        parts = [convert(f"{path}.{name}".lstrip("."), child) for name, child in children]
        if (layer := _layer(module, options)) is not None:
            mask = getattr(module, "causal", False)
            return Node(wrap(lambda x, it: it(x, mask=nnx.make_causal_mask(x[..., 0])) if mask else it(x)), [layer])
        return Node(wrap(functools.partial(_function(module), **options)), parts)

    return convert("", model)


def _function(module):
    import jax
    from flax import nnx

    return {
        nn.Sequential: lambda x, *parts: functools.reduce(lambda value, part: part(value), parts, x),
        Residual: lambda x, branch: x + branch(x),
        Gated: lambda x, value, gate: value(x) * gate(x),
        Tokens: lambda x: x.reshape(len(x), -1, x.shape[-1]),
        Swap: lambda x: x.swapaxes(1, 2),
        Mean: lambda x: x.mean(1),
        nn.Identity: lambda x: x,
        nn.Flatten: lambda x, axes=(0, 3, 1, 2): x.transpose(axes).reshape(len(x), -1),
        nn.AdaptiveAvgPool2d: lambda x: x.mean((1, 2), keepdims=True),
        nn.MaxPool2d: lambda x: nnx.max_pool(x, (2, 2), (2, 2)),
        nn.GELU: functools.partial(jax.nn.gelu, approximate=False),
        nn.LeakyReLU: functools.partial(jax.nn.leaky_relu, negative_slope=0.1),
        nn.ReLU: jax.nn.relu,
        nn.SiLU: jax.nn.silu,
        nn.ELU: jax.nn.elu,
        nn.Tanh: jax.nn.tanh,
        nn.Sigmoid: jax.nn.sigmoid,
    }[type(module)]


def _layer(module, options):
    """The Flax layer with the module's weights, or None for a module that has none of its own."""
    from flax import nnx

    options = options | {"rngs": nnx.Rngs(0)}
    zeros = {"kernel_init": nnx.initializers.zeros}  # random values would be compiled for each shape
    state = dict(module.state_dict())
    weight = state.pop("weight", None)
    match module:
        case nn.Linear():
            layer = nnx.Linear(*weight.T.shape, use_bias="bias" in state, **zeros, **options)
            state["kernel"] = weight.T
        case nn.Conv1d() | nn.Conv2d():
            sizes = module.in_channels, module.out_channels, module.kernel_size, module.stride
            options = {"padding": module.padding, "kernel_dilation": module.dilation} | options
            layer = nnx.Conv(*sizes, feature_group_count=module.groups, **zeros, **options)
            state["kernel"] = weight.permute(*range(2, weight.ndim), 1, 0)
        case nn.Embedding():
            layer = nnx.Embed(*weight.shape, embedding_init=nnx.initializers.zeros, **options)
            state["embedding"] = weight
        case nn.LayerNorm() | nn.RMSNorm() | nn.GroupNorm() | nn.BatchNorm2d():
            layer = _norm(module, len(weight), {"epsilon": module.eps} | options)
            state = {key.removeprefix("running_"): each for key, each in state.items() if each.ndim} | {"scale": weight}
        case Attention() | PackedAttention():
            layer = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, **zeros, **options)
            state = _attention_state(module)
        case _:
            return None
    for key, value in state.items():
        variable = functools.reduce(getattr, key.split("."), layer)
        variable.set_value(variable[...] * 0 + value.reshape(variable.shape).numpy())
    return layer


def _norm(module, width, options):
    from flax import nnx

    if isinstance(module, nn.GroupNorm):
        return nnx.GroupNorm(width, module.num_groups, **options)
    if isinstance(module, nn.BatchNorm2d):
        return nnx.BatchNorm(width, **{"use_running_average": True} | options)
    return getattr(nnx, type(module).__name__)(width, **options)


def _attention_state(module):
    if isinstance(module, Attention):
        pairs = [(each.weight, each.bias) for each in (module.query, module.key, module.value, module.out)]
    else:
        inner = module.inner
        pairs = [*zip(inner.in_proj_weight.chunk(3), inner.in_proj_bias.chunk(3), strict=True)]
        pairs.append((inner.out_proj.weight, inner.out_proj.bias))
    named = zip(("query", "key", "value", "out"), pairs, strict=True)
    return {
        f"{name}.{key}": each.detach()
        for name, (weight, bias) in named
        for key, each in (("kernel", weight.T), ("bias", bias))
    }
