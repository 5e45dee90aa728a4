import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from gradproof._conformance.catalogue.references import weighted_embedding_bag
from gradproof.ops import _half_sums
from tests.cases.tools import passes, randn

COMBINERS = ["sum", "mean", "sqrtn", "max"]
INDICES, OFFSETS = torch.tensor([3, 1, 1, 0, 4, 2, 2]), torch.tensor([0, 3, 3, 5])


def test_formulas_by_hand():
    table, indices, weights = torch.tensor([[1.0], [10.0]]), torch.tensor([[0, 1]]), torch.tensor([[3.0, 4.0]])
    for combiner, weighted, plain in [("sum", 43, 11), ("mean", 43 / 7, 5.5), ("sqrtn", 43 / 5, 11 / 2**0.5)]:
        assert gp.ops.embedding_bag(indices, table, weights=weights, combiner=combiner).item() == pytest.approx(
            weighted
        )
        assert gp.ops.embedding_bag(indices, table, combiner=combiner).item() == pytest.approx(plain)
    for scale in (1e-30, 1e30):
        assert gp.ops.embedding_bag(indices, table, weights=scale * weights, combiner="sqrtn").item() == pytest.approx(
            43 / 5
        )
    assert gp.ops.embedding_bag(indices, -table, combiner="max").item() == -1


@pytest.mark.heavy
def test_passes_its_own_sweep():
    report = passes(gp.check_op("weighted_embedding_bag", gp.ops.embedding_bag))
    assert not any(cell["unsupported"] for cell in report.grid)
    assert {cell["dtype"] for cell in report.grid if cell["varied"] == "gradients"} == {
        "float64",
        "float32",
        "bfloat16",
        "float16",
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sparse", [False, True])
def test_half_precision_is_summed_in_float32(dtype, sparse):
    table = torch.full((3, 4), 100.0, dtype=dtype, requires_grad=True)
    ones = torch.ones(5000, 1, dtype=torch.int64)
    gp.ops.embedding_bag(ones, table, sparse=sparse).sum().backward()
    assert table.grad.is_sparse == sparse
    assert table.grad.to_dense()[1, 0] == torch.tensor(5000.0).to(dtype)
    assert gp.ops.embedding_bag(ones.T, table, combiner="mean")[0, 0] == 100  # the sum is past float16's range


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("combiner", ["sum", "mean"])
@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize("rows", [5, 40, 1000], ids=["all rows widened", "in blocks", "rows in use copied"])
def test_half_precision_is_rounded_once(dtype, combiner, padding_idx, rows, monkeypatch):
    monkeypatch.setattr(_half_sums, "BLOCK_ELEMENTS", 7 * 16)
    # Whole numbers add up exactly in any order, and their sums often lie halfway between two values of the dtype.
    table, seed = (torch.randint(-1000, 1000, (count, 16)).to(dtype) for count in (rows, 8))
    indices = torch.randint(1, min(rows, 20), (60,), dtype=torch.int32)
    indices[4:20] = 0
    offsets = torch.tensor([0, 0, 2, 4, 4, 36, 52, 60])  # each length is 0 or a power of two, so a mean is exact too
    results = []
    for each in (table.requires_grad_(), table.detach().float().requires_grad_()):
        result = gp.ops.embedding_bag(indices, each, offsets, combiner=combiner, padding_idx=padding_idx)
        results.append([result.to(dtype), torch.autograd.grad(result, each, seed.to(each))[0].to(dtype)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_half_precision_sums_keep_autograds_features():
    table = randn(5, 4, dtype=torch.bfloat16)
    passes(gp.check_gradients(lambda table: gp.ops.embedding_bag(INDICES, table, OFFSETS).square(), table, order=2))
    only_padding = gp.ops.embedding_bag(INDICES * 0, table, OFFSETS, padding_idx=0)
    with torch.no_grad():
        table.add_(1)  # as an optimizer's step does, which the backward does not mind
    assert not only_padding.any() and not torch.autograd.grad(only_padding.sum(), table)[0].any()

    tables = randn(2, 5, 4, dtype=torch.bfloat16)
    torch.vmap(lambda table: gp.ops.embedding_bag(INDICES, table, OFFSETS))(tables).sum().backward()
    assert tables.grad[..., 0].tolist() == [INDICES.bincount().tolist()] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("combiner", "weights"), [("mean", [1.0, -1.0]), ("mean", [0.0, 0.0]), ("sqrtn", [0.0, 0.0])])
def test_a_zero_denominator_gives_zeros_and_no_gradient(combiner, weights, dtype):
    table, weights = randn(3, 4, dtype=dtype), torch.tensor([weights], requires_grad=True)
    result = gp.ops.embedding_bag(torch.tensor([[0, 2]]), table, weights=weights, combiner=combiner)
    result.sum().backward()
    assert result.dtype == dtype and not result.any() and not table.grad.any() and not weights.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("combiner", COMBINERS)
def test_padding_is_left_out_whatever_its_row_holds(combiner, dtype):
    table = torch.tensor([[torch.nan], [2.0]], dtype=dtype, requires_grad=True)
    weights = None if combiner == "max" else torch.ones(2, 2, requires_grad=True)
    indices = torch.tensor([[0, 1], [0, 0]])
    result = gp.ops.embedding_bag(indices, table, weights=weights, combiner=combiner, padding_idx=0)
    result.sum().backward()
    assert result.tolist() == [[2.0], [0.0]] and table.grad.tolist() == [[0.0], [1.0]]
    assert weights is None or not weights.grad[indices == 0].any()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"indices": torch.tensor([0, 5, 0, 0, 0, 0, 0])}, r"indices\[1\] is 5, but the table has 5 rows"),
        ({"indices": -INDICES}, r"indices\[0\] is -3"),
        ({"indices": INDICES.float()}, "int32 or int64"),
        ({"offsets": torch.tensor([1, 3])}, r"offsets\[0\] is 1"),
        ({"offsets": torch.tensor([0, 4, 2])}, r"offsets\[2\] is 2"),
        ({"offsets": torch.tensor([0, 9])}, r"offsets\[1\] is 9"),
        ({"offsets": None}, "a bag in each row"),
        ({"weights": torch.ones(3)}, "shaped like indices"),
        ({"weights": torch.ones(7), "combiner": "max"}, "takes no weights"),
        ({"combiner": "avg"}, "combiner must be"),
        ({"padding_idx": 5}, "padding_idx must be"),
    ],
)
def test_bad_arguments(change, words):
    with pytest.raises(gp.GradproofError, match=words):
        gp.ops.embedding_bag(**{"indices": INDICES, "table": randn(5, 2), "offsets": OFFSETS} | change)


