"""Small models of other shapes and habits, each with a fault beside its healthy twin."""

import ctypes

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradproof as gp
from tests.cases.sweeps import seeds
from tests.cases.tools import Apply, Net, passes

FAULTS = {}


def fault(prop, site):
    """Registers a function that takes whether it is buggy, and returns the keywords of the check."""

    def register(make):
        FAULTS[make.__name__] = make, prop, site
        return make

    return register


def around(layer, width=8):
    return nn.Sequential(nn.Linear(width, width), layer, nn.Linear(width, width)).eval()


def series(length=6, rows=3):
    return torch.randn(rows, length, 8)


def ahead(x):
    return F.pad(x, (0, 0, -1, 1))


@fault("causal", "1")
def a_leak_below_the_rounding_of_float32(buggy):
    return {"model": around(Apply(lambda x: x + 1e-8 * buggy * ahead(x))), "args": series()}


@fault("causal", "1")
def one_position_of_a_long_input_sees_one_later(buggy):
    def leak(x):
        y = x.clone()
        if x.shape[1] > 78:
            y[:, 76] += 1e-3 * x[:, 77 if buggy else 75]
        return y

    return {"model": around(Apply(leak)), "args": series(100, 1)}


@fault("causal", "1")
def only_the_branch_for_half_precision_leaks(buggy):
    layer = Apply(
        lambda x: x + ahead(x) if x.dtype == torch.bfloat16 and x.float().dtype == torch.float32 and buggy else x
    )
    return {"model": around(layer).bfloat16(), "args": series().bfloat16()}


@fault("causal", "1")
def a_frozen_model_that_works_in_place(buggy):
    model = around(Apply(lambda x: x.add_(x.mean(1, keepdim=True) if buggy else x.cumsum(1))))
    return {"model": model.insert(2, nn.ReLU(inplace=True)).requires_grad_(False), "args": series()}


@fault("causal", "1")
def a_model_of_one_length(buggy):
    mixing = torch.randn(6, 6).tril(1 if buggy else 0)
    return {"model": around(Apply(lambda x: mixing @ x)), "args": series()}


@fault("causal", "decoder.1")
def the_decoder_of_two_sides(buggy):
    decoder = around(Apply(lambda x: x + buggy * ahead(x)))
    model = Net(lambda self, source, target: self.decoder(target + source.mean(1, keepdim=True)), decoder=decoder)
    return {"model": model, "args": (series(9), series(5))}


@fault("batch", "encoder.self_attn")
def attention_takes_the_rows_for_the_sequence(buggy):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=not buggy)
    return {"model": Net(lambda self, x: self.encoder(x).mean(1), encoder=encoder).eval(), "args": series()}


@fault("batch", "1")
def images_are_scaled_by_the_whole_batch(buggy):
    scale = Apply(lambda x: x / (x.std() if buggy else x.std((1, 2, 3), keepdim=True)))
    return {"model": nn.Sequential(nn.Conv2d(3, 4, 3), scale, nn.Flatten()), "args": torch.randn(1, 3, 20, 20)}


@fault("batch", "")
def flattened_outputs_in_the_wrong_order(buggy):
    model = Net(lambda self, x: self.layer(x.transpose(0, 1) if buggy else x).flatten(0, 1), layer=nn.Linear(8, 8))
    return {"model": model, "args": series()}


@fault("causal", "")
def a_reshape_in_place_of_a_transpose(buggy):
    def forward(self, x):
        channels_first = x.mT.contiguous()
        return self.layer(channels_first.view(x.shape) if buggy else channels_first.mT)

    return {"model": Net(forward, layer=nn.Linear(8, 8)), "args": series()}


@fault("batch", "1")
def a_kernel_in_numpy(buggy):
    layer = Apply(lambda x: torch.from_numpy(np.cumsum(x.detach().numpy(), 0 if buggy else 1)).to(x.dtype) + 0 * x)
    return {"model": around(layer), "args": series()}


class Pooled(nn.Module):
    def __init__(self, buggy):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.pool = Apply(lambda x, real: (x * real[..., None]).sum(1) / (x.shape[1] if buggy else real.sum(1, True)))

    def forward(self, ids, real):
        return self.pool(self.embed(ids), real)


@fault("padding", "pool")
def a_mean_counts_the_padding(buggy):
    return {"model": Pooled(buggy), "args": (torch.randint(20, (2, 7)), torch.ones(2, 7)), "mask": "real"}


class Rotating(nn.Module):
    """Attention with a stored table of angles and no position ids, so left padding reads other rows of the table."""

    def __init__(self, leak):
        super().__init__()
        angles = torch.arange(32.0)[:, None] * 0.7 ** torch.arange(4.0)
        self.register_buffer("turns", torch.polar(torch.ones(32, 4), angles))
        self.leak = leak

    def forward(self, x, attention_mask):
        turned = torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * self.turns[: x.shape[1]]).flatten(
            2
        )
        weights = (turned @ turned.mT / 8).exp() * (attention_mask[:, None] + self.leak)
        return weights @ x / weights.sum(-1, keepdim=True)


