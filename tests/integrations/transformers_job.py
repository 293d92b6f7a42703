"""Trains a tiny GPT-2 in several ways, and prints what the Trainer itself logged in each."""

import contextlib
import gc
import inspect
import json
import operator
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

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


def make_trainer(callbacks=(), data=None, kind=Trainer, **options):
    """22 texts make an epoch of 3 steps, the last with 6 texts in place of 8."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": TOKENS, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    usual = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    usual |= {"num_train_epochs": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    usual |= {"save_steps": 4, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    return kind(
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


def training_loop(trainer, **options):
    """A subclass's own, which calls none of `Trainer`'s."""
    hooks = trainer.callback_handler
    told = trainer.args, trainer.state, trainer.control
    hooks.on_train_begin(*told)
    hooks.on_epoch_begin(*told)
    for batch in trainer.get_train_dataloader():
        hooks.on_step_begin(*told)
        trainer.model(**batch).loss.backward()
        hooks.on_step_end(*told)


def evaluation_loop(trainer, *args, **options):
    for batch in trainer.get_eval_dataloader():
        trainer.model(**batch)
        trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)


def with_own(method, loop, base=Trainer):
    return type("Own", (base,), {method: loop})


def errors_in_subclasses():
    """Each class is defined after its callback was made, as in a notebook."""
    results = {}
    mixin = with_own("_inner_training_loop", training_loop, base=object)
    for name, define, call in [
        ("own_loop", lambda: with_own("_inner_training_loop", training_loop), "train"),
        ("own_train", lambda: with_own("train", training_loop), "train"),
        ("mixed_in", lambda: type("Own", (mixin, Trainer), {}), "train"),
        ("own_evaluation_loop", lambda: with_own("evaluation_loop", evaluation_loop), "evaluate"),
        ("own_evaluate", lambda: with_own("evaluate", evaluation_loop), "evaluate"),
    ]:
        callback = AsyncmonCallback()
        trainer = make_trainer(kind=define())
        trainer.add_callback(callback)
        with mon.track(name):
            results[name] = go_on_after_error(trainer, operator.methodcaller(call), 2)
    return results


class Diverging(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        if state.global_step == 2:
            raise FloatingPointError


def errors_at_the_edges():
    with mon.track("diverged"), contextlib.suppress(FloatingPointError):
        make_trainer([Diverging(), AsyncmonCallback()]).train()
    with mon.track("restarted"):
        train([AsyncmonCallback()])
    with mon.track("restarted"):
        go_on_after_error(make_trainer([AsyncmonCallback()]), Trainer.train, 1)


def changes_to_subclasses():
    """What differs in one that has the callback, and in one that has not."""

    class Used(Trainer):
        async def predict(self): ...
        def evaluate(self, size): ...
        def evaluation_loop(self):
            yield

        evaluate.tag = "own"

    unused = with_own("train", training_loop)
    make_trainer([AsyncmonCallback()], kind=Used)
    make_trainer(kind=unused)
    kept = {
        "async": inspect.iscoroutinefunction(Used.predict),
        "generator": inspect.isgeneratorfunction(Used.evaluation_loop),
        "attribute": getattr(Used.evaluate, "tag", None) == "own",
        "arguments": inspect.getfullargspec(Used.evaluate).args == ["self", "size"],
        "unused": unused.train is training_loop,
    }
    return [name for name, is_kept in kept.items() if not is_kept]


def in_every_way():
    results = {"without": train(None)}
    with mon.track("automatic_own_loop"):  # it makes the process's first callback
        trainer = make_trainer(kind=with_own("_inner_training_loop", training_loop))
        results["automatic_own_loop"] = go_on_after_error(trainer, Trainer.train, 2)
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
        ("error", [AsyncmonCallback()], inspect.unwrap(Trainer.train), 4),
        ("automatic_error", [], Trainer.train, 4),
        ("evaluate_error", [AsyncmonCallback()], lambda trainer: trainer.evaluate(), 2),
        ("predict_error", [AsyncmonCallback()], lambda trainer: trainer.predict(Texts(10)), 2),
    ]:
        with mon.track(name):
            results[name] = go_on_after_error(make_trainer(callbacks), work, failing_batch)
    results |= errors_in_subclasses()
    errors_at_the_edges()
    results["changes"] = changes_to_subclasses()
    results["left_running"] = [str(each) for each in mon.in_flight()]
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()  # on a loaded machine, a full collection would outlast all of the slow data
    print(json.dumps(in_every_way()))
