"""Ranks as threads, with real sockets between them."""

import contextlib
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchbay import MisconfigurationException
from torchbay.distributed.counts import Counts
from torchbay.distributed.groups import running_alone

pytestmark = pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="needs Unix sockets")


class Rank:
    def __init__(self, rank, barrier, values):
        self.rank, self.world_size, self.messages = rank, barrier.parties, 0
        self._barrier, self._values = barrier, values

    def all_gather(self, value):
        self.messages += 1
        self._values[self.rank] = value
        self._barrier.wait(30)
        gathered = list(self._values)
        self._barrier.wait(30)
        return gathered


class Remote(Rank):
    """Rank 2 is on another machine, whose folder the others do not have."""

    def all_gather(self, value):
        is_path = self.rank == 2 and isinstance(value, str)
        return super().all_gather(f"{value}-elsewhere" if is_path else value)


def on_ranks(size, job, kind=Rank, timeout=30):
    barrier, values = threading.Barrier(size), [None] * size

    def run(rank):
        own = kind(rank, barrier, values)
        with contextlib.ExitStack() as cleanups:
            return job(Counts(own, timeout, cleanups), own)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def gather_often(counts, own):
    for step in range(50):
        expected = [[step] * (rank * step) for rank in range(own.world_size)]
        assert counts.gather(expected[own.rank]) == expected
    assert counts.gather(own.rank / 3) == [rank / 3 for rank in range(own.world_size)]
    return own.messages


@pytest.mark.parametrize("size", [2, 5])
def test_one_machine_needs_the_group_only_to_connect(size):
    assert on_ranks(size, gather_often) == [2] * size


@pytest.mark.parametrize("long_ranks", [{1}, {0, 1, 2}])
def test_more_counts_than_a_socket_holds(long_ranks):
    expected = [[rank] * (300_000 if rank in long_ranks else 1) for rank in range(3)]

    def job(counts, own):
        return counts.gather(expected[own.rank]) == expected, counts.gather(1.0)

    assert on_ranks(3, job) == [(True, [1.0] * 3)] * 3


def test_several_machines_use_the_group():
    assert on_ranks(3, gather_often, Remote) == [53] * 3


def test_a_temporary_folder_too_deep_for_a_socket_uses_the_group(tmp_path, monkeypatch):
    (deep := tmp_path / ("d" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    assert on_ranks(2, gather_often) == [53] * 2
    assert not any(deep.iterdir())


def test_a_rank_that_has_left_ends_the_wait():
    def job(counts, own):
        assert counts.gather(1.0) == [1.0, 1.0]
        if own.rank:
            with pytest.raises(ConnectionError, match="Another rank has left"):
                counts.gather(1.0)

    on_ranks(2, job)


def test_a_rank_that_never_comes_is_a_timeout():
    def job(counts, own):
        counts.gather(1.0)
        if own.rank:
            with pytest.raises(TimeoutError, match="Timed out waiting 1000ms for"):
                counts.gather(1.0)
        own.all_gather(None)

    on_ranks(2, job, timeout=1)


def test_code_that_runs_on_one_rank_is_refused():
    def job(counts, own):
        counts.gather(1.0)
        with running_alone("Tracker"), pytest.raises(MisconfigurationException, match="Tracker"):
            counts.gather(1.0)

    on_ranks(2, job)
