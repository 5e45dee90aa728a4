"""Small re-creations of publicly reported bugs, each with a healthy twin.

`make(True)` checks the bug, and `right` says what its report must satisfy. `make(False)` must pass.
"""

import copy
import math
import mmap
import tempfile
import threading
from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp


def _seq(**layers):
    return nn.Sequential(OrderedDict(layers))


def _only(report, kind=None, site=..., name=None):
    """Whether the report fails with exactly one finding, and that one is as given."""
    if report.verdict != "fail" or len(report.findings) != 1:
        return False
    found = report.findings[0]
    return kind in (None, found.kind) and site in (..., found.site) and (name is None or name in found.names)


def _told(report):
    return [*report.findings, *getattr(report, "warnings", ())]


def _flagged(report, kind, site, name):
    """Whether there is exactly one finding or warning, and that one is as given."""
    return [(found.kind, found.site, name in found.names) for found in _told(report)] == [(kind, site, True)]


def _mentions(report, name):
    """Whether a finding, a warning or a note speaks of this tensor."""
    return any(name in found.names for found in _told(report)) or any(name in note for note in report.notes)


def _pattern(report):
    return report.findings[0].evidence.get("pattern") or ""


def _diff(reference, candidate, *args):
    """Records one forward and backward of each model, and diffs the two traces."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "reference"), Path(folder, "candidate")]
        for model, path in zip((reference, candidate), paths, strict=True):
            torch.manual_seed(0)
            with gp.record(model, path):
                model(*args).square().mean().backward()
        return gp.diff(*paths)


# Offsets that overflow 32 bits


def _resident():
    """Bytes of memory that this process really holds, or 0 where the system does not say."""
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0


def _on_far_rows(check, rows, width, dtype):
    """Runs `check` on a few rows whose last starts 2**31 bytes into memory that is otherwise never touched.

    A rehearsal over 2**28 bytes comes first. A check that fills that much raises MemoryError, and never sees the rest.
    """

    def view(span):
        strides = span // dtype.itemsize // (rows - 1), 1
        return torch.empty_strided((rows, width), strides, dtype=dtype).copy_(torch.randn(rows, width))

    def watch():
        while not done.wait(0.002):
            held.append(_resident())

    check(view(2**12))  # loads whatever the check imports
    held, done, watcher = [_resident()], threading.Event(), threading.Thread(target=watch)
    watcher.start()
    try:
        check(view(2**28))
    finally:
        done.set()
        watcher.join()
    if (grown := max(held) - held[0]) > 2**27:
        raise MemoryError(f"The check took {grown >> 20} MiB for {rows * width} elements that span 256 MiB.")
    return check(view(2**31))


def _load_rows(x, index_dtype):
    """Reads rows as a kernel does, by byte offset; one that is out of bounds is masked to zeros."""
    offsets = (torch.arange(len(x)) * x.stride(0) * x.element_size()).to(index_dtype)
    return torch.where(offsets[:, None] >= 0, x, 0)


def far_rows_in_forward(buggy: bool) -> gp.Report:
    """A row norm computes byte offsets in int32, so the last row of a view with a huge stride reads as zeros."""
    torch.manual_seed(0)

    def kernel(x):
        return _load_rows(x, torch.int32 if buggy else torch.int64).square().sum(-1)

    def check(x):
        return gp.check_op(lambda x: x.square().sum(-1), kernel, samples=[(x,)], dtypes=["float32"])

    return _on_far_rows(check, 3, 16, torch.float32)


# A cast that was cached without a graph


def cast_cached_in_validation(buggy: bool) -> gp.Report:
    """A linear layer keeps the bfloat16 copy of its weight from a validation pass, and trains on that copy."""
    torch.manual_seed(0)

    class CastLinear(nn.Linear):
        low = None

        def forward(self, x):
            if self.low is None or (not buggy and torch.is_grad_enabled()):
                self.low = self.weight.bfloat16()
            return F.linear(x.bfloat16(), self.low).float() + self.bias

    model, x = _seq(first=nn.Linear(8, 16), act=nn.Tanh(), second=CastLinear(16, 4)), torch.randn(6, 8)
    with torch.no_grad():
        model(x)
    return gp.check_gradients(model, x)


# A backward that writes .grad itself


def weight_grad_assigned(buggy: bool) -> gp.Report:
    """A fused linear layer stores its weight's gradient itself, and replaces what earlier micro-batches left."""
    torch.manual_seed(0)

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            ctx.weight = weight
            return x @ weight.T

        @staticmethod
        def backward(ctx, grad):
            weight, mine = ctx.weight, grad.T @ ctx.saved_tensors[0]
            weight.grad = mine if buggy or weight.grad is None else weight.grad + mine
            return grad @ weight, None

    class FusedLinear(nn.Linear):
        def forward(self, x):
            return Fused.apply(x, self.weight)

    model = _seq(up=nn.Linear(8, 16), act=nn.GELU(), down=FusedLinear(16, 4, bias=False))
    return gp.check_gradients(model, torch.randn(6, 8))