@fault("padding", "")
def a_leak_beside_a_rounded_table(buggy):
    return {"model": Rotating(1e-4 * buggy), "args": (series(), torch.ones(3, 6))}


@fault("padding", "")
def a_leak_beside_a_table_in_bfloat16(buggy):
    model = Rotating(1e-2 * buggy)
    model.table = nn.Parameter(torch.view_as_real(model.turns).bfloat16(), requires_grad=False)
    model.register_forward_pre_hook(lambda self, _: setattr(self, "turns", torch.view_as_complex(self.table.float())))
    return {"model": model, "args": (0.5 * series(), torch.ones(3, 6))}


class Table(nn.Module):
    """It grows its table for a longer input. The first one was rounded."""

    def __init__(self, buggy):
        super().__init__()
        self.buggy, self.table = buggy, (torch.arange(6.0) / 7).sin()

    def forward(self, x):
        if x.shape[1] > len(self.table):
            self.table = (torch.arange(float(x.shape[1])) / (x.shape[1] if self.buggy else 7)).sin()
        return x * self.table[: x.shape[1], None]


@fault("repeat", "1")
def a_table_is_rebuilt(buggy):
    return {"model": around(Table(buggy)), "args": series()}


@fault("repeat", "layer")
def a_cast_that_is_no_copy_lets_the_start_change(buggy):
    def forward(self, x):
        state = self.start.to(x.dtype, copy=not buggy)
        return x + state.add_(x.detach()[0, 0]) - x[0, 0]

    layer = Net(forward)
    layer.register_buffer("start", torch.ones(8))
    return {"model": Net(lambda self, x: self.layer(x), layer=layer), "args": series()}


@fault("repeat", "")
def a_mask_is_cached_by_its_shape(buggy):
    class Model(nn.Module):
        kept = None

        def forward(self, x, attention_mask):
            if not buggy or self.kept is None or self.kept.shape != attention_mask.shape:
                self.kept = attention_mask
            return (x * self.kept[..., None]).cumsum(1)

    return {"model": Model(), "args": (series(), torch.ones(3, 6))}


class Merging(nn.Linear):
    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += (-0.1 if mode else 0.1) * (self.factor if mode else 1.0)
        return super().train(mode)


@fault("repeat", "1")
def an_adapter_is_not_unmerged_in_full(buggy):
    layer = Merging(8, 8)
    layer.factor = 0.5 if buggy else 1.0
    return {"model": around(layer), "args": series()}


@fault("reload", "1")
def a_tensor_is_never_saved(buggy):
    def make_model():
        layer = Net(lambda self, x: x @ self.features)
        layer.register_buffer("features", torch.randn(8, 8), persistent=not buggy)
        return around(layer)

    return {"model": make_model(), "args": series(), "make_model": make_model}


@fault("reload", "1")
def saving_costs_a_bfloat16_weight_its_last_bit(buggy):
    def save(module, state, prefix, _):
        state[prefix + "weight"] = (module.weight.view(torch.int16) | buggy).view(torch.bfloat16)

    layer = nn.Linear(8, 8)
    layer.register_state_dict_post_hook(save)
    return {"model": around(layer).bfloat16(), "args": series().bfloat16()}


@fault("batch", "1")
def a_quantiser_shares_its_scale(buggy):
    def quantised(x):
        step = (x.abs().amax() if buggy else x.abs().amax(-1, keepdim=True)) / 127
        return (x / step).round() * step

    return {"model": around(Apply(quantised), 64).bfloat16(), "args": torch.randn(3, 30, 64).bfloat16()}


@fault("accumulation", "1")
def statistics_of_a_micro_batch(buggy):
    def accumulate(model, micro_batches):
        for (x,) in micro_batches:
            model(x).sum().backward()

    norm = nn.BatchNorm1d(6) if buggy else nn.GroupNorm(2, 6)
    return {"model": around(norm).train(), "args": series(), "accumulate": accumulate}


@fault("checkpointing", "")
def a_reentrant_checkpoint_cuts_the_gradient(buggy):
    def forward(self, x):
        return self.head(checkpoint(self.block, x, use_reentrant=buggy) if self.use_checkpoint else self.block(x))

    model = Net(forward, block=nn.Sequential(nn.Linear(8, 8), nn.Dropout()), head=nn.Linear(8, 2), use_checkpoint=False)
    return {"model": model, "args": series()}


@fault("checkpointing", "0.1")
def a_buffer_is_updated_twice(buggy):
    block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(6, track_running_stats=buggy))
    model = nn.Sequential(
        Net(lambda self, x: self.get_submodule("1")(self.get_submodule("0")(x)), **dict(block.named_children()))
    )
    return {"model": model, "args": series()}


