"""A program may delete its own run's folder, whatever is being written just then."""

import os
import shutil
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

import asyncmon as mon
from asyncmon._log.unasked import make_unasked, remove_if_empty, watch_mkdir
from asyncmon._tracking import clearing, session
from asyncmon._tracking.slots import take_slot
from asyncmon.runs import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="open files must be deletable")


def track(folder):
    return mon.track(folder, sample_interval=None, resource_interval=None)


def delete_it(folder):
    shutil.rmtree(folder)


def delete_its_parent(folder):
    shutil.rmtree(folder.parent)


def delete_its_entry(folder):
    [entry] = os.scandir(folder.parent)
    shutil.rmtree(entry)


def delete_it_by_an_own_type(folder):
    class Place:
        def __fspath__(self):
            return str(folder)

    shutil.rmtree(Place())


def delete_it_by_descriptor(folder):
    parent = os.open(folder.parent, os.O_RDONLY)
    shutil.rmtree(folder.name, dir_fd=parent)
    os.close(parent)


@pytest.mark.parametrize("writer", ["log", "state"])
@pytest.mark.parametrize(
    "delete",
    [
        delete_it,
        delete_its_parent,
        delete_its_entry,
        delete_it_by_an_own_type,
        delete_it_by_descriptor,
    ],
)
def test_no_file_comes_back_while_rmtree_is_at_work(tmp_path, monkeypatch, writer, delete):
    looks = threading.Semaphore(0)
    is_in_rmtree = clearing._is_in_rmtree
    rmdir = os.rmdir

    def look(folder):
        found = is_in_rmtree(folder)
        looks.release()
        return found

    def slow_rmdir(*args, **kwargs):
        if writer == "log":
            mon.emit("amid")
        for _ in range(6):  # more than both writers take, unless they see the rmtree
            assert looks.acquire(timeout=60)
        rmdir(*args, **kwargs)

    monkeypatch.setattr(clearing, "_is_in_rmtree", look)
    folder = tmp_path / "out" / "run"
    with track(folder):
        assert mon.flush()
        deadline = time.monotonic() + 60
        while not list(folder.glob(".*.crashes")):  # the last file that it makes
            assert time.monotonic() < deadline
            time.sleep(0.01)
        with monkeypatch.context() as patch:
            patch.setattr(os, "rmdir", slow_rmdir)
            delete(folder)
        mon.emit("after")
    run = load(folder)
    assert (run.status, run.warnings) == ("ok", [])
    assert (b'"amid"' in next(folder.glob("*.jsonl")).read_bytes()) == (writer == "log")


@pytest.mark.parametrize("delete", [delete_it, delete_its_entry])
def test_an_rmtree_of_another_folder_does_not_hold_the_log_up(tmp_path, monkeypatch, delete):
    rmdir = os.rmdir

    def flush_amid(*args, **kwargs):
        mon.emit("amid")
        assert mon.flush()
        rmdir(*args, **kwargs)

    other = tmp_path / "runs" / "old"
    other.mkdir(parents=True)
    with track(tmp_path / "run"):
        assert mon.flush()
        shutil.rmtree(tmp_path / "run")
        with monkeypatch.context() as patch:
            patch.setattr(os, "rmdir", flush_amid)
            delete(other)
    assert load(tmp_path / "run").status == "ok"


def test_the_program_has_time_to_make_the_folder_again(tmp_path, monkeypatch):
    monkeypatch.setattr(clearing, "_TO_MAKE_AGAIN", 60)
    folder = tmp_path / "run"
    with track(folder):
        assert mon.flush()
        shutil.rmtree(folder)
        mon.emit("amid")
        assert not mon.flush(timeout=0.3)
        folder.mkdir()
    assert b'"amid"' in next(folder.glob("*.jsonl")).read_bytes()


@pytest.mark.parametrize("make", [os.makedirs, Path.mkdir])
def test_the_programs_own_late_mkdir_succeeds_once(tmp_path, make):
    folder = tmp_path / "out" / "run"
    with track(folder):
        assert mon.flush()
        shutil.rmtree(folder.parent)
        mon.emit("amid")
        assert mon.flush()
        assert folder.exists()
        for path in (folder.parent, folder):
            make(path, 0o700)
            assert path.stat().st_mode & 0o777 == 0o700
            with pytest.raises(FileExistsError):
                path.mkdir()
    assert load(folder).status == "ok"


@pytest.mark.parametrize("name", ["link", "link/", "file", "file/"])
def test_only_the_folder_that_we_made_again_passes_for_new(tmp_path, name):
    folder = tmp_path / "run"
    make_unasked(folder)
    watch_mkdir(folder)
    (tmp_path / "link").symlink_to(folder)
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        os.mkdir(f"{tmp_path}/{name}")
    folder.mkdir()


def test_a_child_gets_a_slot_in_a_folder_that_is_gone(tmp_path):
    slot = take_slot(tmp_path / "run")
    slot.lock.close()
    assert slot.number == 1


def test_a_late_mkdir_succeeds_though_a_worker_has_made_the_folder_again(run_job):
    done, _ = run_job("""
        import multiprocessing, shutil
        from asyncmon._tracking import clearing
        clearing._TO_MAKE_AGAIN = 60  # so the parent is not the one
        def work():
            mon.emit("item")
            mon.flush()
        with mon.track("run"):
            mon.flush()
            shutil.rmtree("run")
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start()
            worker.join()
            print(os.path.exists("run"))
            os.mkdir("run")
    """)
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize("made", ["result", "run/result", "checkpoints/", "run/.hydra/", "run/"])
def test_a_folder_that_the_program_has_used_does_not_pass_for_new(tmp_path, made):
    """A later job may count on the error, so as not to overwrite it."""
    out = tmp_path / "out"
    make_unasked(out / "run")
    watch_mkdir(out / "run")
    if made.endswith("/"):
        os.mkdir(out / made)
    else:
        (out / made).touch()
    with pytest.raises(FileExistsError):
        os.mkdir(out)


def test_a_folder_that_holds_only_the_run_passes_for_new(tmp_path):
    folder = tmp_path / "runs" / "a"
    make_unasked(folder)
    watch_mkdir(folder)
    for name in (".claim-1", "attempt1-pid1-abcdef.jsonl", "attempt1-pid1-abcdef.jsonl.000001.gz"):
        (folder / name).touch()
    assert (os.listdir(tmp_path), os.listdir(folder.parent)) == (["runs"], ["a"])
    os.mkdir(folder.parent)
    os.mkdir(folder)


@pytest.mark.parametrize(("with_those_above", "left"), [(True, []), (False, ["runs"])])
def test_a_run_that_is_taken_back_leaves_no_mark(tmp_path, with_those_above, left):
    make_unasked(tmp_path / "runs" / "a")
    remove_if_empty(tmp_path / "runs" / "a", with_those_above)
    assert (tmp_path.exists(), [path.name for path in tmp_path.rglob("*")]) == (True, left)


def test_the_folder_is_made_also_where_none_can_be_renamed(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "rename", mock.Mock(side_effect=OSError))
    make_unasked(tmp_path / "out" / "run")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "run"]


def test_a_log_that_is_deleted_amid_a_write_comes_back_with_its_start_event(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    with track(folder):
        file = session.current()._log._file
        append = file.append
        with monkeypatch.context() as patch:
            patch.setattr(file, "append", lambda lines: shutil.rmtree(folder) or append(lines))
            mon.emit("amid")
            assert mon.flush()
    run = load(folder)
    assert (run.status, run.warnings) == ("ok", [])
