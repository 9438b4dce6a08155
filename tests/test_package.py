"""What holds for the package as a whole."""

import ast
import configparser
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import tomlkit
from packaging.requirements import Requirement
from packaging.version import Version

import torchbay
from tests.support.processes import ROOT, python
from torchbay.accelerators.table import BUILT_IN
from torchbay.core.signatures import signature_of

PUBLIC = [
    "torchbay",
    "torchbay.protocols",
    "torchbay.strategies",
    "torchbay.testing",
    "torchbay.integrations.lightning",
]
#: Users make these. The other classes they only receive or implement.
CONSTRUCTED = {
    *("CSVLogger", "EarlyStopping", "KeepCheckpoints", "TensorBoardLogger"),
    *("Engine", "Registry", "Spec", "Trainer", "WorkerError"),
    *("DDP", "DeepSpeed", "FSDP", "LoaderHooks", "Process"),
}
HERE = Path(__file__).parent
SOURCE = Path(torchbay.__file__).parent


def shape(function):
    return re.sub(r"registry=<.*>", "registry=registry", str(signature_of(function)))


def members(name, cls, inherited):
    own = [
        base for base in cls.__mro__[: None if inherited else 1] if "torchbay" in base.__module__
    ]
    found = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    containers = {"__contains__", "__getitem__", "__iter__", "__len__"}
    for key in sorted(key for key in found if not key.startswith("_") or key in containers):
        member = getattr(cls, key, None)
        yield f"{name}.{key}{shape(member) if inspect.isroutine(member) else ''}"


def public_api():
    for module in map(importlib.import_module, PUBLIC):
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name + (shape(value) if inspect.isfunction(value) or key in CONSTRUCTED else "")
            if inspect.isclass(value):
                yield from members(name, value, inherited=True)
                if issubclass(value, Exception):
                    yield from (f"{name} is a {base.__name__}" for base in value.__bases__)
    yield from members("torchbay.registry", type(torchbay.registry), inherited=False)


def test_the_public_names_and_signatures_are_as_pinned():
    assert list(public_api()) == (HERE / "public_api.txt").read_text().splitlines()


def test_no_submodule_shares_an_exported_name():
    assert not {each.name for each in pkgutil.iter_modules([str(SOURCE)])} & set(torchbay.__all__)


def test_a_misspelt_export_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Trainr"):
        _ = torchbay.Trainr


LIGHT_WORK = """
import sys, torchbay, torchbay.pytest_plugin

@torchbay.registry.register("light")
class Light:
    def parse_devices(self, devices): return devices
    def get_parallel_devices(self, devices): return ["foo"] * devices
    def auto_device_count(self): return 3
    def is_available(self): return True

torchbay.registry.register("npu", torchbay.VendorDevice, kind="npu")
assert [torchbay.registry[name].description for name in torchbay.registry]
assert torchbay.resolve("light").parallel_devices == ["foo"] * 3
print(*sys.modules)
"""


def test_registering_and_listing_import_neither_torch_nor_an_sdk():
    heavy = {"torch", "numpy", "rich", "torch_xla", "habana_frameworks", "poptorch", "torchbay.sim"}
    assert not heavy & set(python("-c", LIGHT_WORK).stdout.split())


def test_shared_code_names_no_kind_of_device():
    named = set()
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            words = [getattr(node, field, None) for field in ("attr", "id", "value")]
            if any(isinstance(each, str) and each in BUILT_IN and each != "cpu" for each in words):
                named.add(path.relative_to(SOURCE).as_posix())
    backends = ("accelerators/", "integrations/xla/", "sim/")
    assert not {each for each in named if not each.startswith(backends)}


def test_ci_installs_each_lower_bound():
    def versions(lines, operator):
        found = map(Requirement, filter(None, lines))
        pairs = ((each.name, limit) for each in found for limit in each.specifier)
        return {(name, Version(each.version)) for name, each in pairs if each.operator == operator}

    project = tomlkit.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    tox = configparser.ConfigParser()
    tox.read(ROOT / "tox.ini")
    pins = (tox["pins"]["lowest"] + tox["pins"]["lowest_frameworks"]).splitlines()
    # The xla extra holds torch to that release.
    installed = versions(pins, "==") | {("torch", Version("2.9"))}
    assert versions([*project["dependencies"], *extras], ">=") == installed


if __name__ == "__main__":  # After an addition: python -m tests.test_package > tests/public_api.txt
    print(*public_api(), sep="\n")
