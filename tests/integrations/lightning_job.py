"""Trains a tiny model in several ways, and prints what Lightning's logger got in each."""

import gc
import json
import os
import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader, Dataset

import asyncmon as mon


class Points(Dataset):
    def __init__(self, size, delay=0.0):
        self.size, self.delay = size, delay

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.delay)
        return torch.randn(4, generator=torch.Generator().manual_seed(index))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        self.log("late", float(index))

    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.manual_backward(loss := self.layer(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD([each], lr=0.1) for each in self.parameters()]


class OwnStep(TwoOptimizers):
    """Lightning counts none of its steps."""

    def training_step(self, batch):
        optimizer, _ = self.optimizers(use_pl_optimizer=False)
        self.manual_backward(self.layer(batch).square().mean())
        optimizer.step()


class NoStep(TwoOptimizers):
    def training_step(self, batch):
        self.log("loss", self.layer(batch).square().mean())


class OutOfMemory(Model):
    def training_step(self, batch, index):
        if index == 3:
            raise torch.OutOfMemoryError
        return super().training_step(batch)


class History(Logger):
    name, version = "history", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, params):
        pass


def train(callbacks=(), model=Model, data=None, resume=None, **options):
    """30 points make an epoch of 4 steps, the last with 6 points in place of 8."""
    torch.manual_seed(0)
    saving = ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=4, save_top_k=-1)
    usual = {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 4}
    usual |= {"accelerator": "cpu", "log_every_n_steps": 1, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        logger=(history := History()), callbacks=[*(callbacks or ()), saving], **usual | options
    )
    loaders = DataLoader(data or Points(30), 4), DataLoader(Points(8), 4)
    # `asyncmon run` has wrapped the method.
    fit = lightning.Trainer.fit.__wrapped__ if callbacks is None else lightning.Trainer.fit
    fit(trainer, model(), *loaders, ckpt_path=resume)
    return history.rows


def go_on_after_error(callbacks):
    """Returns what is left running. The error keeps the trainer alive, as a script does."""
    try:
        train(callbacks, OutOfMemory)
    except torch.OutOfMemoryError:
        with mon.timer("later"):
            pass
        return [str(each) for each in mon.in_flight()]


def in_every_way():
    from asyncmon.integrations.lightning import AsyncmonCallback  # which imports both packages

    results = {"without": train(None)}
    with mon.track("automatic"):
        results["automatic"] = train()
    for name, folder, options in [
        ("usual", "usual", {}),
        ("first", "resumed", {}),
        ("second", "resumed", {"resume": "checkpoints/step=4.ckpt"}),
        ("amid_step", "amid_step", {"val_check_interval": 3}),
        ("manual", "manual", {"model": TwoOptimizers, "accumulate_grad_batches": 1}),
        ("own_step", "own_step", {"model": OwnStep, "accumulate_grad_batches": 1}),
        ("no_step", "no_step", {"model": NoStep, "accumulate_grad_batches": 1}),
        ("slow", "slow", {"data": Points(96, 0.01), "max_epochs": 1}),
    ]:
        with mon.track(folder):
            results[name] = train([AsyncmonCallback()], **options)
    with mon.track("then_plain"):
        train()
        layer = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            layer(torch.ones(4)).backward()
            optimizer.step()
    for name, callbacks in [("error", [AsyncmonCallback()]), ("automatic_error", [])]:
        with mon.track(name):
            results[name] = go_on_after_error(callbacks)
    results["left_running"] = [str(each) for each in mon.in_flight()]
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()  # on a loaded machine, a full collection would outlast all of the slow data
    if sys.argv[1:] != ["ddp"]:
        print(json.dumps(in_every_way()))
    else:
        rows = train(devices=2, strategy="ddp")
        assert "pytorch_lightning" not in sys.modules
        if os.environ.get("LOCAL_RANK", "0") == "0":  # the ranks share stdout, and lines would mix
            print(json.dumps(rows))
