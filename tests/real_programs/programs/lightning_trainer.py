"""Lightning's Trainer with validation, clipping, a schedule and a restored checkpoint."""

import tempfile

import lightning
import torch
from fingerprint import show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2))
        self.head = nn.Linear(4 * 6 * 6, 3)

    def loss(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.head(self.features(images)), labels)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("validation_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


lightning.seed_everything(0)
data = TensorDataset(torch.randn(24, 1, 8, 8), torch.randint(3, (24,)))
model = Classifier()
with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        gradient_clip_val=0.5,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(data, 8, shuffle=True), DataLoader(data, 12))
    trainer.validate(model, DataLoader(data, 12), ckpt_path="best", verbose=False)
show(*model.state_dict().values(), trainer.callback_metrics["validation_loss"])
