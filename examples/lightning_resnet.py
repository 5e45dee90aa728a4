"""Fine-tunes ResNet-50 with Lightning, on made-up pictures. It needs transformers and lightning.

gradproof watch examples/lightning_resnet.py
gradproof watch --stop-after 20 examples/lightning_resnet.py --new-head-late
"""

import argparse
import hashlib

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetForImageClassification

parser = argparse.ArgumentParser()
parser.add_argument("--new-head-late", action="store_true", help="a mistake: replace it after the optimizer is built")
options = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.resnet = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()
        if not options.new_head_late:
            self.replace_head()

    def replace_head(self):
        self.resnet.classifier[1] = nn.Linear(2048, 3)

    def on_train_start(self):
        if options.new_head_late:
            self.replace_head()

    def training_step(self, batch, index):
        pictures, labels = batch
        return nn.functional.cross_entropy(self.resnet(pictures).logits, labels)

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)]


lightning.seed_everything(0)
pictures = torch.randn(48, 3, 64, 64)
data = TensorDataset(pictures, pictures.mean((2, 3)).argmax(1))
model = Classifier()
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=2,
    limit_val_batches=2,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, DataLoader(data, batch_size=4, shuffle=True), DataLoader(data, batch_size=4))

values = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
print("checksum of the weights:", hashlib.sha256(values).hexdigest())
