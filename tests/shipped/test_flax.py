"""Flax modules, forward and backward."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import gradproof as gp
from tests.cases import flax_ports, port_cases, shipping

pytestmark = pytest.mark.heavy
IDS = port_cases._ids()


def only_finding(model, candidate, args, **options):
    (finding,) = gp.compare(model, candidate, args, **options).findings
    return finding


@pytest.mark.parametrize("name", flax_ports.NAMES)
def test_a_port_passes_with_every_gradient_and_a_fault_in_it_is_named(name):
    model, x = flax_ports.build(name)
    report = gp.compare(model, flax_ports.port(model), x)
    assert report.ok, report
    weights = {row["name"]: row["status"] for row in report.coverage if row["part"] == "weight"}
    assert weights == dict.fromkeys(dict(model.named_parameters()), "verified")
    for seed in range(3):
        port, site, fault = shipping.flax_with_fault(model, (x,), random.Random(seed))
        assert only_finding(model, port, x).site == site, fault


def test_the_default_eps_is_seen_below_rounding_and_jax_stays_in_float32():
    import jax

    model, x = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32)).eval(), 15 * torch.randn(8, 16)
    finding = only_finding(model, flax_ports.port(model, {"1": {"epsilon": 1e-6}}), x)
    assert (finding.site, finding.evidence["attribute"]) == ("1", {"name": "eps", "got": 1e-6, "expected": 1e-5})
    assert finding.evidence["error"] < 1.2e-7 and finding.evidence["candidate"] == "parts.1.parts.0"
    assert not jax.config.jax_enable_x64 and jax.numpy.ones(1).dtype == np.float32


def test_same_padding_with_a_stride_is_named():
    model, x = port_cases._classifier(0), port_cases._images()
    finding = only_finding(model, port_cases._flax_classifier(model, "SAME", (0, 3, 1, 2)), x)
    assert (finding.site, finding.evidence["candidate"]) == ("features.1.conv", "conv2")
    assert "padding=((0, 1), (0, 1)), and the reference padding=(1, 1)" in finding.message


def test_a_kernel_that_makes_up_for_the_flatten_order_passes():
    model, x = port_cases._classifier(0), port_cases._images()
    port = port_cases._flax_classifier(model, 1, (0, 1, 2, 3))
    port.dense1.kernel[...] = port.dense1.kernel[...].reshape(6, 16, 24).swapaxes(0, 1).reshape(96, 24)
    assert gp.compare(model, port, x)


def wrong_vjp():
    import jax

    silu = jax.custom_vjp(lambda x: jax.nn.silu(x))
    silu.defvjp(lambda x: (jax.nn.silu(x), x), lambda x, grad: (grad * jax.nn.sigmoid(x),))
    return silu


def test_a_wrong_custom_vjp_and_a_stop_gradient_are_named():
    import jax

    model = port_cases._decoder(0)
    for act in (wrong_vjp(), lambda x: x * jax.lax.stop_gradient(jax.nn.sigmoid(x))):
        port = port_cases._flax_decoder(model)
        port.blocks[1].mlp.act = act
        finding = only_finding(model, port, IDS)
        assert (finding.site, finding.kind, finding.phase) == ("blocks.1.mlp.act", "different-gradient", "backward")
        assert only_finding(model, port, IDS, loss=lambda logits: logits.logsumexp(-1).mean()).site == finding.site
        assert gp.compare(model, port, IDS, backward=False)
        assert gp.compare(model, port, IDS, allow=["*.act"])


@pytest.mark.parametrize("site", ["3.branch.1", "1"])
def test_a_gradient_that_is_cut_beside_a_residual_is_named(site):
    import jax

    model, x = flax_ports.build("resnet")
    port = flax_ports.port(model, {site: {"wrap": lambda call: lambda x, it: call(jax.lax.stop_gradient(x), it)}})
    assert only_finding(model, port, x).site == site


def test_bfloat16_arithmetic_passes_and_its_eps_is_still_seen():
    import jax.numpy as jnp

    model, x = (
        nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 16)).eval(),
        torch.randn(8, 16),
    )
    options = {name: {"dtype": jnp.bfloat16} for name in "013"}
    assert gp.compare(model, flax_ports.port(model, options), x)
    options["1"]["epsilon"] = 1e-6
    assert only_finding(model, flax_ports.port(model, options), x).site == "1"


def linen_stack(model, epsilon, dropout=0.0):
    """Scanned over its layers, as large ports are."""
    import jax
    from flax import linen

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            branch = linen.Dense(16, name="dense")(linen.LayerNorm(epsilon=epsilon, name="norm")(x))
            return x + linen.Dropout(dropout, deterministic=False)(branch), None

    class Stack(linen.Module):
        @linen.compact
        def __call__(self, x):
            scanned = linen.scan(Layer, variable_axes={"params": 0}, split_rngs={"dropout": True}, length=len(model))
            return scanned(name="layers")(x, None)[0]

    def stacked(place, name):
        return torch.stack([getattr(each.branch[place], name).detach().t() for each in model]).numpy()

    layers = {"norm": {"scale": stacked(0, "weight"), "bias": stacked(0, "bias")}}
    layers["dense"] = {"kernel": stacked(1, "weight"), "bias": stacked(1, "bias")}
    return Stack().bind({"params": {"layers": layers}}, rngs={"dropout": jax.random.key(0)})


def test_a_bound_linen_module_with_scanned_layers():
    model = nn.Sequential(*(flax_ports.Residual(nn.LayerNorm(16), nn.Linear(16, 16)) for _ in range(3))).eval()
    x = torch.randn(2, 6, 16)
    report = gp.compare(model, linen_stack(model, 1e-5), x)
    assert report.ok and "forward and backward" in report.summary
    finding = only_finding(model, linen_stack(model, 1e-6), x)
    assert (finding.evidence["sites"], finding.evidence["candidate"]) == (
        [f"{n}.branch.0" for n in range(3)],
        "layers.norm",
    )
    assert "deterministic=True" in only_finding(model, linen_stack(model, 1e-5, dropout=0.2), x).message


def test_a_loop_that_cannot_be_traced_in_float64_is_still_compared_in_it():
    import jax
    from flax import nnx

    class Decay(nn.Module):
        def forward(self, x):
            return (x * 0.5 ** torch.arange(len(x) - 1, -1, -1)[:, None]).sum(0)

    class Port(nnx.Module):
        def __init__(self, rate):
            self.rate = rate

        def __call__(self, x):
            start = jax.numpy.zeros(x.shape[1], "float32")
            return jax.lax.scan(lambda state, row: (self.rate * state + row, None), start, x)[0]

    x = torch.randn(6, 64)
    assert "In float64" in " ".join(gp.compare(Decay(), Port(0.5), x).notes)
    assert "exact arithmetic" in only_finding(Decay(), Port(0.501), x).message


def test_a_port_with_no_backward_is_inconclusive_until_that_is_left_out():
    import jax

    def in_a_loop(call):
        return lambda x: jax.lax.while_loop(lambda state: state[0] < 1, lambda state: (1, call(state[1])), (0, x))[1]

    model, x = flax_ports.build("perceptron")
    port = flax_ports.port(model, {"1": {"wrap": in_a_loop}})
    assert "Pass backward=False" in gp.compare(model, port, x).summary
    assert gp.compare(model, port, x, backward=False)


def test_an_unbound_module_and_one_that_raises_are_told():
    from flax import linen

    model = nn.Sequential(nn.Linear(16, 4)).eval()
    with pytest.raises(gp.GradproofError, match=r"module\.bind\(variables\)"):
        gp.compare(model, linen.Dense(4), torch.randn(8, 16))
    with pytest.raises(gp.GradproofError, match="The Flax module raised"):
        gp.compare(model, flax_ports.port(nn.Sequential(nn.Linear(5, 4))), torch.randn(8, 16))


def test_the_modules_state_is_left_as_it_was():
    model, x = flax_ports.build("resnet")
    port = flax_ports.port(model, {"1": {"use_running_average": False}})
    norm = port.parts[1].parts[0]
    before = np.array(norm.mean[...])
    assert only_finding(model, port, x).site == "1"
    assert np.array_equal(norm.mean[...], before) and norm.mean[...].dtype == np.float32


def test_flax_may_be_the_reference_of_torch_or_of_flax():
    model, x = flax_ports.build("perceptron")
    port, wrong = flax_ports.port(model), flax_ports.port(model, {"3": {"negative_slope": 0.2}})
    assert gp.compare(port, model, x) and gp.compare(port, flax_ports.port(model), x)
    assert only_finding(wrong, model, x).site == "3"
    assert gp.compare(port, wrong, x).verdict == "fail"
