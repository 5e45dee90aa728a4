"""Training runs that part, and runs that only drift."""

import copy

import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof._traces.overview import overview
from tests.cases import sweeps
from tests.cases.tools import Apply, mlp, only_finding, passes, randn, scaled
from tests.cases.training import TASKS, Classifier, Encoder, Language, Regression, adamw, reordered, train

DETAILS = pytest.mark.parametrize("detail", ["full", "sketch"])


def where(report):
    assert len(report.findings) == 1, str(report)
    return report.findings[0].step, report.findings[0].phase, report.findings[0].site


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.05, "momentum": 0.9} | options)


def from_step(first, site, hook):
    return lambda model, step: step == first and model.get_submodule(site).register_forward_hook(hook)


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    torch.manual_seed(0)
    model = Language.model()
    return model, train(Language, model, tmp_path_factory.mktemp("language") / "a")


@pytest.mark.parametrize(("detail", "twin"), sweeps.one_in(2, [("sketch", reordered), ("full", copy.deepcopy)]))
class TestTwentySteps:
    def test_healthy(self, language, tmp_path, detail, twin):
        report = passes(gp.diff(language[1], train(Language, twin(language[0]), tmp_path, detail=detail)))
        assert [point["step"] for point in report.drift] == list(range(20))
        drifted = twin is reordered
        assert (0 < report.drift[-1]["weights"] < 1e-3) == drifted == ("drift apart" in " ".join(report.notes))
        assert ("same bits" in report.summary) != drifted

    def test_skipped_batch(self, language, tmp_path, detail, twin):
        report = gp.diff(language[1], train(Language, twin(language[0]), tmp_path, detail=detail, skip=12, length=14))
        assert where(report) == (12, "input", None)
        assert "skipped one" in only_finding(report, "different-batch").message

    def test_decay_on_one_tensor(self, language, tmp_path, detail, twin):
        def exempting(model):
            rest = [p for p in model.parameters() if p is not model.norm.weight]
            return torch.optim.AdamW([{"params": rest}, {"params": [model.norm.weight], "weight_decay": 0.0}], lr=1e-3)

        other = train(Language, twin(language[0]), tmp_path, detail=detail, optimizer=exempting, length=2)
        report = gp.diff(language[1], other)
        assert where(report) == (0, "update", "norm")
        assert report.findings[0].names == ("norm.weight",) and "weight_decay=0.0" in report.findings[0].message

    @pytest.mark.parametrize("site", ["layers.1.mlp.act", "layers.0.attn"])
    def test_backward_bug_from_step_7(self, language, tmp_path, detail, twin, site):
        each = from_step(7, site, lambda module, args, output: scaled(1.01)(output))
        report = gp.diff(language[1], train(Language, twin(language[0]), tmp_path, detail=detail, each=each, length=9))
        assert where(report) == (7, "backward", site)
        assert "1.01 times too large" in report.findings[0].message


@pytest.mark.parametrize("seed", sweeps.one_in(2, range(2)))
@pytest.mark.parametrize("task", sweeps.one_in(3, TASKS[1:]), ids=lambda task: task.__name__)
def test_rounding_alone_passes(task, seed, tmp_path):
    torch.manual_seed(seed)
    model = task.model()
    options = {
        "optimizer": [adamw, sgd][seed],
        "detail": ["sketch", "full"][seed],
        "clip": [1.0, None][seed],
        "length": 10,
    }
    reference = train(task, model, tmp_path / "a", **options)
    passes(gp.diff(reference, train(task, reordered(model), tmp_path / "b", **options)))
    passes(gp.diff(reference, train(task, model, tmp_path / "c", autocast=torch.bfloat16, **options)))
    passes(gp.diff(reference, train(task, model.to([torch.bfloat16, torch.float64][seed]), tmp_path / "d", **options)))


class HandmadeAdam(torch.optim.Optimizer):
    def __init__(self, parameters, corrected):
        super().__init__(parameters, {"lr": 1e-3})
        self.corrected, self.count = corrected, 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for p in self.param_groups[0]["params"]:
            m, v = self.state[p].setdefault("moments", (torch.zeros_like(p), torch.zeros_like(p)))
            m.lerp_(p.grad, 0.1), v.lerp_(p.grad**2, 0.001)
            first = 1 - 0.9**self.count if self.corrected or self.count == 1 else 1
            p -= 1e-3 * (m / first) / ((v / (1 - 0.999**self.count)).sqrt() + 1e-8)