@seeds(1, 8)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_its_twin_passes(name, seeds):
    make, prop, site = FAULTS[name]
    for seed in seeds:
        torch.manual_seed(seed)
        report = gp.check_invariants(**make(True), expect=prop, seed=seed)
        assert [(each.evidence["property"], each.site) for each in report.findings] == [(prop, site)], str(report)
        passes(gp.check_invariants(**make(False), expect=prop, seed=seed))


def test_rows_keep_their_lengths_and_a_square_mask_its_shape():
    def forward(self, x, lengths, mask):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.rnn(packed)[1][0], self.layer(x, mask)

    model = Net(forward, rnn=nn.GRU(8, 4), layer=nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).eval()
    passes(gp.check_invariants(model, (series(), [6, 2, 4], torch.ones(6, 6).triu(1).bool()), expect="batch"))
    model = Net(lambda self, x, mask: self.layer(x, mask), layer=model.layer)
    passes(gp.check_invariants(model, (series(), torch.ones(6, 6).triu(1).bool()), expect="causal"))


def test_a_leak_behind_a_zero_weight_is_a_warning_unless_expected():
    layer = Net(lambda self, x: x + self.gate * x.mean(0), gate=nn.Parameter(torch.zeros(8)))
    report = passes(gp.check_invariants(around(layer), series()))
    assert [(each.site, "all zero" in each.message) for each in report.warnings] == [("1", True)]
    assert gp.check_invariants(around(layer), series(), expect="batch").findings[0].site == "1"


def test_padding_that_a_zero_bias_will_fill_holds_for_now():
    class Model(nn.LayerNorm):
        def forward(self, x, attention_mask):
            return super().forward(x * attention_mask[..., None]).cumsum(1)

    report = passes(gp.check_invariants(Model(8), (series(), torch.ones(3, 6)), expect="padding"))
    assert ["all zero" in each.message for each in report.warnings] == [True]


def test_batch_norm_in_train_mode_is_a_warning_unless_expected():
    model = around(nn.BatchNorm1d(6)).train()
    report = passes(gp.check_invariants(model, series()))
    assert (report.warnings[0].site, "model.eval()" in report.warnings[0].message) == ("1", True)
    assert gp.check_invariants(model, series(), expect="batch").verdict == "fail"
    assert passes(gp.check_invariants(model.eval(), series())).warnings == []


def test_draws_that_cannot_be_shared_are_no_verdict():
    model = around(Apply(lambda x: x * torch.randint(1, 9, x.shape))).train()
    report = gp.check_invariants(model, series(), expect="batch")
    assert (report.verdict, "random numbers" in report.summary) == ("inconclusive", True)


def raw_cumsum(x, dim):
    """A kernel that takes any memory for float32."""
    x = x.contiguous()
    values = np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr())).reshape(x.shape)
    return torch.from_numpy(values.cumsum(dim))


@pytest.mark.parametrize(("dim", "verdict"), [(0, "fail"), (1, "pass")])
def test_a_model_that_cannot_run_in_float64_is_checked_in_its_own_dtype(dim, verdict):
    report = gp.check_invariants(around(Apply(lambda x: raw_cumsum(x, dim))), series(), expect="batch")
    assert (report.verdict, "its own dtypes" in report.notes[0]) == (verdict, True)
    assert report.resolution in (None, pytest.approx(6e-5, rel=0.1))


@torch.library.custom_op("invariants::cumsum", mutates_args=())
def float32_cumsum(x: torch.Tensor, leak: float) -> torch.Tensor:
    if torch.finfo(x.dtype).bits != 32:
        raise RuntimeError("only float32")
    return x.cumsum(1) + leak * x.sum(0)


@pytest.mark.parametrize(("leak", "verdict"), [(1e-3, "fail"), (0.0, "pass")])
def test_an_operator_without_float64_runs_in_float32(leak, verdict):
    report = gp.check_invariants(around(Apply(lambda x: float32_cumsum(x, leak))), series(), expect="batch")
    assert (report.verdict, "no float64 form" in "".join(report.notes)) == (verdict, verdict == "pass")
    assert report.resolution in (None, pytest.approx(6e-5, rel=0.1))


def test_a_model_without_a_stack_of_blocks_is_checkpointed_too():
    attention = Net(lambda self, x: self.attention(x, x, x), attention=nn.MultiheadAttention(8, 2))
    for model in (attention, nn.GRU(8, 8)):
        passes(gp.check_invariants(model, series(), expect="checkpointing"))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (attention_takes_the_rows_for_the_sequence, "batch_first=False"),
        (a_reentrant_checkpoint_cuts_the_gradient, "use_reentrant=False"),
    ],
)
def test_the_advice_fits_the_fault(make, words):
    assert words in gp.check_invariants(**make(True), expect=FAULTS[make.__name__][1]).findings[0].message