# A router whose one weight is always 1


def top_one_renormalised(buggy: bool) -> gp.Report:
    """The one chosen expert's probability is divided by itself, so the gate's gradient is rounding noise."""
    torch.manual_seed(0)

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(8, 4, bias=False)
            self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

        def forward(self, x):
            weight, chosen = self.gate(x).softmax(-1).topk(1)
            if buggy:
                weight = weight / (weight.sum(-1, keepdim=True) + 1e-20)
            return sum((chosen == i) * weight * expert(x) for i, expert in enumerate(self.experts))

    return gp.check(_seq(stem=nn.Linear(8, 8), moe=Mixture(), head=nn.Linear(8, 3)), torch.randn(32, 8))


# Buffers that are updated differently


def momentum_of_other_convention(buggy: bool) -> gp.Report:
    """A port passes BatchNorm the share of the old statistics, 0.99, where torch wants that of the new ones."""
    torch.manual_seed(0)
    reference = _seq(conv=nn.Conv1d(4, 8, 3), norm=nn.BatchNorm1d(8, momentum=0.01), act=nn.ReLU())
    port = copy.deepcopy(reference)
    port.norm.momentum = 0.99 if buggy else 1 - 0.99
    return gp.compare(reference, port, torch.randn(6, 4, 12))


# A checkpoint of which nothing would load


def checkpoint_from_data_parallel(buggy: bool) -> gp.Report:
    """Every key of the state dict starts with "module.", so a lenient load fills no weight."""
    torch.manual_seed(0)
    model = _seq(embed=nn.Embedding(20, 8), mix=nn.Linear(8, 8), head=nn.Linear(8, 20, bias=False))
    model.head.weight = model.embed.weight
    saved = (_seq(module=model) if buggy else model).state_dict()
    return gp.check_ties(model, checkpoint=saved)


# A routing bias that leaks into the weights, in bfloat16


def routing_bias_in_softmax_weights(buggy: bool) -> gp.Report:
    """The first of two bfloat16 routers weighs its experts by the scores that were biased for choosing them."""
    torch.manual_seed(0)

    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.leak = nn.Parameter(torch.randn(8, 16) / 4), False
            self.register_buffer("balance", torch.rand(8) * 0.2)

        def forward(self, x):
            scores = F.linear(x, self.weight).float().softmax(-1)
            biased, chosen = (scores + self.balance).topk(2)
            weights = biased if self.leak else scores.gather(-1, chosen)
            return (weights / weights.sum(-1, keepdim=True)).to(x.dtype), chosen

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = Router(), nn.Parameter(torch.randn(8, 16, 16) / 4)

        def forward(self, x):
            weights, chosen = self.router(x)
            return x + torch.einsum("tk,td,tkdf->tf", weights, x, self.experts[chosen])

    reference = _seq(first=Mixture(), norm=nn.LayerNorm(16), second=Mixture(), head=nn.Linear(16, 4))
    port = copy.deepcopy(reference).bfloat16()
    port.first.router.leak = buggy
    return gp.compare(reference, port, torch.randn(64, 16))