def decaying_by_hand(model):
    optimizer = adamw(model)
    optimizer.register_step_post_hook(lambda *_: model[3].weight.data.mul_(1 - 1e-4) is None or None)
    return optimizer


def scheduled(model):
    optimizer = adamw(model)
    steps = iter(range(100))
    optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0].update(lr=1e-3 if next(steps) < 1 else 9e-4))
    return optimizer


def clamp(model, step):
    if step == 2:
        model[3].weight.data.clamp_(-0.1, 0.1)


def freeze(model, step):
    model[0].requires_grad_(step < 1)


def forgetful(model):
    optimizer = adamw(model)
    optimizer.zero_grad = lambda: None
    return optimizer


FAULTS = {
    "clipping": ({"clip": 0.1}, (0, "update"), "clipping"),
    "schedule": ({"optimizer": scheduled}, (2, "update"), "lr=0.0009"),
    "decay by hand": ({"optimizer": decaying_by_hand}, (0, "update"), "as with another weight decay"),
    "left out": (
        {"optimizer": lambda m: torch.optim.AdamW(m[1:].parameters(), lr=1e-3)},
        (0, "update"),
        "never updated",
    ),
    "changed between steps": ({"each": clamp}, (2, "forward"), "outside the optimizer"),
    "frozen": ({"each": freeze}, (1, "backward"), "0.weight is frozen only in the candidate"),
    "no zero_grad": ({"optimizer": forgetful}, (1, "backward"), "zero_grad"),
    "forward": ({"each": from_step(1, "2.norm1", lambda m, a, y: y + 0.01)}, (1, "forward"), "its output differs"),
    "NaN": (
        {"each": from_step(1, "2.norm1", lambda m, a, y: y.sqrt())},
        (1, "forward"),
        "NaN or infinity first appears",
    ),
    "cut": ({"each": from_step(1, "2.linear2", lambda m, a, y: y.detach())}, (1, "backward"), "has left the graph"),
}


@DETAILS
@pytest.mark.parametrize("name", sweeps.one_in(2, FAULTS))
def test_fault_beside_rounding(name, detail, tmp_path):
    model, (options, expected, words) = Encoder.model(), FAULTS[name]
    reference = train(Encoder, model, tmp_path / "a", detail=detail, length=3)
    report = gp.diff(reference, train(Encoder, reordered(model), tmp_path / "b", detail=detail, length=3, **options))
    assert where(report)[:2] == expected and words in report.findings[0].message, str(report)


@DETAILS
@pytest.mark.parametrize("corrected", [True, False])
def test_an_optimizer_of_ones_own(corrected, detail, tmp_path):
    model, options = Encoder.model(), {"detail": detail, "length": 4}
    a = train(Encoder, model, tmp_path / "a", optimizer=lambda m: torch.optim.Adam(m.parameters()), **options)
    b = train(
        Encoder,
        reordered(model),
        tmp_path / "b",
        optimizer=lambda m: HandmadeAdam(m.parameters(), corrected),
        **options,
    )
    assert [(f.step, f.phase) for f in gp.diff(a, b).findings] == [(1, "update")] * (not corrected)


def hooked(module, args, output):
    output.register_hook(lambda gradient: gradient * 1.5)


@pytest.mark.parametrize(
    ("site", "hook"),
    [("1.linear1", hooked), ("1", hooked), ("1.dropout1", lambda m, a, y: scaled(1.5)(y))],
    ids=["hook on a leaf", "hook on a parent", "site that hands its input on"],
)
def test_backward_fault_is_placed(site, hook, tmp_path):
    model = Encoder.model()
    a = train(Encoder, model, tmp_path / "a", length=1)
    assert where(gp.diff(a, train(Encoder, model, tmp_path / "b", length=1, each=from_step(0, site, hook)))) == (
        0,
        "backward",
        site,
    )


def test_another_loss_is_outside_the_model(tmp_path):
    class Summed(Regression):
        loss = staticmethod(lambda output, target: 4 * Regression.loss(output, target))

    model = Regression.model()
    report = gp.diff(train(Regression, model, tmp_path / "a", length=1), train(Summed, model, tmp_path / "b", length=1))
    assert where(report) == (0, "backward", None) and "4.00 times too large" in report.findings[0].message


def test_other_random_draws(tmp_path):
    model = Classifier.model()
    a = train(Classifier, model, tmp_path / "a", length=3)
    report = gp.diff(
        a, train(Classifier, model, tmp_path / "b", length=3, each=lambda m, step: step == 2 and torch.rand(1))
    )
    assert (only_finding(report, "different-draws").step, report.findings[0].site) == (2, "3")


