import os
import sys
import time

import psutil
import pytest
import torch

from torchbay import WorkerError
from torchbay.launch.processes import Pool
from torchbay.launch.server import ChildProcess

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("last", "error", "said"),
    [
        (lambda: time.sleep(600), TimeoutError, "3 seconds"),
        (lambda: os._exit(3), WorkerError, "status 3"),
    ],
)
def test_one_process_serves_calls_until_one_fails(last, error, said, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with ChildProcess() as child:
        pid = child.call(os.getpid, timeout=200)
        assert child.call(os.getpid, timeout=200) == pid != os.getpid()
        assert not child.call(lambda: sys.flags.hash_randomization, timeout=200)
        with pytest.raises(error, match=said):
            child.call(last, timeout=3)
        assert not psutil.pid_exists(pid)


def test_a_process_that_probes_imports_has_none_of_the_scripts_settings():
    """A rank imports its modules before it gets them, and the two must build the same values."""
    with Pool({0: {}}) as pool, torch.no_grad():
        pool.send(lambda child: torch.is_grad_enabled(), is_bare=True)
        pool.wait(lambda: False)
    assert pool.results() == [True]