# A healthy folded BatchNorm ahead of a pooling bug


def _trained(norm):
    with torch.no_grad():
        norm.running_mean.normal_(0, 0.5)
        norm.running_var.uniform_(0.5, 2)
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.3)
    return norm


def folded_then_pool_counts_padding(buggy: bool) -> gp.Report:
    """A float16 export folds BatchNorm rightly, and then averages over the padding that ceil_mode adds."""
    torch.manual_seed(0)

    class PaddedPool(nn.Module):
        def forward(self, x):
            total = F.avg_pool2d(F.pad(x, (0, 1, 0, 1)), 2)
            return total if buggy else total / F.avg_pool2d(F.pad(torch.ones_like(x), (0, 1, 0, 1)), 2)

    conv, norm, pool = nn.Conv2d(3, 8, 3), _trained(nn.BatchNorm2d(8)), nn.AvgPool2d(2, ceil_mode=True)
    reference = _seq(conv=conv, norm=norm, act=nn.ReLU(), pool=pool, head=nn.Conv2d(8, 2, 1)).eval()
    port = copy.deepcopy(reference)
    port.conv, port.norm, port.pool = nn.utils.fuse_conv_bn_eval(conv, norm), nn.Identity(), PaddedPool()
    return gp.compare(reference, port.half(), torch.randn(2, 3, 9, 9))


# A fault at one size alone


def only_at_128_experts(buggy: bool) -> gp.Report:
    """A routing kernel takes up to 128 experts, and its path for exactly 128 returns the biased scores."""
    torch.manual_seed(0)

    def reference(logits, bias):
        scores = logits.softmax(-1)
        return scores.gather(-1, (scores + bias).topk(8).indices)

    def kernel(logits, bias):
        if len(bias) > 128:
            raise NotImplementedError("too many experts")
        if buggy and len(bias) == 128:
            return (logits.softmax(-1) + bias).topk(8).values
        return reference(logits, bias)

    return gp.check_op(reference, kernel, samples=[(torch.randn(4, 64), torch.randn(64))], dtypes=["float32"])


# Activations kept on the module


def hidden_kept_on_module(buggy: bool) -> gp.Report:
    """A fused layer keeps its last activations on the module, so a second call spoils the first one's backward."""
    torch.manual_seed(0)

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, layer):
            ctx.save_for_backward(x, weight)
            ctx.holder = layer if buggy else ctx
            ctx.holder.hidden = (x @ weight.T).tanh()
            return ctx.holder.hidden.clone()

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            inner = grad * (1 - ctx.holder.hidden.square())
            return inner @ weight, inner.T @ x, None

    class Field(nn.Linear):
        def forward(self, x):
            return Fused.apply(x, self.weight, self)

    model = _seq(encode=nn.Linear(3, 8), field=Field(8, 8, bias=False), out=nn.Linear(8, 1))
    return gp.check_gradients(model, torch.randn(10, 3))


# Pairs on which a diff of two traces must say what a comparison says


class _Attention(nn.Module):
    """One head, with an additive mask."""

    def __init__(self, width):
        super().__init__()
        self.qkv, self.out, self.scale = nn.Linear(width, 3 * width), nn.Linear(width, width), width**-0.5

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.out((q @ k.mT * self.scale + mask).softmax(-1) @ v)


def diff_causal_mask_of_minus_1e4(buggy: bool) -> gp.Report:
    """A port's causal mask holds -1e4 for -inf, which is harmless; its fault is a ReLU for a GELU later on."""
    torch.manual_seed(0)

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = -math.inf
            self.attn, self.act, self.head = _Attention(8), nn.GELU(), nn.Linear(8, 4)

        def forward(self, x):
            mask = torch.full((x.shape[1],) * 2, self.hidden).triu(1)
            return self.head(self.act(x + self.attn(x, mask)))

    reference = Decoder()
    port = copy.deepcopy(reference)
    port.hidden, port.act = -1e4, nn.ReLU() if buggy else nn.GELU()
    return _diff(reference, port, torch.randn(2, 6, 8))


