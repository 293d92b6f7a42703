"""Plain torch loops, as people write them. Each is tracked by itself if asyncmon is running."""

import contextlib
import gc
import importlib
import inspect
import json
import os
import queue
import sys
import threading
import time
import warnings
import weakref
from unittest import mock

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

mon = importlib.import_module("asyncmon") if "ASYNCMON_COMMAND" in os.environ else None


class Points(Dataset):
    def __init__(self, size, delay=0.0):
        self.size, self.delay, self.transform = size, delay, nn.Identity()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.delay)
        return self.transform(torch.randn(4))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, batch):
        return self.second(self.first(batch)).square().mean()


class Graph:
    """It stands in for `torch.cuda.CUDAGraph`, of which this build of torch can make none."""

    def capture_end(self):
        pass

    def replay(self):
        pass


if mon:
    sys.modules["asyncmon.integrations._frameworks"]._torch_hooks.observe_graphs(Graph)


def learn(model, optimizer, batch):
    loss = model(batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def accumulating(model, optimizer):
    training, held_out = DataLoader(Points(22), 4), DataLoader(Points(8), 4)
    for _ in range(2):
        for index, batch in enumerate(training):
            model(batch).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        for batch in held_out:
            with torch.no_grad():
                model(batch)


def slow(model, optimizer):
    for step, batch in enumerate(DataLoader(Points(100, 0.01), 4)):
        learn(model, optimizer, batch)
        if step == 15:
            break


def without_loader(model, optimizer):
    for _ in range(75):
        learn(model, optimizer, torch.randn(4, 4))


flat = without_loader  # with `nest_timers=False`


def two_optimizers(model, optimizer):
    second = torch.optim.Adam(model.second.parameters())
    for batch in DataLoader(Points(20), 4, num_workers=1):
        hidden = checkpoint(model.first, batch.requires_grad_(), use_reentrant=True)
        model.second(hidden).sum().backward()
        optimizer.step()
        second.step()


def compiled_model(model, optimizer):
    model = torch.compile(model, backend="eager")
    for batch in DataLoader(Points(20), 4):
        learn(model, optimizer, batch)


def compiled_step(model, optimizer):
    step = torch.compile(learn, backend="eager")
    for batch in DataLoader(Points(20), 4):
        step(model, optimizer, batch)


def own_timers(model, optimizer):
    for step, batch in enumerate(DataLoader(Points(20), 4), 100):
        with mon.timer("train/step") if mon else contextlib.nullcontext():
            learn(model, optimizer, batch)
        if mon:
            mon.counter("train/samples").inc(len(batch))
            mon.step(step)


def failing(model, optimizer):
    for step, batch in enumerate(DataLoader(Points(20), 4)):
        model(batch).backward()
        if step == 3:
            raise MemoryError
        optimizer.step()


def adversarial(model, optimizer):
    """A critic learns twice from each batch, before the other has its turn."""
    other = torch.optim.Adam(model.second.parameters())
    for batch in DataLoader(Points(20), 4):
        for stepping in (optimizer, optimizer, other):
            learn(model, stepping, batch)


def off_policy(model, optimizer):
    """Two more optimizers step twice in every second turn, and there is no loader."""
    others = [torch.optim.Adam(layer.parameters()) for layer in (model.first, model.second)]
    for turn in range(10):
        with torch.no_grad():
            model(torch.randn(1, 4))
        for stepping in [optimizer, *others * (turn % 2 * 2)]:
            learn(model, stepping, torch.randn(4, 4))


def two_stages(model, optimizer):
    later = torch.optim.Adam(model.second.parameters())
    for stepping in [optimizer] * 5 + [later] * 25:
        learn(model, stepping, torch.randn(4, 4))


def by_hand(model):
    for batch in DataLoader(Points(20), 4):
        model.zero_grad()
        model(batch).backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.1)