def test_other_initial_weights(tmp_path):
    a, b = (train(Encoder, Encoder.model(), tmp_path / name, length=1, detail="sketch") for name in "ab")
    finding = only_finding(gp.diff(a, b), "different-weights")
    assert (finding.step, finding.site, finding.names[0]) == (0, "0", "0.weight") and "seed" in finding.message


def test_running_statistics(tmp_path):
    model = Classifier.model()
    a = train(Classifier, model, tmp_path / "a", length=3)
    model[1].momentum = 0.01
    finding = only_finding(gp.diff(a, train(Classifier, model, tmp_path / "b", length=3)), "different-weights")
    assert (finding.step, finding.site, finding.names) == (0, "1", ("1.running_mean", "1.running_var"))


@DETAILS
def test_accumulation_against_one_large_batch(detail, tmp_path):
    class Undivided(Language):
        loss = staticmethod(lambda output, target: 2 * Language.loss(output, target))

    model, options = Language.model(), {"detail": detail, "length": 3}
    a = train(Language, model, tmp_path / "a", **options)
    passes(gp.diff(a, train(Language, model, tmp_path / "b", parts=2, **options)))
    assert where(gp.diff(a, train(Undivided, model, tmp_path / "c", parts=2, **options)))[:2] == (0, "backward")
    assert where(gp.diff(a, train(Language, model, tmp_path / "d", parts=2, skip=1, **options)))[:2] == (1, "input")


@DETAILS
def test_steps_in_between_that_were_not_recorded(detail, tmp_path):
    model, options = Encoder.model(), {"detail": detail, "length": 11, "steps": [0, 10]}
    a = train(Encoder, model, tmp_path / "a", **options)
    passes(gp.diff(a, train(Encoder, reordered(model), tmp_path / "b", **options)))
    each = from_step(4, "1.linear1", lambda m, a, y: scaled(-1.0)(y))
    finding = only_finding(gp.diff(a, train(Encoder, model, tmp_path / "c", each=each, **options)), "different-weights")
    assert finding.step == 10 and "steps 1 to 9" in finding.message


@DETAILS
def test_exact(detail, tmp_path):
    def nudged(module, args, output):
        output.data.view(-1)[777] = output.data.view(-1)[777].nextafter(torch.tensor(9.0))

    model, options = Language.model(), {"detail": detail, "length": 3}
    a = train(Language, model, tmp_path / "a", **options)
    passes(gp.diff(a, train(Language, model, tmp_path / "b", **options), exact=True))
    b = train(Language, model, tmp_path / "c", each=from_step(2, "layers.1.mlp.up_proj", nudged), **options)
    passes(gp.diff(a, b))
    report = gp.diff(a, b, exact=True)
    assert where(report) == (2, "forward", "layers.1.mlp.up_proj") and only_finding(report, "different-bits")


