"""One launch from an untidy process: what workers see, and what the caller hears of them."""

import contextlib
import importlib.util
import io
import logging
import sys
import types
import warnings

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.processes import python
from torchbay import Engine

pytestmark = pytest.mark.slow

# Loaded as `pytest --import-mode=importlib` loads a test: under a name that cannot be imported.
MODULE = """
import logging

logging.basicConfig(filename=__file__ + ".log", filemode="w")
connection, is_open = None, False

def report():
    return __name__, is_open
"""


class Noisy:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        logging.getLogger("lab").info("from a loader worker")
        return index


def job(worker, report, data):
    print("printed by", worker.rank)
    warnings.warn("from both ranks", FutureWarning, stacklevel=1)
    try:
        raise KeyError("lost")
    except KeyError:
        logging.getLogger("lab").exception("caught")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python 3.12 warns of a fork beside threads.
        list(DataLoader(Noisy(), num_workers=1, multiprocessing_context="fork"))
    total = data.sum()
    worker.barrier()
    before = psutil.Process().memory_full_info().uss
    worker.barrier()
    data.add_(1)
    return report(), total.item(), psutil.Process().memory_full_info().uss - before


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    (file := tmp_path_factory.mktemp("lab") / "unfindable.py").write_text(MODULE)
    spec = importlib.util.spec_from_file_location("some.where.unfindable", file)
    module, data = importlib.util.module_from_spec(spec), torch.ones(2**23)
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name in ("some", "some.where"):
            patch.setitem(sys.modules, name, types.ModuleType(name))
        patch.setitem(sys.modules, spec.name, module)
        patch.setattr(logging.root, "handlers", [logging.StreamHandler(logged := io.StringIO())])
        spec.loader.exec_module(module)
        module.connection, module.is_open = (each for each in ()), True
        logging.getLogger("lab").setLevel(logging.INFO)
        printed = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        heard = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        found = Engine(accelerator="cpu", devices=2).spawn(job, module.report, data)
    return types.SimpleNamespace(**locals())


def test_a_module_that_cannot_be_imported_by_name_arrives(seen):
    assert seen.found[0][0][0] == "some.where.unfindable"
    assert not seen.file.with_suffix(".py.log").exists()


def test_a_changed_value_that_cannot_cross_is_named_once(seen):
    (said,) = [str(each.message) for each in seen.heard if each.category is UserWarning]
    assert all(part in said for part in ("unfindable.connection", "unfindable.is_open", "torchrun"))
    assert seen.found[0][0][1] is False


def test_output_reaches_the_caller(seen):
    assert sorted(seen.printed.getvalue().splitlines()) == ["printed by 0", "printed by 1"]
    assert [str(w.message) for w in seen.heard if w.category is FutureWarning] == [
        "from both ranks"
    ]
    logged = seen.logged.getvalue()
    assert logged.count("from a loader worker") == logged.count("KeyError: 'lost'") == 2


def test_data_becomes_a_workers_own_only_when_it_writes(seen):
    for _, total, growth in seen.found:
        assert total == len(seen.data) == seen.data.sum()
        assert growth > 0.9 * seen.data.nbytes


def test_a_module_that_launches_as_it_is_imported_runs_once(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import torchbay\n"
        "def rank(worker): return worker.rank\n"
        "print(torchbay.Engine(accelerator='cpu', devices=2).spawn(rank))\n"
    )
    assert python("-c", "import eager", cwd=tmp_path).stdout == "[0, 1]\n"