def test_module_is_a_drop_in_for_torchs():
    ours, theirs = (
        gp.ops.EmbeddingBag(5, 3, combiner="mean", padding_idx=-3),
        torch.nn.EmbeddingBag(5, 3, padding_idx=2),
    )
    assert not ours.weight[2].any() and "combiner='mean', padding_idx=2" in repr(ours)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(INDICES, OFFSETS), theirs(INDICES, OFFSETS))
    passes(gp.check_gradients(ours, (INDICES, OFFSETS, randn(7).detach().exp().requires_grad_()), allow=()))
    with pytest.raises(IndexError):
        ours(INDICES + 3, OFFSETS)


def test_a_sparse_gradient_steps_sparse_adam():
    for combiner in COMBINERS:
        bag = gp.ops.EmbeddingBag(9, 3, combiner=combiner, sparse=True)
        before = bag.weight.detach().clone()
        bag(INDICES, OFFSETS).sum().backward()
        torch.optim.SparseAdam(bag.parameters()).step()
        assert torch.equal(bag.weight[5:], before[5:]) and not torch.equal(bag.weight[:5], before[:5])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    ("combiner", "dtype", "padding_idx"),
    [
        ("mean", torch.float32, None),
        ("sqrtn", torch.bfloat16, 1),
        ("max", torch.float16, None),
        ("sum", torch.float32, 2),
    ],
)
def test_compiles_whole(backend, combiner, dtype, padding_idx):
    torch.compiler.reset()
    compiled = torch.compile(gp.ops.embedding_bag, fullgraph=True, backend=backend)
    table, weights = (
        randn(5, 8, dtype=dtype),
        None if combiner == "max" else randn(7, seed=1).detach().exp().requires_grad_(),
    )
    leaves, options = (
        [table] + [weights] * (weights is not None),
        {"weights": weights, "combiner": combiner, "padding_idx": padding_idx},
    )
    for indices, offsets in ((INDICES, OFFSETS), (INDICES.flip(0), OFFSETS[:3])):
        got, expected = (f(indices, table, offsets, **options) for f in (compiled, weighted_embedding_bag))
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), leaves) for result in (got, expected)))
    with pytest.raises(gp.GradproofError, match="the table has 5 rows"):
        compiled(INDICES + 1, table, OFFSETS, **options)


def test_no_tensor_of_bags_by_length_by_width():
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.extend(t.numel() for t in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(t))
            return result

    indices, weights = torch.randint(50, (40, 30)), randn(40, 30)
    for dtype in (torch.float32, torch.bfloat16):
        with Sizes():
            gp.ops.embedding_bag(indices, randn(50, 16, dtype=dtype), weights=weights, combiner="mean").sum().backward()
    assert max(sizes) == indices.numel()


@pytest.mark.cuda
def test_on_a_gpu():
    passes(gp.check_op("weighted_embedding_bag", gp.ops.embedding_bag, devices=["cuda"]))
    with pytest.raises(IndexError):
        gp.ops.embedding_bag(INDICES.cuda() + 1, randn(5, 2).cuda(), OFFSETS.cuda())
    assert F.relu(torch.ones(1, device="cuda")).item() == 1  # the GPU is still usable