def scaled_run(model, path, overflow=None, fused=False, init_scale=256.0, **options):
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler, generator = (
        torch.amp.GradScaler("cpu", init_scale, enabled=init_scale > 0),
        torch.Generator().manual_seed(0),
    )
    with gp.record(model, path, optimizer=optimizer, **options):
        for step in range(5):
            x, target = Regression.batch(generator)
            scaler.scale(Regression.loss(model(x), target) * (1e38 if step == overflow else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return path


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaler(fused, tmp_path):
    model = Regression.model()
    plain, healthy = scaled_run(model, tmp_path / "a", init_scale=0), scaled_run(model, tmp_path / "b", fused=fused)
    passes(gp.diff(plain, healthy))
    assert torch.allclose(*(gp.open_trace(path).gradient(1, "0.weight") for path in (plain, healthy)))
    skipping = scaled_run(model, tmp_path / "c", 2, fused)
    assert gp.open_trace(skipping).steps == list(range(5))
    assert only_finding(gp.diff(healthy, skipping), "skipped-step").step == 2
    passes(gp.diff(skipping, scaled_run(reordered(model), tmp_path / "d", 2, fused)))
    assert (
        only_finding(gp.diff(healthy, scaled_run(model, tmp_path / "e", 2, fused, steps=[4])), "skipped-step").step == 2
    )


def test_resumed_run_without_its_optimizer_state(tmp_path):
    model, batch = Regression.model(), Regression.batch(torch.Generator().manual_seed(0))
    optimizer = adamw(model)

    def steps(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            Regression.loss(model(batch[0]), batch[1]).backward()
            optimizer.step()

    for _ in range(10):
        steps(model, optimizer)
    loaded, bare = copy.deepcopy((model, optimizer)), copy.deepcopy(model)
    for name, run in {"a": (model, optimizer), "b": loaded, "c": (bare, adamw(bare))}.items():
        with gp.record(run[0], tmp_path / name, optimizer=run[1], first_step=30):
            steps(*run)
    passes(gp.diff(tmp_path / "a", tmp_path / "b"))
    assert where(gp.diff(tmp_path / "a", tmp_path / "c"))[:2] == (30, "update")


@pytest.mark.parametrize("names", [None, {"*": "body.*"}])
def test_renamed_model(names, tmp_path):
    model = Encoder.model()
    renamed = nn.Sequential()
    renamed.add_module("body", copy.deepcopy(model))
    a = train(Encoder, model, tmp_path / "a", length=2)
    passes(gp.diff(a, train(Encoder, renamed, tmp_path / "b", length=2), names=names))
    renamed.body[2].norm2.eps = 1e-2
    assert where(gp.diff(a, train(Encoder, renamed, tmp_path / "c", length=2), names=names))[2] == "body.2.norm2"


def test_a_site_whose_outputs_agree_is_right(tmp_path):
    def model(factor):
        torch.manual_seed(0)
        inner = nn.Sequential(Apply(lambda x: x * factor), Apply(lambda x: x / factor))
        return nn.Sequential(nn.Linear(8, 8), inner, nn.Linear(8, 1))

    a, b = (train(Regression, model(factor), tmp_path / str(factor), length=2) for factor in (1.0, 3.0))
    assert "though tensors inside it do not" in " ".join(passes(gp.diff(a, b)).notes)


def test_only_some_sites(tmp_path):
    model, options = Language.model(), {"length": 4, "include": "*.mlp"}
    a = train(Language, model, tmp_path / "a", **options)
    passes(gp.diff(a, train(Language, reordered(model), tmp_path / "b", **options)))
    for site, expected in (("layers.1.mlp.act", "layers.1.mlp"), ("layers.1.attn", None)):
        each = from_step(2, site, lambda m, a, y: 1.1 * y)
        assert where(gp.diff(a, train(Language, model, tmp_path / site, each=each, **options))) == (
            2,
            "forward",
            expected,
        )


def test_settings_that_differ_are_listed(tmp_path):
    model = Regression.model()
    a = train(Regression, model, tmp_path / "a", length=1)
    torch.backends.cudnn.benchmark = True
    try:
        b = train(Regression, model, tmp_path / "b", length=1)
    finally:
        torch.backends.cudnn.benchmark = False
    assert passes(gp.diff(a, b)).notes == ["cudnn benchmark differs: False in the reference, True in the candidate."]


def test_no_common_step_is_no_pass(tmp_path):
    model = Regression.model()
    a, b = (train(Regression, model, tmp_path / str(step), length=2, steps=step) for step in range(2))
    assert gp.diff(a, b).verdict == "inconclusive"


def test_live_reference_follows_a_run_with_dropout(tmp_path):
    model = Classifier.model()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    passes(gp.diff(model, train(Classifier, reordered(model), tmp_path / "a", length=3, parts=2)))
    each = from_step(2, "4", lambda m, a, y: scaled(1.001)(y))
    assert where(gp.diff(model, train(Classifier, model, tmp_path / "b", length=3, each=each))) == (2, "backward", "4")
    assert all(torch.equal(value, before[0][name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), before[1]) and all(p.grad is None for p in model.parameters())
    with pytest.raises(gp.GradproofError, match='needs a trace with detail="full"'):
        gp.diff(model, train(Classifier, model, tmp_path / "c", length=1, detail="sketch"))


def adversarial(models, path, lr=0.01, clear=True, freeze=False):
    models = copy.deepcopy(models)
    maker, judge = models["maker"], models["judge"]
    optimizers = torch.optim.SGD(judge.parameters(), lr), torch.optim.SGD(maker.parameters(), 0.01)
    with gp.record(models, path, optimizer=optimizers):
        for step in range(3):
            fake = maker(randn(16, 4, seed=step).detach())
            if clear:
                optimizers[0].zero_grad()
            judge.requires_grad_(True)(fake.detach()).square().mean().backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            (judge.requires_grad_(not freeze)(fake) - 1).square().mean().backward()
            optimizers[1].step()
    return path


def test_an_update_in_the_middle_of_a_step(tmp_path):
    models = nn.ModuleDict({name: mlp(torch.tanh, width=4) for name in ("maker", "judge")})
    a = adversarial(models, tmp_path / "a")
    passes(gp.diff(a, adversarial(reordered(models), tmp_path / "b", freeze=True)))
    assert (
        "lr=0.02" in only_finding(gp.diff(a, adversarial(models, tmp_path / "c", lr=0.02)), "different-update").message
    )
    assert "zero_grad" in gp.diff(a, adversarial(models, tmp_path / "d", clear=False)).findings[0].message


def test_a_closure_that_runs_between_updates(tmp_path):
    def run(model, lr):
        optimizer, (x, target) = torch.optim.LBFGS(model.parameters(), lr, max_iter=3), batch

        def closure():
            optimizer.zero_grad()
            (loss := Regression.loss(model(x), target)).backward()
            return loss

        with gp.record(model, tmp_path / str(lr), optimizer=optimizer):
            optimizer.step(closure)
        return tmp_path / str(lr)

    model, batch = Regression.model(), Regression.batch(torch.Generator().manual_seed(0))
    assert where(gp.diff(run(copy.deepcopy(model), 0.1), run(model, 0.2)))[:2] == (0, "update")


def test_harmless_orders(tmp_path):
    model, x = nn.ModuleDict({name: nn.Linear(4, 4) for name in "ab"}), torch.randn(3, 4)
    for order in ("ab", "ba"):
        twin = copy.deepcopy(model)
        with gp.record(twin, tmp_path / order):
            sum(twin[name](x + (name == "a")).sum() for name in order).backward()
    passes(gp.diff(tmp_path / "ab", tmp_path / "ba"))


def test_a_live_reference_follows_validation(tmp_path):
    def validate(model, step):
        with torch.no_grad():
            model.eval()(torch.ones(4, 32))
        model.train()

    model = Classifier.model()
    passes(gp.diff(model, train(Classifier, model, tmp_path, length=2, each=validate)))
    assert model.training


def test_steps_that_never_end(tmp_path):
    model = Regression.model()
    a, optimizer = train(Regression, model, tmp_path / "a", length=2), adamw(model)
    with pytest.warns(RuntimeWarning, match="2 updates as one step"), gp.record(model, tmp_path / "b"):
        for _ in range(2):
            model(torch.ones(32, 8)).sum().backward()
            optimizer.step()
    assert "did not end" in gp.diff(a, tmp_path / "b").findings[0].message


def validated(path, validate=True, back=True, grad=False, parts=1, frozen=False, shift=0.0):
    """Two steps, with a validation pass between them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Dropout(), nn.Linear(8, 1))
    optimizer, x = sgd(model), torch.randn(6, 4)
    with gp.record(model, path, optimizer=optimizer):
        for step in range(2):
            if step and validate:
                with torch.set_grad_enabled(grad):
                    model.eval()(x + shift)
                model.train(back)
            if frozen:
                model[2].eval()
            for _ in range(parts):
                model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return path


class TestValidation:
    @pytest.mark.parametrize("options", [{}, {"grad": True}, {"frozen": True}])
    def test_a_healthy_one_changes_no_setting(self, tmp_path, options):
        runs = validated(tmp_path / "a", validate=False, **options), validated(tmp_path / "b", **options)
        for report in (gp.diff(*runs), gp.diff(*runs[::-1])):
            assert "training=" not in str(passes(report))

    def test_nor_against_a_live_reference(self, tmp_path):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Dropout(), nn.Linear(8, 1))
        assert "training=" not in str(passes(gp.diff(model, validated(tmp_path))))

    @pytest.mark.parametrize(("validate", "grad", "parts"), [(True, False, 1), (False, True, 1), (True, False, 2)])
    def test_a_forgotten_return_to_train_mode(self, tmp_path, validate, grad, parts):
        reference = validated(tmp_path / "a", validate, parts=parts)
        report = gp.diff(reference, validated(tmp_path / "b", back=False, grad=grad, parts=parts))
        finding = report.findings[0]
        assert where(report) == (1, "forward", "1")
        assert "training=False and the reference training=True" in finding.message
        assert (finding.evidence.get("micro_batch"), finding.evidence["call"]) == (0 if parts > 1 else None, 1)

    def test_a_fault_in_it_is_placed_there(self, tmp_path):
        (finding,) = gp.diff(validated(tmp_path / "a"), validated(tmp_path / "b", shift=1.0)).findings
        assert "validation pass" in finding.message and "micro_batch" not in finding.evidence

    def test_show_counts_it_apart(self, tmp_path):
        assert "1 micro-batch of 5 call sites, 1 other call" in overview(str(validated(tmp_path)), 1).notes[0]
