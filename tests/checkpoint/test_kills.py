"""Saves that are killed before each of their steps on the disk."""

import itertools
import os
import shutil
import signal
import sys

import pytest
import torch

from tests.checkpoint.helpers import assert_equal, load, names_in, save
from tests.support.processes import call
from torchbay.checkpoint import shard_writer, storage

pytestmark = pytest.mark.slow

_STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.truncate"}


def die_at(moment):
    """Kill this process just before that one of its next calls on files."""
    steps = itertools.count()

    def hook(event, arguments):
        if event in _STEPS and next(steps) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def was_killed(moment, action, *arguments):
    if not (child := os.fork()):
        status = 1
        try:
            die_at(moment)
            action(*arguments)
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def put(path, form, number):
    if form is None:
        storage.remove(path)
    else:
        tensors = [torch.full((3,), number) for _ in range(3)]
        save(path, form == "sharded", number=number, tensors=tensors)


def number_in(path):
    if not storage.exists(path):
        return None
    found = load(path)
    assert_equal(found["tensors"], [torch.full((3,), found["number"])] * 3)
    return found["number"]


def kill_at_every_moment(folder):
    shard_writer._SHARD_TENSORS = 2
    put(folder / "imports", "sharded", 0)
    path, outcomes = folder / "run" / "a", {}
    for old, new in itertools.product([None, "file", "sharded"], repeat=2):
        found = outcomes[old, new] = []
        for moment in itertools.count():
            shutil.rmtree(path.parent, ignore_errors=True)
            put(path, old, 1)
            if not was_killed(moment, put, path, new, 2):
                break
            found.append(number_in(path))
            put(path, new or "file", 3)
            assert (number_in(path), names_in(path.parent)) == (3, ["a"])
            assert new != "sharded" or len(names_in(path)) == 2
    return outcomes


def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path):
    target = "tests.checkpoint.test_kills:kill_at_every_moment"
    for (old, new), found in call(target, tmp_path, OMP_NUM_THREADS="1").items():
        before, after = old and 1, new and 2
        assert found == [before] * found.count(before) + [after] * (
            len(found) - found.count(before)
        )
        if new == "sharded":
            assert found.count(before) > 15
            assert after in found
