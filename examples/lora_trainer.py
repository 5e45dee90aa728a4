"""Fine-tunes distilgpt2 with LoRA and the Hugging Face Trainer. It needs transformers, accelerate and peft.

gradproof watch examples/lora_trainer.py
gradproof watch --stop-after 20 examples/lora_trainer.py --optimizer-first
"""

import argparse
import hashlib
import random
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser()
parser.add_argument("--optimizer-first", action="store_true", help="a mistake: build it before the adapters are added")
options = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4) if options.optimizer_first else None
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True))

numbers = random.Random(0)
sums = [[numbers.randrange(100) for _ in range(numbers.randint(2, 6))] for _ in range(96)]
rows = [tokenizer(f"The sum of {' and '.join(map(str, terms))} is {sum(terms)}.") for terms in sums]

with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=2e-4,
        warmup_steps=2,
        eval_strategy="steps",
        eval_steps=10,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, settings, collator, rows, rows[:8], optimizers=(optimizer, None))
    trainer.train()

values = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters() if weight.requires_grad)
print("checksum of the weights:", hashlib.sha256(values).hexdigest())