def in_backward(model):
    optimizers = {one: torch.optim.SGD([one], lr=0.1) for one in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda one: optimizers[one].step())
    for batch in DataLoader(Points(20), 4):
        model(batch).backward()


def scaled(model, optimizer):
    """The scaler skips steps 2 and 5."""
    scaler = torch.amp.GradScaler("cpu")
    for step, batch in enumerate(DataLoader(Points(24), 4)):
        optimizer.zero_grad()
        scaler.scale(model(batch) * (float("inf") if step % 3 == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def with_closure(model):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(4, 4))
        loss.backward()
        return loss

    for _ in range(5):
        optimizer.step(closure)


def functional(model, optimizer):
    for batch in DataLoader(Points(20), 4):
        gradients = torch.autograd.grad(model.forward(batch), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()


def like_nanogpt(model, optimizer):
    """It fetches by hand between the passes, and evaluates and saves with no loader."""
    began = time.perf_counter()
    for step in range(6):
        if step % 3 == 0:
            model.eval()
            with torch.no_grad():
                for _ in range(3):
                    model(torch.randn(4, 4))
                    time.sleep(0.03)
            model.train()
        if step == 3:
            torch.save(model.state_dict(), "weights.pt")
        loss = model(torch.randn(4, 4))
        time.sleep(0.05)
        loss.backward()
        optimizer.step()
    seconds = time.perf_counter() - began
    time.sleep(0.2)
    return seconds


def twice_a_batch(model, optimizer):
    for batch in DataLoader(Points(20), 4):
        learn(model, optimizer, batch)
        learn(model, optimizer, batch)


def loaded_first(model, optimizer):
    for first in (0, 5):
        for step, batch in enumerate(list(DataLoader(Points(20), 4)), first):
            learn(model, optimizer, batch)
            if mon:
                mon.get_stat("number", window_size="step").add(step)


def labelling_itself(model, optimizer):
    for batch in DataLoader(Points(20), 4):
        with torch.no_grad():
            model.eval()(batch)
        learn(model.train(), optimizer, batch)


def attacked(model, optimizer):
    """Its evaluation takes gradients."""
    training, held_out = DataLoader(Points(20), 4), DataLoader(Points(8), 4)
    for _ in range(2):
        for batch in training:
            learn(model.train(), optimizer, batch)
        for batch in held_out:
            torch.autograd.grad(model.eval()(batch.requires_grad_()), batch)


def checked_first(model, optimizer):
    model(torch.randn(4, 4))
    time.sleep(1.1)
    for _ in range(5):
        learn(model, optimizer, torch.randn(4, 4))


def step_raising(model, optimizer):
    def fail_once(*arguments):
        handle.remove()
        raise MemoryError

    def attempt():
        held = torch.ones(1)
        kept.append(weakref.ref(held))
        learn(model, optimizer, torch.randn(4, 4))

    kept = []
    handle = optimizer.register_step_pre_hook(fail_once)
    for _ in range(6):
        with contextlib.suppress(MemoryError):
            attempt()
        assert kept[-1]() is None


def with_timers(model, optimizer):
    timer = mon.timer if mon else lambda name: contextlib.nullcontext()
    for _ in range(2):
        with timer("epoch"):
            for batch in DataLoader(Points(20), 4):
                with timer("compute"):
                    learn(model.train(), optimizer, batch)
                with timer("log"):
                    time.sleep(0.03)
            with timer("validate"), torch.no_grad():
                for batch in DataLoader(Points(8, 0.005), 4):
                    model.eval()(batch)


def prefetching(model, optimizer):
    batches = queue.Queue(1)
    loader = DataLoader(Points(20, 0.005), 4)
    threading.Thread(target=lambda: list(map(batches.put, loader))).start()
    for _ in range(5):
        learn(model, optimizer, batches.get())


def skipping(model, optimizer):
    for index, batch in enumerate(DataLoader(Points(100), 4)):
        if index >= 20:
            learn(model, optimizer, batch)


def on_rollouts(model, optimizer):
    for _ in range(6):
        time.sleep(0.12)
        for _ in range(16):
            time.sleep(0.001)
            learn(model, optimizer, torch.randn(4, 4))


def resumed(model, optimizer):
    """It saves after 60 steps and goes on to 70. Another attempt does 40 from that checkpoint."""
    for step in range(70):
        learn(model, optimizer, torch.randn(4, 4))
        if step == 59:
            torch.save(optimizer.state_dict(), "optimizer.pt")


def resumed_again(model, optimizer):
    optimizer.load_state_dict(torch.load("optimizer.pt"))
    for _ in range(40):
        learn(model, optimizer, torch.randn(4, 4))


def diverging(model, optimizer):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("boards") as writer:
        for step in range(80):
            loss = learn(model, optimizer, torch.randn(4, 4) / (step != 70))
            writer.add_scalar("charts/loss", loss, global_step=1000 * step)
    nn.init.zeros_(model.first.weight)  # NaN would equal nothing


def stall():
    """Wait for the watchdog, if there is one."""
    if mon:
        heard = threading.Event()
        with mon.register_event_handler(lambda event: heard.set(), match="asyncmon.stall"):
            heard.wait()


def work_afterwards(model, optimizer):
    batches = iter(DataLoader(Points(100), 4))
    for _ in range(5):
        learn(model, optimizer, next(batches))
    stall()


def stopped_afterwards(model, optimizer):
    work_afterwards(model, optimizer)
    raise MemoryError


def stalling(model, optimizer):
    for step in range(5):
        learn(model, optimizer, torch.randn(4, 4))
        if step == 2:
            stall()


def captured(model, optimizer):
    """Three steps warm up, and one goes into a graph that is never replayed through torch."""
    for _ in range(3):
        learn(model, optimizer, torch.randn(4, 4))
    with (
        mock.patch("torch.cuda.is_initialized", return_value=True),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
    ):
        learn(model, optimizer, torch.randn(4, 4))


def replayed(model, optimizer):
    captured(model, optimizer)
    graph = Graph()
    graph.capture_end()
    for _ in range(37):
        graph.replay()


def only_running(model):
    with torch.no_grad():
        model(torch.randn(4, 4))


def exporting(model, optimizer):
    learn(model, optimizer, torch.randn(4, 4))
    torch.export.export(model.eval(), (torch.randn(4, 4),), strict=True)
    torch.fx.symbolic_trace(model)
    torch.jit.script(gradient_of)


def gradient_of(output, point):
    torch.save(point, "never.pt")
    return torch.autograd.grad([output], [point])


def compiled_backward(model, optimizer):
    backward = torch.compile(lambda loss: loss.backward(), backend="eager")
    for _ in range(5):
        backward(model(torch.randn(4, 4)))
        optimizer.step()


def main(names):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", ".*global hooks")
    results = {}
    for name in names:
        torch.manual_seed(0)
        torch.compiler.reset()
        counters.clear()
        gc.collect()  # the optimizers of the loop before
        loop = globals()[name]
        folder = name.removesuffix("_again")
        stall_after = 1 if name in ("work_afterwards", "stopped_afterwards", "stalling") else None
        seconds = None
        with (
            contextlib.suppress(MemoryError),
            mon.track(folder, stall_after=stall_after, nest_timers=name != "flat")
            if mon
            else contextlib.nullcontext(),
        ):
            model = Model()
            if "optimizer" in inspect.signature(loop).parameters:
                seconds = loop(model, torch.optim.SGD(model.parameters(), lr=0.1))
            else:
                loop(model)
        breaks = sum(counters["graph_break"].values())
        compiles = breaks, counters["frames"]["total"], counters["stats"]["unique_graphs"]
        results[name] = model.first.weight.tolist(), compiles, seconds
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])
