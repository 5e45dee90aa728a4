"""More ways to break each law, each beside the healthy loop that is most like it."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import gradproof as gp
from gradproof._watch.api import StopTraining
from tests.cases import decoder
from tests.cases.sweeps import seeds
from tests.cases.tools import Apply, text_at
from tests.cases.watching import batches, is_quiet, kinds, net, train, watched

MISTAKES = {}


def mistake(kind, *, certain=True, at=None, says=""):
    """Registers a loop that takes whether it is buggy."""

    def register(loop):
        MISTAKES[loop.__name__] = loop, kind, certain, at, says
        return loop

    return register


def accumulate(micro_batch, steps=8, size=3, optimizer=None, model=None):
    """Calls `micro_batch(model, x, y, is_last)` for each, and steps after the last."""
    model = model or net()
    optimizer = optimizer or SGD(model.parameters(), lr=0.1)
    for index, (x, y) in enumerate(batches(steps * size), 1):
        micro_batch(model, x, y, index % size == 0)
        if index % size == 0:
            optimizer.step()
            optimizer.zero_grad()


# Gradients


@mistake("uncleared-gradient", at="head", says="head.weight")
def only_a_part_is_cleared(buggy):
    model = net()
    optimizer = Adam(model.parameters())
    for x, y in batches(10):
        (model.body if buggy else model).zero_grad(set_to_none=False)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@mistake("uncleared-gradient")
def cleared_every_other_step(buggy):
    model = net()
    optimizer = Adam(model.parameters(), fused=True)
    for step, (x, y) in enumerate(batches(12)):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step % 2 or not buggy:
            optimizer.zero_grad()


@mistake("uncleared-gradient")
def clearing_stops_late_in_the_run(buggy):
    model = net()
    optimizer = Adam(model.parameters())
    for step, (x, y) in enumerate(batches(75)):
        if step < 40 or not buggy:
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@mistake("uncleared-gradient")
def closure_does_not_clear(buggy):
    model = net()
    optimizer = SGD(model.parameters(), lr=0.01)
    for x, y in batches(8):

        def closure(x=x, y=y):
            if not buggy:
                optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()

        optimizer.step(closure=closure)


@mistake("uncleared-gradient", says="for another optimizer")
def critic_keeps_the_generators_gradient(buggy):
    generator, critic = net(8), net(1)
    for_generator, for_critic = Adam(generator.parameters()), Adam(critic.parameters())
    for x, _ in batches(10):
        if not buggy:
            for_critic.zero_grad()
        (F.softplus(critic(generator(x).detach())).mean() + F.softplus(-critic(x)).mean()).backward()
        for_critic.step()
        for_critic.zero_grad()
        F.softplus(-critic(generator(x))).mean().backward()
        for_generator.step()
        for_generator.zero_grad()


@mistake("stepped-twice", at="head")
def two_optimizers_share_a_layer(buggy):
    model = net()
    optimizers = [Adam((model if buggy else model.body).parameters()), SGD(model.head.parameters(), lr=0.1)]
    for x, y in batches(8):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


@mistake("lost-gradient", says="the step gets none")
def cleared_just_before_the_step(buggy):
    model = net()
    train(model, between=lambda step: model.zero_grad() if buggy else None)


@mistake("lost-gradient", says="only the last")
def backward_only_with_the_step(buggy):
    def micro_batch(model, x, y, is_last):
        loss = F.cross_entropy(model(x), y)
        if is_last or not buggy:
            loss.backward()

    accumulate(micro_batch)


# Clipping and scaling


@mistake("misplaced-clip", says="between two micro-batches")
def clips_each_micro_batch(buggy):
    def micro_batch(model, x, y, is_last):
        F.cross_entropy(model(x), y).backward()
        if is_last or buggy:
            clip_grad_norm_(model.parameters(), 0.1)

    accumulate(micro_batch)


@mistake("misplaced-clip", says="between two micro-batches")
def clips_each_micro_batch_as_accelerate_does(buggy):
    def micro_batch(model, x, y, is_last):
        F.cross_entropy(model(x), y).backward()
        if is_last or buggy:
            norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
            nn.utils.clip_grads_with_norm_(model.parameters(), max_norm=0.1, total_norm=norm)

    accumulate(micro_batch)


@mistake("misplaced-clip", says="computed after the clip")
def clips_values_too_early(buggy):
    model = net()

    def clip(step):
        if step:  # torch refuses to clip before there is any gradient
            nn.utils.clip_grad_value_(model.parameters(), clip_value=0.01)

    train(model, **{"before" if buggy else "between": clip})


@mistake("misplaced-clip", says="after the step has used them")
def clips_by_hand_after_the_step(buggy):
    model = net()

    def clip(step):
        for weight in model.parameters() if step else ():
            weight.grad.clamp_(-0.01, 0.01)

    train(model, **{"before" if buggy else "between": clip})


@mistake("misplaced-clip", says="used up")
def clips_an_exhausted_generator(buggy):
    model = net()
    weights = model.parameters()
    train(model, Adam(weights), between=lambda step: clip_grad_norm_(weights if buggy else model.parameters(), 1.0))


def scaled_loop(between, fused=False, past_the_scaler=False):
    model, scaler = net(), GradScaler("cpu")
    optimizer = Adam(model.parameters(), fused=fused)
    for x, y in batches(10):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        between(model, scaler, optimizer, x)
        if past_the_scaler:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()


@mistake("misplaced-clip", says="still carry the loss scale")
def clips_by_hand_before_a_fused_step(buggy):
    def between(model, scaler, optimizer, x):
        gradients = [weight.grad for weight in model.parameters()]
        factor = 1 / nn.utils.get_total_norm(gradients) if buggy else 1 / (1 + x.abs().sum())
        for gradient in gradients:
            gradient.mul_(factor)

    scaled_loop(between, fused=True)


@mistake("misplaced-clip", says="still carry the loss scale")
def clips_to_a_limit_that_is_not_scaled(buggy):
    scaled_loop(
        lambda model, scaler, *_: clip_grad_norm_(model.parameters(), 0.1 if buggy else 0.1 * scaler.get_scale())
    )


@mistake("wrong-scale", says="scaler.step(optimizer)")
def steps_past_the_scaler(buggy):
    scaled_loop(lambda *_: None, past_the_scaler=buggy)


@mistake("wrong-scale", says="is not scaled")
def a_second_loss_is_not_scaled(buggy):
    def between(model, scaler, optimizer, x):
        penalty = model(x).square().mean()
        (penalty if buggy else scaler.scale(penalty)).backward()

    scaled_loop(between)


@mistake("skipped-step", says="Make the scaler once")
def a_new_scaler_for_each_step(buggy):
    model, scaler = net(), GradScaler("cpu", init_scale=2.0**20)
    optimizer = Adam(model.parameters())
    for x, y in batches(16):
        scaler = GradScaler("cpu", init_scale=2.0**20) if buggy else scaler
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x).half().float(), y)).backward()
        scaler.step(optimizer)
        scaler.update()


# Weights


@mistake("never-stepped", says="never steps")
def step_is_never_called(buggy):
    model = net()
    optimizer = Adam(model.parameters())
    for x, y in batches(6):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if not buggy:
            optimizer.step()


@mistake("never-stepped", at="head", says="Build it after")
def head_is_replaced_in_the_run(buggy):
    model = net()
    optimizer = SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches(16)):
        if step == 5 and buggy:
            model.head = nn.Linear(16, 4)
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@mistake("never-stepped", says="new Parameter in each step")
def layer_is_built_in_the_forward(buggy):
    layer = nn.Linear(16, 16)
    train(net(extra=Apply(lambda x: nn.Linear(16, 16)(x)) if buggy else layer))


@mistake("lost-update", says="never copied back")
def masters_are_not_copied_back(buggy):
    model = net().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = AdamW(masters, lr=0.01 if buggy else 1e-6)
    for x, y in batches(10):
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        for master, weight in [] if buggy else zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)


@mistake("lost-update", says="old values again")
def weights_are_loaded_again_in_each_step(buggy):
    model = net()
    saved = copy.deepcopy(model.state_dict())
    train(model, before=lambda step: model.load_state_dict(saved) if buggy or step == 5 else None)


@mistake("lost-update", says="changes them in place")
def optimizer_waits_for_ever(buggy):
    """Waiting for the first ten gradients is healthy."""

    class Waiting(torch.optim.Optimizer):
        turns = 0

        def step(self):
            self.turns += 1
            if self.turns > 10 and not buggy:
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.1 * weight.grad

    model = net()
    train(model, Waiting(model.parameters(), {"lr": 0.1}), steps=14)


@mistake("lost-update", says="too small")
def rate_is_below_the_spacing_of_float32(buggy):
    model = net()
    train(model, Adam(model.parameters(), lr=1e-12 if buggy else 1e-6))


@mistake("cut-gradient", at="body", says="detach()")
def features_are_detached(buggy):
    train(net(cut=Apply(torch.Tensor.detach if buggy else torch.sin)))


@mistake("cut-gradient", at="body", says="detach()")
def features_go_through_numpy(buggy):
    model = net(cut=Apply(lambda x: torch.from_numpy(x.detach().numpy() * 2)))
    model.body.requires_grad_(buggy)
    train(model)


@mistake("cut-gradient", at="body", says="no_grad")
def a_part_that_is_called_alone_runs_without_gradients(buggy):
    model = net()

    def forward(x):
        with torch.set_grad_enabled(not buggy):
            features = model.body(x)
        return model.head(features.relu())

    train(model, forward=forward)


@mistake("cut-gradient", at="body", says="round()")
def rounding_has_no_way_around(buggy):
    train(net(levels=Apply(lambda x: (4 * x).round() if buggy else x + ((4 * x).round() - x).detach())))


@mistake("stale-weights", says="autocast")
def autocast_is_around_the_whole_loop(buggy):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=buggy):
        train()


@mistake("half-tie", says="average.")
def an_average_aliases_the_model(buggy):
    model = net()
    average = copy.deepcopy(model).requires_grad_(False)
    for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
        slow.data = fast.data if buggy else fast.data.clone()
    train(model)


@mistake("unwanted-tie", certain=False, at="stack")
def one_layer_is_repeated(buggy):
    layers = [nn.Linear(16, 16)] * 2 if buggy else [nn.Linear(16, 16), nn.Linear(16, 16)]
    train(net(stack=nn.Sequential(*layers)))


@mistake("masked-decay", certain=False, at="body")
def a_hook_masks_rows_that_decay(buggy):
    model = net()
    model.body.weight.register_hook(lambda gradient: gradient * (torch.arange(16) < 8)[:, None])
    train(model, AdamW(model.parameters(), weight_decay=0.1 if buggy else 0.0))


@mistake("masked-decay", certain=False, at="body")
def a_frozen_layer_keeps_its_momentum(buggy):
    model = net()
    optimizer = Adam(model.parameters())
    for step, (x, y) in enumerate(batches(14)):
        model.body.requires_grad_(step < 4)
        optimizer.zero_grad(set_to_none=not buggy)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


# NaN. Step 21 is one in which no values are read.


def nan_from_step(first, function):
    step = [0]
    layer = Apply(lambda x: function(x) if step[0] >= first else x)
    train(net(layer=layer), steps=first + 2, before=lambda number: step.__setitem__(0, number))


@mistake("non-finite-value", at="layer", says="first appears in log")
def log_of_a_negative_number(buggy):
    nan_from_step(21, torch.log if buggy else torch.sin)


@mistake("non-finite-gradient", at="layer", says="SqrtBackward0")
def root_of_zero(buggy):
    nan_from_step(21, lambda x: ((x - x.detach()).square() + (0 if buggy else 1e-6)).sqrt() + x)


@mistake("non-finite-value", at="layer", says="first appears in exp")
def overflow_that_becomes_nan(buggy):
    nan_from_step(2, lambda x: (growth := (x * (1000 if buggy else 1)).exp()) / (1 + growth))


@mistake("non-finite-value", says="input")
def nan_in_the_data(buggy):
    model = net()
    train(model, forward=lambda x: model(x.index_fill(0, torch.tensor(0), math.nan if buggy else 0.0)))


@mistake("non-finite-gradient", says="in the loss")
def root_in_the_loss(buggy):
    train(loss=lambda out, y: F.cross_entropy(out, y) + ((out - out.detach()).square().sum() + (not buggy)).sqrt())


@mistake("non-finite-value", says="The optimizer turns")
def adam_in_float16(buggy):
    model = net().half()
    optimizer = Adam(model.parameters(), lr=0.01, eps=1e-8 if buggy else 1e-3)
    train(model, optimizer, forward=lambda x: model(x.half()))


# Schedules


def scheduled(make, steps=20):
    model = net()
    optimizer = AdamW(model.parameters(), lr=0.01)
    scheduler = make(optimizer)
    train(model, optimizer, steps=steps, before=lambda step: scheduler.step() if step else None)


@mistake("short-schedule", certain=False)
def decay_for_epochs_steps_each_batch(buggy):
    scheduled(lambda optimizer: lr_scheduler.StepLR(optimizer, 2 if buggy else 8, gamma=0.1))


@mistake("short-schedule", certain=False, says="T_max=4")
def cosine_for_epochs_steps_each_batch(buggy):
    scheduled(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4 if buggy else 20))


@mistake("zero-rate", says="has ended")
def schedule_runs_out(buggy):
    scheduled(lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 10 if buggy else 19))


@mistake("lost-optimizer-state", certain=False, says="its step 500")
def only_the_schedule_is_restored(buggy):
    model = net()
    optimizer = AdamW(model.parameters())
    train(model, optimizer, steps=0 if buggy else 1)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    scheduler.last_epoch = 500
    train(model, optimizer, before=lambda step: scheduler.step() if step else None)


def rebuilding(make, every=1, before=lambda model: None):
    model = net()
    for step, (x, y) in enumerate(batches(12)):
        if step % every == 0:
            before(model)
            optimizer = make(model.parameters())
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@mistake("lost-optimizer-state", certain=False, says="Build it once")
def optimizer_is_built_in_each_step(buggy):
    rebuilding(Adam, every=1 if buggy else 12)


@mistake("lost-optimizer-state", certain=False, says="Build it once")
def momentum_is_lost_every_other_step(buggy):
    rebuilding(lambda weights: SGD(weights, lr=0.1, momentum=0.9 if buggy else 0), every=2)


@mistake("lost-optimizer-state", certain=False, says="Build it once")
def trials_do_not_start_from_the_same_weights(buggy):
    saved = []

    def start_trial(model):
        saved.append(copy.deepcopy(model.state_dict()))
        model.load_state_dict(saved[-1] if buggy else saved[:2][-1])  # those after the first trial

    rebuilding(Adam, before=start_trial)


def test_a_rebuilt_optimizer_is_told_once_with_the_step_of_its_first_loss():
    assert [warning.step for warning in watched(momentum_is_lost_every_other_step, True).warnings] == [2]


@pytest.mark.parametrize(
    ("rate", "factor", "is_noted"),
    [
        (1e-2, lambda step: 1e-2 * min(1, (step + 1) / 5), True),
        (1e-2, lambda step: 1e-2 * 0.99**step, True),
        (1e-2, lambda step: min(1, (step + 1) / 5), False),
        (1e-2, lambda step: (step + 1) / 10_000, False),
        (1.0, lambda step: 1e-2, False),
    ],
)
def test_a_scheduler_that_returns_a_rate_gets_a_note(rate, factor, is_noted):
    model = net()
    optimizer = AdamW(model.parameters(), lr=rate)
    scheduler = lr_scheduler.LambdaLR(optimizer, factor)
    report = watched(lambda: train(model, optimizer, steps=20, before=lambda step: scheduler.step() if step else None))
    assert is_quiet(report)
    expected = "The learning rate never rose above 0.0001, though the optimizer was built with 0.01"
    assert [note.startswith(expected) for note in report.notes] == [True] * is_noted


@pytest.mark.parametrize(
    ("schedule", "is_cut_short", "is_noted"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 4, 0.5), True, True),
        (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9), True, True),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 4, 0.5), False, False),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30), True, False),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=1000), True, False),
    ],
)
def test_a_rate_that_has_fallen_far_when_the_run_is_cut_short_gets_a_note(schedule, is_cut_short, is_noted):
    model = net()
    optimizer = AdamW(model.parameters(), lr=1e-2)
    scheduler = schedule(optimizer)
    with contextlib.suppress(StopTraining), gp.watch(on_finding="quiet") as watcher:
        train(model, optimizer, steps=20, before=lambda step: scheduler.step() if step else None)
        if is_cut_short:
            raise StopTraining
    assert is_quiet(watcher.report)
    assert any("already fallen from 0.01 to" in note for note in watcher.report.notes) == is_noted


# Modes, draws and the loss


@mistake("wrong-mode", certain=False, at="drop", says="Call model.eval() first")
def validation_is_in_train_mode(buggy):
    model = net(drop=nn.Dropout(0.2))

    def validate(step):
        if step % 5 == 4:
            with torch.no_grad():
                model.train(buggy)(torch.ones(3, 8))
            model.train()

    train(model, before=validate)


@mistake("repeated-draws", certain=False)
def seeded_in_each_step(buggy):
    train(net(drop=nn.Dropout(0.2)), before=lambda step: torch.manual_seed(0 if buggy else step))


@mistake("repeated-draws", certain=False)
def a_generator_is_made_in_each_step(buggy):
    model = net()
    seeds = iter([5] * 14 if buggy else range(14))
    train(
        model, forward=lambda x: model(x + torch.randn(x.shape, generator=torch.Generator().manual_seed(next(seeds))))
    )


@mistake("double-activation", certain=False)
def softmax_by_hand_and_again_in_the_loss(buggy):
    train(
        loss=lambda out, y: F.cross_entropy(
            out.exp() / out.exp().sum(1, keepdim=True) if buggy else out.log_softmax(1), y
        )
    )


@mistake("double-activation", certain=False, says="sigmoid")
def sigmoid_twice_behind_a_reshape(buggy):
    def loss(out, y):
        return F.binary_cross_entropy_with_logits((out.sigmoid() if buggy else out).view(-1), (y > 1).float())

    train(net(1), loss=loss)


@mistake("constant-term", certain=False, says=".item()")
def a_term_is_a_python_number(buggy):
    def loss(out, y):
        penalty = out.square().mean()
        return F.cross_entropy(out, y) + 0.1 * (penalty.item() if buggy else penalty) + 1e-3

    train(loss=loss)


@mistake("constant-term", certain=False, says="create_graph")
def a_gradient_penalty_has_no_graph(buggy):
    model = net()

    def forward(x):
        x = x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=not buggy)
        return model(x), slope.square().mean()

    train(model, forward=forward, loss=lambda out, y: F.cross_entropy(out[0], y) + out[1])


@mistake("mixes-rows", certain=False, at="gate")
def softmax_over_the_batch(buggy):
    train(net(gate=Apply(lambda x: x * x.softmax(0 if buggy else 1))))


def language(model, labels=lambda ids: ids[:, 1:]):
    optimizer = AdamW(model.parameters())
    for _ in range(4):
        ids = torch.randint(decoder.VOCAB, (3, 13))
        scores = model(ids[:, :-1]).log_softmax(-1)
        (-scores.gather(-1, labels(ids)[..., None]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


def small_decoder():
    model = decoder.build().train()
    model.layers = model.layers[:2]
    return model


@mistake("sees-future", certain=False, at="layers.1.mlp")
def one_layer_looks_one_token_ahead(buggy):
    model = small_decoder()
    mlp = model.layers[1].mlp
    mlp.forward = lambda x, forward=mlp.forward: forward(x) + 0.01 * F.pad(x, (0, 0, -1, 1) if buggy else (0, 0, 1, -1))
    language(model)


@mistake("shifted-labels", certain=False, says="simply copy")
def labels_are_not_shifted(buggy):
    language(small_decoder(), lambda ids: ids[:, :-1] if buggy else ids[:, 1:])


@seeds(1, 12)
@pytest.mark.filterwarnings("ignore:`parameters` is an empty generator")
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_told_and_its_twin_is_quiet(name, seeds):
    loop, kind, certain, at, says = MISTAKES[name]
    for seed in seeds:
        torch.manual_seed(seed)
        report = watched(loop, True)
        assert kinds(report.findings) == ([kind] if certain else []), str(report)
        assert kinds(report.warnings) == ([] if certain else [kind]), str(report)
        (told,) = report.findings + report.warnings
        assert says in told.message
        assert at in (None, told.site)
        assert text_at(told.source)
        torch.manual_seed(seed)
        assert is_quiet(watched(loop, False))


# Healthy loops that have no faulty twin


def an_unused_head():
    model = net()
    model.head.spare = nn.Linear(16, 2)
    model.head.register_forward_hook(lambda module, args, out: module.spare(args[0]) is None or None)
    train(model)


def sharpness_aware_second_pass():
    model = net()
    optimizer = SGD(model.parameters(), lr=0.1)
    for x, y in batches(8):
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
        optimizer.step()


def gradients_are_assigned():
    model = net(1)
    optimizer = Adam(model.parameters())
    for x, _ in batches(10):
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(model(x).mean(), weights), strict=True):
            weight.grad = gradient
        optimizer.step()


def leftover_micro_batches_are_dropped_at_each_epoch():
    model = net()
    optimizer = Adam(model.parameters())
    for epoch in range(5):
        torch.manual_seed(epoch)
        optimizer.zero_grad()
        for index, (x, y) in enumerate(batches(7), 1):
            F.cross_entropy(model(x), y).backward()
            if index % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()


def optimizers_step_within_the_backward():
    model = net()
    optimizers = {weight: Adam([weight]) for weight in model.parameters()}

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(step)
    for x, y in batches(20):
        F.cross_entropy(model(x), y).backward()


def sequence_comes_first():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), nn.Linear(8, 4))
    train(model, forward=lambda x: model(torch.stack([x, x.sin(), x.cos()]))[-1])


def validation_forks_the_generator():
    model = net()

    def validate(step):
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(3)
            model.eval()(torch.randn(2, 8))
        model.train()

    train(model, before=validate)


def a_draw_in_eval_mode_has_no_effect():
    model = net(layer=Apply(lambda x: x if torch.rand(()) < 2 else -x))
    train(model)
    with torch.no_grad():
        model.eval()(torch.ones(2, 8))


def momentum_is_kept_in_the_gradients():
    model = net()
    optimizer = SGD(model.parameters(), lr=0.01)
    for x, y in batches(12):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for weight in model.parameters():
            weight.grad.mul_(0.9)


def a_critic_is_clamped_to_its_bounds():
    model = net(1)

    def clamp(step):
        for weight in model.parameters():
            weight.data.clamp_(-0.001, 0.001)

    train(model, torch.optim.RMSprop(model.parameters()), steps=18, before=clamp, loss=lambda out, y: out.mean())


def a_lazy_layer():
    train(net(lazy=nn.LazyLinear(16)))


LOOK_ALIKES = [
    an_unused_head,
    sharpness_aware_second_pass,
    gradients_are_assigned,
    leftover_micro_batches_are_dropped_at_each_epoch,
    optimizers_step_within_the_backward,
    sequence_comes_first,
    validation_forks_the_generator,
    a_draw_in_eval_mode_has_no_effect,
    momentum_is_kept_in_the_gradients,
    a_critic_is_clamped_to_its_bounds,
    a_lazy_layer,
]


@seeds(1, 12)
@pytest.mark.parametrize("loop", LOOK_ALIKES)
def test_a_look_alike_is_quiet(loop, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        assert is_quiet(watched(loop))


def test_a_finding_is_withdrawn_when_the_weights_are_stepped_after_all():
    model = net()
    optimizer = Adam(model.head.parameters())

    def thaw(step):
        if step == 9:
            model.zero_grad()
            optimizer.add_param_group({"params": model.body.parameters()})

    report = watched(lambda: train(model, optimizer, before=thaw))
    assert is_quiet(report)
    assert "never-stepped of step 0 is withdrawn" in report.notes[0]


def test_a_backbone_in_eval_mode_that_is_left_out_gets_only_a_warning():
    model = net()
    model.body.eval()
    report = watched(lambda: train(model, Adam(model.head.parameters())))
    assert (report.verdict, kinds(report.warnings), report.warnings[0].site) == ("pass", ["never-stepped"], "body")


def test_nan_is_told_at_its_own_step_and_nothing_after_it():
    report = watched(log_of_a_negative_number, True)
    assert [(finding.step, finding.phase) for finding in report.findings] == [(21, "forward")]
    assert math.isnan(report.history[21]["loss"])


@pytest.mark.parametrize(("dtype", "verdict"), [(torch.bfloat16, "inconclusive"), (torch.float32, "pass")])
def test_updates_that_round_away_in_a_long_warm_up_are_no_pass(dtype, verdict):
    model = net().to(dtype)
    optimizer = AdamW(model.parameters(), lr=2e-5)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    options = {"forward": lambda x: model(x.to(dtype)), "before": lambda step: scheduler.step() if step else None}
    assert watched(lambda: train(model, optimizer, **options)).verdict == verdict
