"""The Hugging Face Trainer on a tiny GPT-2, with two micro-batches a step. It needs transformers and accelerate.

gradproof record --out run-a examples/trainer.py
gradproof record --out run-b examples/trainer.py --max-grad-norm 0.5
gradproof diff run-a run-b
"""

import argparse
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--max-grad-norm", type=float, default=1.0)
options = parser.parse_args()

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (64, 16))]

with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=options.max_grad_norm,
        use_cpu=True,
        report_to=[],
    )
    Trainer(model, settings, train_dataset=rows).train()
