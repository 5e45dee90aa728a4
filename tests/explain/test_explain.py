"""Attributions against Captum's and against closed forms, and what is said when they do not add up."""

import copy
import json

import pytest
import torch
import transformers
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from torch import nn

import gradproof as gp
from tests.cases.tools import Apply


def close(got, expected, share=0.01):
    assert got.shape == expected.shape
    assert (got - expected).flatten(1).norm(dim=1).le(share * expected.flatten(1).norm(dim=1)).all()


def network(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(6, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, 3)).eval()


class Pair(nn.Module):
    """Two inputs, and one embedding under two names."""

    def __init__(self):
        super().__init__()
        self.left = self.right = nn.Embedding(30, 8, padding_idx=0)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, a, b):
        return self.head(torch.cat([self.left(a).tanh().sum(1), self.right(b).sum(1)], 1))


def ids(*shape):
    return torch.randint(1, 30, shape)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.GELU])
def test_float_inputs_equal_captums(activation, seed):
    torch.manual_seed(seed)
    model, x, target = network(activation), 3 * torch.randn(5, 6), torch.randint(3, (5,))
    expected = IntegratedGradients(model).attribute(x, target=target, n_steps=4000, method="riemann_middle").float()
    for tolerance, share in ((0.01, 0.03), (0.001, 0.004)):
        result = gp.explain(model, x, target=target, tolerance=tolerance)
        assert result.converged and result.report.ok and list(result.attributions) == ["args[0]"]
        close(result.attributions["args[0]"], expected, share)
        change = (model(x) - model(0 * x)).gather(1, target[:, None])[:, 0]
        real = (result.attributions["args[0]"].sum(1) - change).abs() / change.abs()
        assert torch.allclose(result.delta.float(), real, atol=1e-4) and real.max() <= tolerance + 1e-5


@pytest.mark.parametrize("lengths", [(4, 4), (3, 7)])
@pytest.mark.parametrize("layers", [None, "right", "module"])
def test_a_shared_embedding_equals_captum_on_an_untied_copy(lengths, layers):
    model, args = Pair().eval(), tuple(ids(3, length) for length in lengths)
    untied = copy.deepcopy(model)
    untied.right = copy.deepcopy(untied.left)
    expected = LayerIntegratedGradients(untied, [untied.left, untied.right]).attribute(
        args, (0, 0), target=1, n_steps=300
    )
    result = gp.explain(model, args, target=1, layers=[model.left] if layers == "module" else layers, tolerance=1e-3)
    assert list(result.attributions) == ["left", "left#1"] and result.converged
    for got, wanted in zip(result.attributions.values(), expected, strict=True):
        close(got, wanted.float(), 0.005)
    assert torch.allclose(result.per_token["left#1"].sum(1), result.per_feature["left#1"])


def test_errors_that_cancel_in_the_sum_are_still_refined():
    def model(x):
        return (20 * x[:, 0]).sin() - (20 * x[:, 1]).sin() + x[:, 2]

    wave = float(torch.tensor(20.0).sin())
    close(gp.explain(model, torch.ones(1, 3)).attributions["args[0]"], torch.tensor([[wave, -wave, 1]]))


