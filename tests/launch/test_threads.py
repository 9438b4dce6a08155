import os

import pytest
import torch

from torchbay.launch import local, threads


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host with 64 processors, and a function to write its control group files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text("0::/pod/box\n")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"cpu.max": "max 100000"}, 32),
        ({"cpu.max": "200000 100000"}, 1),
        ({"pod/cpu.max": "800000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 2),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 32),
        ({"cpu.max": "50000 100000"}, 1),
    ],
)
def test_threads_follow_quota_and_affinity(host, monkeypatch, files, wanted):
    host(files)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert local._environment(0, 2)["OMP_NUM_THREADS"] == str(wanted)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # As after `set_num_threads(1)`.
    assert local._environment(0, 2)["OMP_NUM_THREADS"] == "1"
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert local._environment(0, 2)["OMP_NUM_THREADS"] == "7"
