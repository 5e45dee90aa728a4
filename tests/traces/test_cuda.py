"""Recording on a GPU. Run with `make test-cuda`."""

import copy
import warnings

import pytest
import torch

import gradproof as gp
from tests.cases.tools import passes, scaled
from tests.cases.training import TASKS, Classifier, Language, reordered, train

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("detail", ["full", "sketch"])
@pytest.mark.parametrize("task", [task for task in TASKS if task is not Classifier], ids=lambda task: task.__name__)
def test_gpu_against_cpu(task, detail, tmp_path):
    model, options = task.model(), {"detail": detail, "length": 6}
    cpu, gpu = train(task, model, tmp_path / "cpu", **options), copy.deepcopy(model).cuda()
    passes(gp.diff(cpu, train(task, gpu, tmp_path / "gpu", **options)))
    passes(gp.diff(cpu, train(task, gpu, tmp_path / "half", autocast=torch.bfloat16, **options)))
    torch.set_float32_matmul_precision("high")
    try:
        lowered = train(task, gpu, tmp_path / "tf32", **options)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "tf32 in the candidate" in " ".join(passes(gp.diff(cpu, lowered)).notes)


def test_a_sketched_step_waits_once_for_the_gpu(tmp_path):
    """Torch itself tells of each wait, also of those inside an operator, which `tests/cases/waits.py` cannot see."""

    def waits_in_a_step():
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model(x).square().mean().backward()
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(each.message) for each in caught)

    model, x = Classifier.model().cuda(), torch.randn(2048, 32, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    plain = [waits_in_a_step() for _ in range(2)]
    with gp.record(model, tmp_path, optimizer=optimizer, detail="sketch"):
        recorded = [waits_in_a_step() for _ in range(2)]
    assert recorded[1] - plain[1] == 1 and gp.open_trace(tmp_path).steps == [0, 1]


def test_a_backward_bug_on_the_gpu(tmp_path):
    def each(model, step):
        if step == 2:
            model.layers[0].mlp.act.register_forward_hook(lambda module, args, output: scaled(1.01)(output))

    model = Language.model()
    broken = train(Language, copy.deepcopy(model).cuda(), tmp_path / "b", length=3, each=each)
    for reference in (train(Language, model, tmp_path / "a", length=3, detail="sketch"), model.cuda()):
        assert [(f.step, f.site) for f in gp.diff(reference, broken).findings] == [(2, "layers.0.mlp.act")]


def test_dropout_on_the_gpu(tmp_path):
    model = Classifier.model().cuda()
    a = train(Classifier, model, tmp_path / "a", length=3)
    passes(gp.diff(a, train(Classifier, reordered(model), tmp_path / "b", length=3)))
    passes(gp.diff(model, a))
    trace, weights = gp.open_trace(a), train(Classifier, model, None, length=2)[1]
    assert all(torch.equal(trace.parameter(2, name), value.cpu()) for name, value in weights.items())
