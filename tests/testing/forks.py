"""A process for each case, at the price of one import of torch.

The simulated device, its traits and its bugs last as long as their process.
"""

import multiprocessing
import os
import pickle
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from tests.support.processes import call


def in_forks(cases, folder):
    """A function from a case's name to its result. Each case is a function that pickles."""
    (folder / "cases").write_bytes(pickle.dumps(cases))
    outcomes = call(f"{__name__}:_run_all", folder, OMP_NUM_THREADS="1")

    def result(name):
        value, error = outcomes[name]
        assert error is None, error
        return value

    return result


def check_here(*bugs, traits="", **options):
    """The kit's report on the simulated device. It starts no child, so nothing may crash."""
    os.environ["SIM_TRAITS"] = traits
    from tests.support.sim.bugs import Buggy
    from torchbay.testing import check_accelerator
    from torchbay.testing.running.execution import Executor

    backend = Buggy(bugs="+".join(bugs), strategies=options.pop("strategies", "single+ddp"))
    with mock.patch.object(Executor, "_run_in_child", Executor._run_in_process):
        return check_accelerator(backend, **options)


def with_status(report, status):
    return {each.name: each for each in report.results if each.status == status}


def _run_all(folder):
    import torch._dynamo  # noqa: F401 - each case would import these

    import torchbay.testing  # noqa: F401

    outcomes = {}
    for name, case in pickle.loads((folder / "cases").read_bytes()).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            try:
                outcomes[name] = fork.submit(case).result(), None
            except Exception:  # noqa: BLE001 - it fails that case's test, and no other
                outcomes[name] = None, traceback.format_exc()
    return outcomes
