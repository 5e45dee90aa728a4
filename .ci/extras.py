"""Small jobs for `.ci/wheel extras`, which copies this file out of the checkout.

`python extras.py NAME` uses one extra, `python extras.py train` is a training script, and the commands name the rest.
"""

import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import gradproof as gp


def model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).eval(), torch.randn(3, 4)


def softmax(x, dim=-1):
    return torch.softmax(x, dim)


def train():
    torch.manual_seed(0)
    network = model()[0].train()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    for x in torch.randn(20, 6, 4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), x[:, :2].argmax(1)).backward()
        optimizer.step()


def command(*words):
    subprocess.run([Path(sys.executable).with_name("gradproof"), *words], check=True)


def hf():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).save_pretrained("llama")
    command("check", "hf:llama")


def onnx():
    torch.manual_seed(0)  # as the command does before it calls `model`
    network, x = model()
    torch.onnx.export(network, (x,), "model.onnx", dynamo=False)  # the other exporter needs onnxscript
    command("compare", "extras.py:model", "model.onnx")


def jax():
    from jax.nn import gelu

    gp.check_gradients(gp.from_jax(gelu), torch.randn(8, requires_grad=True)).raise_if_failed()


def flax():
    from flax import nnx

    reference, port = nn.Linear(4, 2), nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    port.kernel[...], port.bias[...] = reference.weight.detach().numpy().T, reference.bias.detach().numpy()
    gp.compare(reference, port, torch.randn(3, 4)).raise_if_failed()


def tensorflow():
    import tensorflow as tf

    gp.check_gradients(gp.from_tensorflow(tf.nn.gelu), torch.randn(8, requires_grad=True)).raise_if_failed()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
