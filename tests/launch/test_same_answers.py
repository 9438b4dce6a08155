"""The script that was written is the script that runs, under any launcher."""

import runpy
import sys
import warnings
from pathlib import Path

import pytest

from tests.support.processes import call, torchrun
from tests.support.training import assert_same

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).with_name("scripts")
SCRIPTS = ["own_modules", "wrapped_model", "side_effects", "settings", "one_object"]


def run_scripts(folder):
    sys.path.insert(0, str(FOLDER))
    warnings.filterwarnings("error", ".*torchrun")
    warnings.filterwarnings("error", "The step function changed")
    return {
        name: runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")["answer"]
        for name in SCRIPTS
    }


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    return call(f"{__name__}:run_scripts", tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module", params=["devices=2", "torchrun"])
def on_two(request, tmp_path_factory):
    target, folder = f"{__name__}:run_scripts", tmp_path_factory.mktemp("two")
    if request.param == "torchrun":
        return torchrun(target, folder, nodes=1, per_node=2)[0]
    return call(target, folder, DEVICES="2")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_one_devices_answer(on_one_device, on_two, script):
    assert_same(on_two[script], on_one_device[script], 1e-5)
