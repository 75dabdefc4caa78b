"""Lightning restores the weights and the optimizer, and not a plain attribute."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
        self.batches_seen = 0

    def training_step(self, batch, _):
        self.batches_seen += 1
        error = self.net(batch[:, :4]) - batch[:, 4:]
        return error.square().mean() * min(1.0, self.batches_seen / 10)  # fault

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(24, 5), 8)
saving = ModelCheckpoint("out", "{epoch}", save_top_k=-1)
trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False, callbacks=[saving])
trainer.fit(Regressor(), loader, ckpt_path="out/epoch=0.ckpt" if "b" in sys.argv else None)
