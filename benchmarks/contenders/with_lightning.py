"""Lightning, as its first tutorial has it. Tuned, it also follows its own page on speed."""

import os
from collections.abc import Callable
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader

from contenders.works import Work


class Module(L.LightningModule):
    def __init__(self, work: Work, tuned: bool, after_step: Callable[[], None]) -> None:
        super().__init__()
        self.net, self.work, self.tuned, self.after_step = work.net, work, tuned, after_step

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.work.loss(self.net(self.work.prepare(batch[0])), batch[1])
        if not self.tuned:
            self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        self.after_step()

    def validation_step(self, batch: list[Tensor]) -> None:
        hits = self.net(self.work.prepare(batch[0])).argmax(1) == batch[1]
        self.log("accuracy", hits.float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.work.make_optimizer(self.tuned)


def train(work: Work, out: Path, tuned: bool, after_step: Callable[[], None]) -> None:
    processes = int(os.environ.get("WORLD_SIZE", 1))
    settings = {"devices": processes, "max_epochs": work.epochs, "default_root_dir": out}
    if tuned:
        settings |= dict.fromkeys(
            ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
        )
        settings |= {"num_sanity_val_steps": 0}
        settings |= {"strategy": DDPStrategy(gradient_as_bucket_view=True)} if processes > 1 else {}
    trainer = L.Trainer(**settings)
    trainer.fit(
        Module(work, tuned, after_step),
        DataLoader(work.train, work.batch_size, shuffle=True, drop_last=True, **work.loading(tuned)),
        work.val and DataLoader(work.val, work.batch_size, **work.loading(tuned)),
    )
    if tuned:
        trainer.save_checkpoint(out / "last.ckpt")
