"""Accumulation, padding and gradient penalties: what differs in the loop, and what only seems to."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.cases.tools import only_finding, passes, scaled

LENGTHS = (3, 5, 8, 6, 4, 4, 7, 2)


class Tagger(nn.Module):
    """Its width is also a length of some rows, so that no dim can be told by its size alone."""

    def __init__(self, unpads=False, eps=1e-5, factor=1.0, width=8):
        super().__init__()
        torch.manual_seed(0)
        self._unpads, self._factor = unpads, factor
        self.words, self.attend = nn.Embedding(20, width), nn.MultiheadAttention(width, 2, batch_first=True)
        self.norm, self.head = nn.LayerNorm(width, eps), nn.Linear(width, 20)

    def forward(self, ids, attention_mask=None):
        real = ids != 0 if attention_mask is None else attention_mask.bool()
        x = self.words(ids)
        mixed, _ = self.attend(x, x, x, key_padding_mask=~real)
        return self.head(scaled(self._factor)(self.norm(x + (mixed * real[..., None] if self._unpads else mixed))))


def padded(rows, left):
    ids = nn.utils.rnn.pad_sequence([row.flip(0) if left else row for row in rows], batch_first=True)
    return ids.flip(1) if left else ids


def accumulate(path, size, model=None, *, by="tokens", left=False, masked=True, ignored=0, seed=0, **options):
    model, generator = model or Tagger(), torch.Generator().manual_seed(seed)
    rows = [torch.randint(1, 20, (length,), generator=generator) for length in LENGTHS]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gp.record(model, path, optimizer=optimizer, **options):
        for start in range(0, len(rows), size):
            ids = padded(rows[start : start + size], left)
            logits = model(ids, attention_mask=(ids != 0).long()) if masked else model(ids)
            loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten(), ignore_index=ignored)
            share = {"tokens": (ids != 0).sum() / sum(LENGTHS), "rows": len(ids) / len(rows), "nothing": 1}[by]
            (share * loss).backward()
        optimizer.step()
    return path


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((8, 2), {}),
        ((2, 8), {"left": True, "seed": 1}),
        ((4, 3), {"masked": False, "seed": 2}),
        ((8, 1), {"masked": False, "left": True}),
    ],
)
class TestDynamicPadding:
    def test_weighted_by_tokens(self, sizes, options, tmp_path):
        report = passes(gp.diff(*(accumulate(tmp_path / str(size), size, **options) for size in sizes)))
        assert "forward, backward and update" in report.summary
        assert all(row["status"] == "verified" for row in report.coverage if row["part"] in ("weight", "output"))

    @pytest.mark.parametrize("by", ["rows", "nothing"])
    def test_a_wrong_weighting(self, sizes, options, by, tmp_path):
        runs = [accumulate(tmp_path / str(n), n, by=by if n == min(sizes) else "tokens", **options) for n in sizes]
        finding = only_finding(gp.diff(*runs), "different-gradient")
        assert (finding.site, finding.evidence["cause"]) == (None, "weighting")


@pytest.mark.parametrize(
    ("fault", "place"), [({"eps": 1e-2}, ("forward", "norm")), ({"factor": 1.01}, ("backward", ""))]
)
def test_a_fault_in_the_model_is_no_weighting(fault, place, tmp_path):
    (finding,) = gp.diff(accumulate(tmp_path / "a", 8), accumulate(tmp_path / "b", 2, Tagger(**fault))).findings
    assert (finding.phase, finding.site) == place and "cause" not in finding.evidence


def test_other_rows_are_another_batch(tmp_path):
    only_finding(gp.diff(accumulate(tmp_path / "a", 8), accumulate(tmp_path / "b", 2, seed=1)), "different-batch")


def test_sketches_of_micro_batches(tmp_path):
    def run(name, size, by):
        return accumulate(tmp_path / name, size, Tagger(width=64), by=by, detail="sketch")

    reference = run("a", 8, "tokens")
    assert "forward" not in passes(gp.diff(reference, run("b", 2, "tokens"))).summary
    message = only_finding(gp.diff(reference, run("c", 2, "rows")), "different-gradient").message
    assert "micro-batch" in message and "hook" not in message


@pytest.mark.parametrize("options", [{}, {"left": True, "masked": False}, {"detail": "sketch"}])
def test_padded_positions_take_no_blame(options, tmp_path):
    def run(name, **changes):
        return accumulate(tmp_path / name, 8, Tagger(width=32, **changes), **options)

    reference = run("a")
    assert "padded positions" in " ".join(passes(gp.diff(reference, run("b", unpads=True))).notes)
    assert only_finding(gp.diff(reference, run("c", unpads=True, eps=1e-2)), "different-code").site == "norm"


def test_padded_positions_that_the_loss_reads(tmp_path):
    runs = [accumulate(tmp_path / str(unpads), 8, Tagger(unpads), ignored=-100) for unpads in (False, True)]
    assert only_finding(gp.diff(*runs), "different-code").site == ""


def test_padded_positions_against_a_live_reference(tmp_path):
    passes(gp.diff(Tagger(), accumulate(tmp_path / "a", 8, Tagger(unpads=True))))
    assert gp.diff(Tagger(), accumulate(tmp_path / "b", 8, Tagger(unpads=True, eps=1e-2))).findings[0].site == "norm"
    assert gp.diff(Tagger(), accumulate(tmp_path / "c", 8, Tagger(unpads=True), ignored=-100)).findings[0].site == ""


@pytest.mark.parametrize("detail", ["full", "sketch"])
@pytest.mark.parametrize("training", [True, False])
def test_batch_statistics_under_accumulation(training, detail, tmp_path):
    for parts in (1, 4):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(3, 16, 3), nn.BatchNorm1d(16), nn.Tanh(), nn.Conv1d(16, 2, 1)).train(training)
        with gp.record(model, tmp_path / str(parts), detail=detail):
            for x in torch.randn(16, 3, 12).chunk(parts):
                (model(x).square().mean() / parts).backward()
    report = gp.diff(tmp_path / "1", tmp_path / "4")
    assert report.ok != training and all("1 is a BatchNorm, which" in finding.message for finding in report.findings)


class Potential(nn.Module):
    def __init__(self, create_graph=True):
        super().__init__()
        torch.manual_seed(0)
        self.energy, self.create_graph = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), create_graph

    def forward(self, x):
        x = x.clone().requires_grad_()
        energy = self.energy(x)
        return energy + torch.autograd.grad(energy.sum(), x, retain_graph=True, create_graph=self.create_graph)[0]


def penalised(path, create_graph, weight=1.0):
    critic = Potential().energy
    real, mixed = torch.randn(6, 4), torch.randn(6, 4, requires_grad=True)
    with gp.record(critic, path):
        loss = critic(real).mean()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=create_graph)
        (loss + weight * (slope.norm(dim=1) - 1).square().mean()).backward()
    return path


def test_a_gradient_penalty_without_a_graph(tmp_path):
    right, wrong = penalised(tmp_path / "a", True), penalised(tmp_path / "b", False)
    passes(gp.diff(right, penalised(tmp_path / "c", True)))
    (finding,) = gp.diff(right, wrong).findings
    assert (
        "candidate calls autograd.grad without create_graph=True" in finding.message
        and __name__.split(".")[-1] in finding.source
    )
    assert "reference calls autograd.grad without" in gp.diff(wrong, right).findings[0].message
    assert "create_graph" not in gp.diff(right, penalised(tmp_path / "d", True, weight=2.0)).findings[0].message


def test_a_gradient_inside_the_forward(tmp_path):
    for name, create_graph in (("a", True), ("b", True), ("c", False)):
        model = Potential(create_graph)
        with gp.record(model, tmp_path / name):
            model(torch.randn(6, 4)).square().mean().backward()
    for reference in (tmp_path / "a", Potential()):
        passes(gp.diff(reference, tmp_path / "b"))
        assert "create_graph=True" in gp.diff(reference, tmp_path / "c").findings[0].message


class Recurrent(Tagger):
    """It works on [length, rows], and leaves its last state unused."""

    def __init__(self):
        super().__init__()
        self.attend = nn.GRU(8, 8)

    def forward(self, ids, attention_mask=None):
        return self.head(self.attend(self.words(ids.T))[0]).transpose(0, 1)


def test_dynamic_padding_with_a_recurrent_layer(tmp_path):
    reference = accumulate(tmp_path / "a", 8, Recurrent())
    passes(gp.diff(reference, accumulate(tmp_path / "b", 2, Recurrent())))
    report = gp.diff(reference, accumulate(tmp_path / "c", 2, Recurrent(), by="rows"))
    assert only_finding(report, "different-gradient").evidence["cause"] == "weighting"