class Mixed(nn.Module):
    """A float input, a sequence-first embedding, a bag, positions that no input feeds, and a mask."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.bag = nn.Embedding(31, 4), nn.Embedding(9, 4), nn.EmbeddingBag(30, 4)
        self.head = nn.Sequential(nn.Linear(10, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, fields, mask, *, tags):
        words = self.words(fields["text"].T + 1) * self.places(torch.arange(mask.shape[1]))[:, None]
        return self.head(torch.cat([(words * mask.T[..., None]).sum(0), self.bag(tags), fields["age"].mul_(2)], 1))


def mixed(rows):
    return Mixed(), ({"text": ids(rows, 5), "age": torch.randn(rows, 2)}, torch.ones(rows, 5)), {"tags": ids(rows, 3)}


def test_defaults_and_the_model_stays_as_it_was():
    model, args, kwargs = mixed(5)
    before = copy.deepcopy((model.state_dict(), args[0]["age"])), torch.get_rng_state()
    with torch.no_grad():
        result = gp.explain(model, args, kwargs)
    shapes = {name: list(each.shape) for name, each in result.attributions.items()}
    assert shapes == {"args[0]['age']": [5, 2], "words": [5, 5, 4], "bag": [5, 4]} and result.converged
    assert torch.allclose(sum(result.per_feature.values()).double(), result.value - result.baseline_value, rtol=0.01)
    assert model.training and model.head[2].training and all(p.grad is None for p in model.parameters())
    assert all(torch.equal(value, before[0][0][name]) for name, value in model.state_dict().items())
    assert torch.equal(args[0]["age"], before[0][1]) and torch.equal(torch.get_rng_state(), before[1])
    assert torch.equal(result.target, model.eval()(*args, **kwargs).argmax(1))


def test_every_class_of_a_data_set_in_batches():
    model, args, kwargs = mixed(11)
    result = gp.explain(model, args, kwargs, target="all", batch_size=8)
    assert result.delta.shape == (11, 3) and result.per_token["words"].shape == (11, 3, 5) and result.converged
    assert torch.allclose(
        result.attributions["words"][:, 2], gp.explain(model, args, kwargs, target=2).attributions["words"], atol=1e-4
    )
    assert torch.allclose(result.overall["bag"], result.attributions["bag"].sum(-1).abs().mean(0))


def test_the_batch_halves_when_memory_runs_out():
    def limited(most):
        def gate(x):
            if len(x) > most:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return x

        return nn.Sequential(Apply(gate), model)

    model, x = network(), torch.randn(40, 6)
    result = gp.explain(limited(5), x)
    assert "halved to 4" in " ".join(result.report.notes)
    close(result.attributions["args[0]"], gp.explain(model, x).attributions["args[0]"], 1e-3)
    assert gp.explain(limited(1), x[:2]).converged
    with pytest.raises(gp.GradproofError, match="memory runs out"):
        gp.explain(limited(0), x)


@pytest.mark.parametrize("rows", [1, 4])
def test_targets_and_baselines(rows):
    model, x, labels = nn.Linear(6, 3), torch.randn(rows, 6), torch.randint(3, (rows,))
    start = torch.randn(6)
    expected = model.weight.detach()[labels] * (x - start)
    for target in (labels, labels.tolist(), lambda output: output[torch.arange(rows), labels]):
        for baselines in (start, (start.expand(rows, 6),), {"input": start[None]}):
            close(gp.explain(model, x, target=target, baselines=baselines).attributions["args[0]"], expected, 1e-4)
    difference = gp.explain(model, x, target=lambda output: output[:, 0] - output[:, 1], baselines=1.0)
    close(difference.attributions["args[0]"], (model.weight[0] - model.weight[1]).detach() * (x - 1), 1e-4)


def test_an_input_that_equals_its_baseline():
    result = gp.explain(network(), torch.zeros(2, 6))
    assert result.converged and not result.attributions["args[0]"].any() and not result.delta.any()


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(6, 1), nn.Linear(6, 1)

    def forward(self, x):
        return self.main(x).tanh() + self.side(x)


def test_a_path_round_the_layers():
    model, x = Skip(), torch.randn(3, 6)
    assert gp.explain(model, x, layers=["main", "side"]).converged
    result = gp.explain(model, x, layers="main")
    assert not result.converged and "goes round" in result.reason and result.report.verdict == "inconclusive"
    close(result.attributions["main"], (model.main(x).tanh() - model.main(0 * x).tanh()).detach())


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.sum(1) + (x[:, 0] > 0.37), "jumps"),
        (lambda x: nn.functional.normalize(x)[:, 0], "jumps"),
        (lambda x: (x * x.detach()).sum(1), "not the slope"),
        (lambda x: (x - 0.3).log().sum(1), "NaN or infinite"),
        (lambda x: (x.bfloat16() / 7 + 100).sum(1), "rounding"),
    ],
)
def test_reasons(function, words):
    result = gp.explain(function, torch.ones(2, 3))
    assert (
        not result.converged and words in result.reason and words in result.report.summary and result.evaluations < 1500
    )


def test_a_recurrent_layer_with_several_outputs():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(3, 5, batch_first=True), nn.Linear(5, 2)

        def forward(self, x):
            states, last = self.rnn(x)
            return self.head(states.mean(1) + last[0])

    result = gp.explain(Recurrent(), torch.randn(4, 6, 3), layers="rnn")
    assert {name: each.shape for name, each in result.attributions.items()} == {
        "rnn[0]": (4, 6, 5),
        "rnn[1]": (4, 1, 5),
    }
    assert result.converged


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layers": ["0", "2"]}, "in series"),
        ({"layers": "7"}, "no call site of that name"),
        ({"layers": nn.ReLU()}, "own submodules"),
        ({"layers": []}, "is empty"),
        ({"target": 3}, "from 0 to 2"),
        ({"target": [0, 1]}, "have 4 rows"),
        ({"target": "cat"}, "takes a class"),
        ({"target": lambda output: output}, "one float for each"),
        ({"baselines": torch.ones(5)}, "has the shape"),
        ({"baselines": (0, 0)}, "must mirror"),
        ({"baselines": {"y": 0}}, "not among the inputs"),
        ({"tolerance": 0}, "between 0 and 1"),
        ({"args": torch.ones(6)}, r"x\[None\]"),
        ({"args": torch.ones(0, 6)}, "no row"),
    ],
)
def test_misuse(options, words):
    model = network().train()
    with pytest.raises(gp.GradproofError, match=words):
        gp.explain(model, **{"args": torch.randn(4, 6)} | options)
    assert model.training


def test_views_keep_text_as_text(tmp_path):
    class Words:
        all_special_ids, pad_token_id = (0, 1), 0

        def decode(self, ids):
            return "<script>\x1b[31m" if ids == [2] else f"w{ids[0]}"

    result = gp.explain(Pair(), (torch.tensor([[1, 2, 3, 0]] * 2), ids(2, 2)), tokenizer=Words())
    for name in ("a.html", "a.json"):
        result.save(tmp_path / name)
    page, (row, _) = (tmp_path / "a.html").read_text(), json.loads((tmp_path / "a.json").read_text())["rows"]
    assert (
        "<script" not in page
        and "&lt;script&gt;" in page
        and 'class="bar ' in page
        and "\x1b" not in page + str(result)
    )
    tokens = row["features"][0]["tokens"]
    assert [token["text"][:2] for token in tokens] == ["w1", "<s", "w3"] and tokens[0]["score"] == 0
    assert sum(token["score"] for token in tokens) == pytest.approx(row["features"][0]["total"], abs=1e-5)


@pytest.mark.parametrize("kind", ["bert", "roberta", "opt", "t5"])
def test_small_transformers_with_padding(kind):
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 1}
    more = {"t5": {"d_kv": 8, "d_ff": 16}, "opt": {"ffn_dim": 16}}.get(
        kind, {"intermediate_size": 16, "initializer_range": 0.3}
    )
    loader = {"t5": "AutoModelForSeq2SeqLM", "opt": "AutoModelForCausalLM"}.get(
        kind, "AutoModelForSequenceClassification"
    )
    model = getattr(transformers, loader).from_config(transformers.AutoConfig.for_model(kind, **sizes, **more)).eval()
    tokens = torch.randint(3, 30, (2, 6))
    tokens[1, 4:] = 1
    kwargs = {"attention_mask": (tokens != 1).long()} | ({"decoder_input_ids": tokens[:, :3]} if kind == "t5" else {})
    result = gp.explain(model, tokens, kwargs)
    assert result.converged, result.reason
    assert (
        len(result.attributions) == 1 + (kind in ("roberta", "t5"))
        and not next(iter(result.per_token.values()))[1, 4:].any()
    )
    alone = gp.explain(model, tokens[1:, :4], {key: value[1:, :4] for key, value in kwargs.items()})
    assert float(alone.value) == pytest.approx(float(result.value[1]), abs=1e-4)


@pytest.mark.heavy
def test_t5_explains_each_use_of_its_embedding():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    source = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    started = torch.tensor([[0, *tokenizer("Das Haus ist", add_special_tokens=False).input_ids]])
    for layers in (None, "shared"):
        result = gp.explain(model, (), {**source, "decoder_input_ids": started}, layers=layers)
        encoder, decoder = result.per_token.values()
        assert (encoder.shape, decoder.shape) == (source.input_ids.shape, started.shape) and result.converged
        assert encoder[0, -1] == 0 and encoder.abs().sum() > 0 and decoder.abs().sum() > 0 and "klein" in str(result)


@pytest.mark.heavy
def test_distilbert_reaches_one_percent():
    from benchmarks.explanation import NAME, SENTENCES

    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    batch = transformers.AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    result = gp.explain(model, batch.input_ids, {"attention_mask": batch.attention_mask})
    assert len(result.delta) == 30 and result.converged and result.delta.max() <= 0.01
    (scores,) = result.per_token.values()
    assert not scores[torch.isin(batch.input_ids, torch.tensor([0, 101, 102]))].any()


def test_a_model_that_masks_its_own_padding():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(30, 3)

        def forward(self, tokens, kind):
            kept = (tokens != 0)[..., None]
            return (self.embed(tokens) * kept).sum(1) / kept.sum(1) + nn.functional.one_hot(kind, 3)

    model, args = Classifier(), (ids(2, 5), torch.tensor([0, 1]))
    assert "masks its padding" in gp.explain(model, args).reason
    result = gp.explain(model, args, baselines=(1, None))
    assert result.converged and "without attributions: args[1]" in " ".join(result.report.notes)


def test_log_probability_and_outputs_that_are_not_classes():
    model, x = network(), torch.randn(3, 6)
    assert torch.allclose(
        gp.explain(model, x, target=1, log_probability=True).value.float(), model(x).log_softmax(1)[:, 1]
    )
    with pytest.raises(gp.GradproofError, match="does not tell which number"):
        gp.explain(nn.Conv1d(2, 3, 1), torch.randn(4, 2, 9), target=1)
