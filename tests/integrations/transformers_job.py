"""Trains a tiny GPT-2 in several ways, and prints what the Trainer itself logged in each."""

import contextlib
import gc
import json
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import asyncmon as mon
from asyncmon.integrations.transformers import AsyncmonCallback

TOKENS = 8


class Texts(torch.utils.data.Dataset):
    def __init__(self, size, delay=0.0):
        self.size, self.delay = size, delay

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.delay)
        ids = torch.randint(50, (TOKENS,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": ids, "labels": ids}


def make_trainer(callbacks=(), data=None, **options):
    """22 texts make an epoch of 3 steps, the last with 6 texts in place of 8."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": TOKENS, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    usual = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    usual |= {"num_train_epochs": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    usual |= {"save_steps": 4, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    return Trainer(
        model,
        TrainingArguments("checkpoints", **usual | options),
        train_dataset=data or Texts(22),
        eval_dataset=Texts(10),
        callbacks=list(callbacks or ()),
    )


def train(callbacks=(), resume=None, **options):
    trainer = make_trainer(callbacks, **options)
    # `asyncmon run` has wrapped the method.
    method = Trainer.train.__wrapped__ if callbacks is None else Trainer.train
    method(trainer, resume_from_checkpoint=resume)
    return trainer.state.log_history


def go_on_after_error(trainer, work, failing_batch):
    """Returns what is left running. The trainer lives on, as it does in a script."""
    batches = []

    def run_out_of_memory(model, args):
        batches.append(args)
        if len(batches) == failing_batch:
            raise torch.OutOfMemoryError

    trainer.model.register_forward_pre_hook(run_out_of_memory)
    with contextlib.suppress(torch.OutOfMemoryError):
        work(trainer)
    assert len(batches) == failing_batch
    with mon.timer("later"):
        pass
    return [str(each) for each in mon.in_flight()]


def in_every_way():
    results = {"without": train(None)}
    with mon.track("automatic"):
        results["automatic"] = train()
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
    for name, folder, options in [
        ("usual", "usual", {}),
        ("first", "resumed", {}),
        ("second", "resumed", {"resume": "checkpoints/checkpoint-4"}),
        ("by_epoch", "by_epoch", by_epoch),
        ("slow", "slow", {"data": Texts(96, 0.02), "num_train_epochs": 1, "eval_strategy": "no"}),
    ]:
        with mon.track(folder):
            results[name] = train([AsyncmonCallback()], **options)
    for name, callbacks, work, failing_batch in [
        ("error", [AsyncmonCallback()], Trainer.train.__wrapped__, 4),
        ("automatic_error", [], Trainer.train, 4),
        ("evaluate_error", [AsyncmonCallback()], lambda trainer: trainer.evaluate(), 2),
        ("predict_error", [AsyncmonCallback()], lambda trainer: trainer.predict(Texts(10)), 2),
    ]:
        with mon.track(name):
            results[name] = go_on_after_error(make_trainer(callbacks), work, failing_batch)
    results["left_running"] = [str(each) for each in mon.in_flight()]
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()  # on a loaded machine, a full collection would outlast all of the slow data
    print(json.dumps(in_every_way()))