class _Dense(nn.Module):
    """A linear layer that stores its matrix as [in, out]."""

    def __init__(self, linear, factor=1.0):
        super().__init__()
        self.kernel = nn.Parameter(linear.weight.detach().T.contiguous() * factor)
        self.offset = nn.Parameter(linear.bias.detach().clone())

    def forward(self, x):
        return x @ self.kernel + self.offset


def diff_transposed_port_scaled(buggy: bool) -> gp.Report:
    """A renamed port stores every matrix transposed, and the middle one is 1% too large."""
    torch.manual_seed(0)
    a, b, c = nn.Linear(6, 16), nn.Linear(16, 12), nn.Linear(12, 3)
    reference = _seq(fc1=a, act1=nn.Tanh(), fc2=b, act2=nn.Tanh(), fc3=c)
    port = _seq(d0=_Dense(a), t0=nn.Tanh(), d1=_Dense(b, 1.01 if buggy else 1), t1=nn.Tanh(), d2=_Dense(c))
    return _diff(reference, port, torch.randn(8, 6))


def diff_norm_rounds_to_bfloat16(buggy: bool) -> gp.Report:
    """A float32 model's norm passes its result through bfloat16."""
    torch.manual_seed(0)

    class Norm(nn.LayerNorm):
        def forward(self, x):
            out = super().forward(x)
            return out.bfloat16().float() if buggy else out

    reference = _seq(up=nn.Linear(8, 16), norm=nn.LayerNorm(16), down=nn.Linear(16, 4))
    port = copy.deepcopy(reference)
    port.norm = Norm(16)
    return _diff(reference, port, torch.randn(10, 8))


# Differences that a comparison should leave out, or take together


def padded_rows_zeroed(buggy: bool) -> gp.Report:
    """A port's attention returns zeros at padded positions, which the pooling hides; its fault is the norm's eps."""
    torch.manual_seed(0)

    class Masked(_Attention):
        unpads = False

        def forward(self, x, attention_mask):
            out = super().forward(x, (1.0 - attention_mask[:, None]) * -1e9)
            return out * attention_mask[..., None] if self.unpads else out

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.attn, self.norm = nn.Embedding(20, 8), Masked(8), nn.LayerNorm(8)

        def forward(self, input_ids, attention_mask):
            x = self.embed(input_ids)
            x = self.norm(x + self.attn(x, attention_mask))
            return (x * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)

    reference = Encoder()
    port = copy.deepcopy(reference)
    port.attn.unpads, port.norm.eps = True, 1e-3 if buggy else 1e-5
    mask = (torch.arange(6) < torch.tensor([[6], [4], [2]])).long()
    return gp.compare(reference, port, (), {"input_ids": torch.randint(20, (3, 6)), "attention_mask": mask})


def checkpoint_never_loaded(buggy: bool) -> gp.Report:
    """The candidate still has its random weights, which is one cause and not one for each layer."""
    torch.manual_seed(0)

    def build():
        return _seq(embed=nn.Embedding(30, 8), up=nn.Linear(8, 24), act=nn.GELU(), down=nn.Linear(24, 30))

    reference, port = build(), build()
    if not buggy:
        port.load_state_dict(reference.state_dict())
    return gp.compare(reference, port, torch.randint(30, (2, 6)))


# allow= beside an output that is changed in place


class _ScaledBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


class _ScaledLinear(nn.Linear):
    """Its backward is right only for a factor of 1."""

    factor = 1.0

    def forward(self, x):
        return super().forward(_ScaledBackward.apply(x, self.factor))


def allowed_site_works_in_place(buggy: bool) -> gp.Report:
    """An allowed activation works in place on the output of a linear layer that doubles its input's gradient."""
    torch.manual_seed(0)
    reference = _seq(stem=nn.Linear(8, 8), up=_ScaledLinear(8, 16), act=nn.ReLU(inplace=True), down=nn.Linear(16, 2))
    port = copy.deepcopy(reference)
    port.act, port.up.factor = nn.LeakyReLU(0.1, inplace=True), 2.0 if buggy else 1.0
    return gp.compare(reference, port, torch.randn(2, 3, 8), allow=["act"])


