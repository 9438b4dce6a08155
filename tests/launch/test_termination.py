"""SIGTERM as a scheduler sends it: to every process of the job."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tests.support.processes import command, started, wait_until
from tests.support.training import fit, loader, net
from torchbay import Engine, WorkerError
from torchbay.launch.termination import DeferredTermination

pytestmark = pytest.mark.slow


class Slow:
    def __init__(self, folder):
        self.mark = folder / "going"

    def on_step_end(self, event):
        self.mark.touch()
        time.sleep(0.2)


def train(folder):
    # Python 3.14's default, on any Python.
    default = multiprocessing.context._default_context
    default._default_context = multiprocessing.get_context("forkserver")
    multiprocessing.set_start_method(None, force=True)
    options = {"checkpoint_dir": folder, "devices": 2}
    fit(net(), loader(8000, 2, num_workers=1), callbacks=[Slow(folder)], **options)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who sent a signal")
def test_a_fit_with_loader_workers_saves(tmp_path):
    line = command(f"{__name__}:train", tmp_path)[1:]
    with started(*line, stderr=subprocess.PIPE, text=True) as job:
        assert wait_until((tmp_path / "going").exists, 200)
        for each in [*psutil.Process(job.pid).children(recursive=True), job]:
            each.send_signal(signal.SIGTERM)
        errors = job.communicate(timeout=100)[1]
    assert job.returncode == 143, errors
    assert "Error" not in errors
    assert torch.load(tmp_path / "last.pt", weights_only=True)["trainer"]["step"] >= 1


def test_a_failure_after_sigterm_is_raised():
    def save(worker):
        with DeferredTermination() as termination:
            worker.barrier()
            if worker.is_main:
                os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: termination.is_requested, 100)
            raise OSError("the disk is full")

    with pytest.raises(WorkerError, match="the disk is full"):
        Engine(accelerator="cpu", devices=2).spawn(save)
