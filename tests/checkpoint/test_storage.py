import errno
import os
import resource
import signal
import stat
import subprocess

import pytest
import torch

from tests.checkpoint.helpers import both_formats, load, names_in, run, save
from tests.support.processes import started
from torchbay import CheckpointError
from torchbay.checkpoint import storage
from torchbay.checkpoint.locks import lock_folder


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_private_checkpoint_stays_private_in_either_format(tmp_path):
    path = save(tmp_path / "a", x=0)
    path.chmod(0o600)
    for turn, sharded in enumerate([False, True, True, False]):
        save(path, sharded, x=turn)
        assert (load(path), mode(path)) == ({"x": turn}, 0o700 if sharded else 0o600)
        assert names_in(tmp_path) == ["a"]


def test_shards_are_as_readable_as_any_new_file(tmp_path):
    (tmp_path / "plain").touch()
    files = save(tmp_path / "a", sharded=True, x=torch.ones(1)).rglob("*.*")
    assert {mode(each) for each in files} == {mode(tmp_path / "plain")}


@both_formats
def test_a_link_stays_a_link(tmp_path, sharded):
    (link := tmp_path / "link").symlink_to(save(tmp_path / "a", x=0))
    save(link, sharded, x=1)
    assert (link.is_symlink(), load(tmp_path / "a")) == (True, {"x": 1})


@both_formats
def test_a_leftover_goes_though_its_process_id_lives(tmp_path, sharded):
    (tmp_path / f".a.{os.getpid()}.0123abcd.partial").touch()
    (tmp_path / ".a.1.0123abcd.partial" / "shards-1").mkdir(parents=True)
    (tmp_path / ".a.b.1.0123abcd.partial").touch()
    save(tmp_path / "a", sharded)
    assert names_in(tmp_path) == [".a.b.1.0123abcd.partial", "a"]


def test_a_file_that_is_still_being_written_stays(tmp_path):
    with storage.replacing(tmp_path / "a") as stream:
        save(tmp_path / "a")
        stream.write(b"last")
    assert (tmp_path / "a").read_bytes() == b"last"


@both_formats
def test_a_folder_of_other_things_is_never_replaced_or_removed(tmp_path, sharded):
    (tmp_path / "manifest.json").write_text("{}")
    for action in (lambda: save(tmp_path, sharded), lambda: storage.remove(tmp_path)):
        with pytest.raises(CheckpointError, match="not a sharded checkpoint"):
            action()
    assert names_in(tmp_path) == ["manifest.json"]


@both_formats
def test_a_file_of_another_program_is_never_replaced(tmp_path, sharded):
    torch.save({"weight": torch.ones(1)}, path := tmp_path / "a")
    for action in (lambda: save(path, sharded), lambda: storage.remove(path)):
        with pytest.raises(CheckpointError, match="deletes only what it wrote"):
            action()
    assert torch.load(path)["weight"] == 1
    os.truncate(own := save(tmp_path / "b", x=0), 300)
    assert load(save(own, sharded, x=1)) == {"x": 1}


def test_other_files_in_a_sharded_checkpoint_stay(tmp_path):
    path = save(tmp_path / "a", sharded=True, x=torch.ones(1))
    own = [path / "config.json", path / "shards-mine" / "a", next(path.glob("shards-*")) / "note"]
    for each in own:
        each.parent.mkdir(exist_ok=True)
        each.touch()
    save(path, sharded=True, x=torch.ones(1))
    with pytest.raises(CheckpointError, match=r"also holds config\.json"):
        save(path)
    storage.remove(path)
    assert {each for each in path.rglob("*") if each.is_file()} == set(own)


@both_formats
def test_a_full_disk_is_named(tmp_path, sharded):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=os.strerror(errno.EFBIG)):
            save(tmp_path / "a", sharded, x=torch.zeros(10**7))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_empty_folder_takes_a_sharded_checkpoint(tmp_path):
    (tmp_path / "a").mkdir()
    assert load(save(tmp_path / "a", sharded=True, x=1)) == {"x": 1}


@both_formats
def test_remove(tmp_path, sharded):
    path = save(tmp_path / "a", sharded)
    assert storage.exists(path)
    storage.remove(path)
    storage.remove(path)
    assert (storage.exists(path), names_in(tmp_path)) == (False, [])


def enter(folder, inside=lambda: None):
    def job(worker):
        with lock_folder(folder, worker):
            inside()

    run(job)


def test_a_folder_has_one_job_at_a_time(tmp_path):
    def twice(worker):
        with lock_folder(tmp_path, worker), lock_folder(tmp_path / "other", worker):
            with (
                pytest.raises(CheckpointError, match="in use by another job"),
                lock_folder(tmp_path, worker),
            ):
                pass
            assert len(names_in(tmp_path)) == 2

    run(twice)
    enter(tmp_path)
    assert list(tmp_path.rglob("*")) == [tmp_path / "other"]


def test_a_file_system_without_locks_is_warned_of(tmp_path, monkeypatch):
    def unsupported(descriptor, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with pytest.warns(UserWarning, match="cannot be locked"):
        enter(tmp_path)
    assert load(save(tmp_path / "a", x=1)) == {"x": 1}


# The child stands for a loader worker. It outlives the job, until its standard input is closed.
KILLED_WITH_A_CHILD = """
import os, pathlib, signal, sys
from tests.checkpoint.test_storage import enter

def die():
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)

enter(pathlib.Path(sys.argv[1]), die)
"""


@pytest.mark.slow
def test_a_killed_job_does_not_block_the_next(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started("-c", KILLED_WITH_A_CHILD, tmp_path, **pipes) as job:
        assert job.stdout.readline() == b"forked\n"
        assert job.wait(60) == -signal.SIGKILL
        assert names_in(tmp_path) == [".torchbay.lock"]
        enter(tmp_path)
    assert names_in(tmp_path) == []


@both_formats
def test_a_file_system_that_cannot_sync_a_folder(tmp_path, monkeypatch, sharded):
    def only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("os.fsync", only_files)
    assert load(save(tmp_path / "a", sharded, x=1)) == {"x": 1}


@both_formats
def test_names_that_are_not_plain_paths(tmp_path, monkeypatch, sharded):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load(save("~/a.safetensors", sharded, x=1)) == {"x": 1}
    for action in (load, lambda path: save(path, sharded)):
        with pytest.raises(CheckpointError, match="is a URL"):
            action("s3://bucket/a")
    assert names_in(tmp_path) == ["a.safetensors"]