# Mistakes that gp.check only notes


def layers_in_plain_list(buggy: bool) -> gp.Report:
    """Hidden layers sit in a Python list, so the optimizer that was built from parameters() never sees them."""
    torch.manual_seed(0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = (list if buggy else nn.ModuleList)(nn.Linear(8, 8) for _ in range(2))
            self.head = nn.Linear(8, 2)

        def forward(self, x):
            for layer in self.hidden:
                x = layer(x).tanh()
            return self.head(x)

    model = Net()
    return gp.check(model, torch.randn(5, 8), optimizer=torch.optim.Adam(model.parameters()))


def latent_drawn_with_sample(buggy: bool) -> gp.Report:
    """An autoencoder draws its latent with sample(), so the reconstruction never trains the encoder."""
    torch.manual_seed(0)

    class Latent(nn.Module):
        def forward(self, moments):
            mean, log_std = moments.chunk(2, -1)
            normal = torch.distributions.Normal(mean, log_std.exp())
            return normal.sample() if buggy else normal.rsample()

    model, x = _seq(encoder=nn.Linear(10, 8), latent=Latent(), decoder=nn.Linear(4, 10)), torch.randn(6, 10)
    return gp.check(model, x, loss=lambda out: F.mse_loss(out, x.to(out.dtype)))


# Further reports


def positions_counted_from_zero(buggy: bool) -> gp.Report:
    """A port looks positions up from row 0, where the reference starts two rows on, after those kept for padding."""
    torch.manual_seed(0)

    class Embeddings(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places, self.start = nn.Embedding(20, 8), nn.Embedding(12, 8), 2

        def forward(self, ids):
            return self.words(ids) + self.places(torch.arange(ids.shape[1]) + self.start)

    reference = _seq(embeddings=Embeddings(), head=nn.Linear(8, 3))
    port = copy.deepcopy(reference)
    port.embeddings.start = 0 if buggy else 2
    return gp.compare(reference, port, torch.randint(20, (2, 6)))


def routing_bias_stored_in_bfloat16(buggy: bool) -> gp.Report:
    """A port rounds routing biases that lie close together near 7 to bfloat16, so tokens get other experts."""
    torch.manual_seed(0)

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(16, 16, bias=False), nn.Parameter(torch.randn(16, 16, 16) / 4)
            self.register_buffer("balance", 7 + 0.06 * torch.rand(16))

        def forward(self, x):
            scores = (0.1 * self.gate(x).float()).sigmoid()
            chosen = (scores + self.balance).topk(2).indices
            return torch.einsum("tk,td,tkdf->tf", scores.gather(-1, chosen).to(x.dtype), x, self.experts[chosen])

    reference = _seq(moe=Mixture(), head=nn.Linear(16, 4))
    port = copy.deepcopy(reference).bfloat16()
    if not buggy:
        port.moe.balance = reference.moe.balance.clone()
    return gp.compare(reference, port, torch.randn(32, 16))


def tuning_runs_add_up(buggy: bool) -> gp.Report:
    """The first call at each new width tries three block sizes on one accumulator, and never clears it."""
    torch.manual_seed(0)
    tuned = set()

    def kernel(x):
        total = x.new_zeros(x.shape[:-1])
        for _ in range(1 if x.shape[-1] in tuned else 3):
            total = (total if buggy else torch.zeros_like(total)) + x.sum(-1)
        tuned.add(x.shape[-1])
        return total

    return gp.check_op(lambda x: x.sum(-1), kernel, samples=[(torch.randn(4, 24),)], dtypes=["float32"])


def switch_off_during_recompute(buggy: bool) -> gp.Report:
    """An adapter is switched on only while the forward runs, so a checkpoint recomputes the block without it."""
    torch.manual_seed(0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.base, self.adapter, self.on = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), 0.0

        def block(self, x, on):
            return (self.base(x) + (self.on if buggy else on) * self.adapter(x)).tanh()

        def forward(self, x):
            self.on = 1.0
            out = checkpoint(self.block, self.stem(x), self.on, use_reentrant=True)
            self.on = 0.0
            return out

    return gp.check(Net(), torch.randn(4, 8))


BUGS = {
    "far_rows_in_forward": {"make": far_rows_in_forward, "right": lambda report: _only(report, "wrong-value")},
    "cast_cached_in_validation": {
        "make": cast_cached_in_validation,
        "right": lambda report: (
            _only(report, "cut-gradient", name="second.weight")
            and not any("do not depend" in note for note in report.notes)
        ),
    },
    "weight_grad_assigned": {
        "make": weight_grad_assigned,
        "right": lambda report: _only(report, site="down", name="down.weight"),
    },
    "top_one_renormalised": {
        "make": top_one_renormalised,
        "right": lambda report: _mentions(report, "moe.gate.weight") and len(report.findings) <= 1,
    },
    "momentum_of_other_convention": {
        "make": momentum_of_other_convention,
        "right": lambda report: _only(report, site="norm"),
    },
    "checkpoint_from_data_parallel": {
        "make": checkpoint_from_data_parallel,
        "right": lambda report: _only(report, "checkpoint-gap") and "module." in report.findings[0].message,
    },
    "routing_bias_in_softmax_weights": {
        "make": routing_bias_in_softmax_weights,
        "right": lambda report: _only(report, "different-code", "first.router"),
    },
    "folded_then_pool_counts_padding": {
        "make": folded_then_pool_counts_padding,
        "right": lambda report: _only(report, "different-code", "pool"),
    },
    "only_at_128_experts": {
        "make": only_at_128_experts,
        "right": lambda report: (
            _only(report, "wrong-value") and "128" in _pattern(report) and "128 or more" not in _pattern(report)
        ),
    },
    "hidden_kept_on_module": {"make": hidden_kept_on_module, "right": lambda report: _only(report, site="field")},
    "diff_causal_mask_of_minus_1e4": {
        "make": diff_causal_mask_of_minus_1e4,
        "right": lambda report: _only(report, "different-code", "act"),
    },
    "diff_transposed_port_scaled": {
        "make": diff_transposed_port_scaled,
        "right": lambda report: _only(report, "different-weights", "d1", "d1.kernel"),
    },
    "diff_norm_rounds_to_bfloat16": {
        "make": diff_norm_rounds_to_bfloat16,
        "right": lambda report: _only(report, "lost-precision", "norm"),
    },
    "padded_rows_zeroed": {"make": padded_rows_zeroed, "right": lambda report: _only(report, "different-code", "norm")},
    "checkpoint_never_loaded": {
        "make": checkpoint_never_loaded,
        "right": lambda report: _only(report, "different-weights"),
    },
    "allowed_site_works_in_place": {
        "make": allowed_site_works_in_place,
        "right": lambda report: _only(report, "different-gradient", "up"),
    },
    "layers_in_plain_list": {
        "make": layers_in_plain_list,
        "right": lambda report: (
            _only(report, "never-stepped") and any("hidden" in name for name in report.findings[0].names)
        ),
    },
    "latent_drawn_with_sample": {
        "make": latent_drawn_with_sample,
        "right": lambda report: _flagged(report, "cut-gradient", "latent", "encoder.weight"),
    },
    "positions_counted_from_zero": {
        "make": positions_counted_from_zero,
        "right": lambda report: _only(report, "different-code", "embeddings"),
    },
    "routing_bias_stored_in_bfloat16": {
        "make": routing_bias_stored_in_bfloat16,
        "right": lambda report: (
            _only(report, site="moe") and report.findings[0].kind in ("lost-precision", "different-weights")
        ),
    },
    "tuning_runs_add_up": {
        "make": tuning_runs_add_up,
        "right": lambda report: _only(report) and "for some values" not in _pattern(report),
    },
    "switch_off_during_recompute": {
        "make": switch_off_during_recompute,
        "right": lambda report: (
            _only(report, "wrong-gradient", name="adapter.weight")
            and "Use use_reentrant=False" not in report.findings[0].message
        ),
    },
}
