import json
import os
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

QUICK = "-n", 2, "--warmup", 0, "--intra-op-threads", 1
SPY = """
import torch

class Spy(torch.nn.Module):
    def forward(self, *args, **kwargs):
        self.seen = args, kwargs, self.training, torch.is_grad_enabled()

model = Spy()
"""


class Trap:
    """Unpickling it leaves a folder behind."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("models"), torch.nn.Linear(4, 2)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(net).save(folder / "net.pt")
        torch.export.save(torch.export.export(net, (torch.ones(3, 4),)), folder / "net.pt2")
    return folder


@pytest.fixture
def seen(cli):
    """What a model is called with, and whether in training mode and with gradients."""
    Path("spy.py").write_text(SPY)

    def run(*args):
        done = cli("bench", "spy.py:model", *QUICK, *args)
        assert done.code == 0, done.err
        return sys.modules["spy"].model.seen

    return run


def test_shapes_become_seeded_arguments(seen):
    shapes = "-i", "2x3", "-i", "500:int64:7", "-i", "mask=2:bool", "-i", "scalar:bfloat16"
    (x, ids, scalar), kwargs, *_ = seen(*shapes)
    assert (x.shape, x.dtype, scalar.shape, scalar.dtype) == (
        (2, 3),
        torch.float32,
        (),
        torch.bfloat16,
    )
    assert ids.unique().tolist() == list(range(7))
    assert kwargs["mask"].dtype == torch.bool
    assert torch.equal(seen(*shapes)[0][0], x)
    assert not torch.equal(seen(*shapes, "--seed", 1)[0][0], x)


def test_a_model_runs_in_eval_and_inference_mode_unless_asked(seen):
    assert seen()[2:] == (False, False)
    assert seen("--grad")[2:] == (False, True)
    assert torch.is_grad_enabled()


def test_inputs_come_from_tensor_files_and_go_to_the_device(seen):
    torch.save({"x": torch.ones(2)}, "x.pt")
    np.save("x.npy", np.arange(3))
    assert seen("--input-file", "x.pt")[1]["x"].tolist() == [1, 1]
    assert seen("--input-file", "x.npy")[0][0].tolist() == [0, 1, 2]
    assert seen("--input-file", "x.pt", "--device", "meta")[1]["x"].is_meta


def test_an_input_files_kind_is_told_by_its_content(seen):
    with open("X.NPY", "wb") as file:
        np.save(file, np.arange(3))
    np.savez("named.npz", x=np.ones(2))
    np.savez_compressed("plain.npz", *np.arange(12).reshape(12, 1))
    assert seen("--input-file", "X.NPY")[0][0].tolist() == [0, 1, 2]
    assert seen("--input-file", "named.npz")[1]["x"].tolist() == [1, 1]
    assert [x.item() for x in seen("--input-file", "plain.npz")[0]] == list(range(12))
    pytest.importorskip("safetensors.torch").save_file({"x": torch.ones(2)}, "x.bin")
    assert seen("--input-file", "x.bin")[1]["x"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "git lfs pull"),
        (b"", "empty"),
    ],
)
def test_a_file_without_its_content_is_named_as_such(cli, content, words):
    Path("x.pt").write_bytes(content)
    assert words in cli("bench", "os:getpid", "--input-file", "x.pt").error
    assert words in cli("bench", "x.pt").error


def test_scripted_and_exported_files_run(cli, files):
    for _ in range(2):  # the second time, it has to know a trace by its content
        done = cli("bench", files / "net.pt", "-i", "3x4", *QUICK, "--json", "--profile", "trace")
        assert done.json["num_iters"] == 2
    assert "aten::linear" in json.dumps(json.loads(Path("trace").read_text()))
    assert cli("bench", files / "net.pt2", *QUICK, "--json").json["num_iters"] == 2
    done = cli("compare", files / "net.pt", files / "net.pt2", "-i", "3x4", *QUICK, "--repeats", 2)
    assert "99% interval" in done.out


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("net.pt -i 3x5", "RuntimeError: mat1 and mat2 shapes cannot be multiplied (3x5 and 4x2)"),
        ("net.pt", "give each argument an --input"),
        ("net.pt2 -i 3x5", "the benchmark failed"),
        ("net.pt2 -i 3x4 -i 1", "the export takes other arguments"),
        ("net.pt --input-file net.pt", "not a whole torch.save of plain tensors"),
        ("net.pt -i 3x4:real", "'real' is no dtype"),
        ("net.pt -i 3x4:float32:9", "only whole numbers"),
        ("net.pt -i 3x4 --device abacus", "abacus"),
    ],
)
def test_a_wrong_shape_gets_one_line(cli, files, monkeypatch, args, words):
    monkeypatch.chdir(files)
    assert words in cli("bench", *args.split(), *QUICK).error


def test_no_data_file_is_unpickled_unsafely(cli, files, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(Trap(), "trap.pt")
    np.save("trap.npy", np.array([Trap()]))
    with zipfile.ZipFile(files / "net.pt2") as good, zipfile.ZipFile("trap.pt2", "w") as bad:
        for name in good.namelist():
            is_example = "sample_inputs" in name or "example_inputs" in name
            bad.writestr(name, Path("trap.pt").read_bytes() if is_example else good.read(name))
    assert "plain tensors" in cli("bench", files / "net.pt", "--input-file", "trap.pt").error
    assert "cannot read" in cli("bench", files / "net.pt", "--input-file", "trap.npy").error
    assert "from torch.save" in cli("bench", "trap.pt").error
    assert "cannot load" in cli("bench", "trap.pt2").error
    assert not Path("sprung").exists()


def test_without_torch_one_line_names_the_extra(cli, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "asyncmon's 'torch' extra" in cli("bench", files / "net.pt").error
    assert "asyncmon's 'torch' extra" in cli("bench", "os:getpid", "-i", "3").error
    assert cli("bench", "os:getpid", "-n", 2).code == 0
