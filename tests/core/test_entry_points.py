"""Plugins as installed packages declare them, seen by a new interpreter."""

import json

import pytest

from tests.support.processes import python

GOOD = """
import torchbay

class Chip:
    def __init__(self, size=1): self.size = size
    def parse_devices(self, devices): return devices
    def get_parallel_devices(self, devices): return ["cpu"] * devices
    def auto_device_count(self): return self.size
    def is_available(self): return True
    def auto_priority(self): return self.size

def make(): return Chip(2)
SPEC = torchbay.Spec.of(Chip, 100)
torchbay.registry.register("decorated")(Chip)
"""
PACKAGES = {
    "good": (GOOD, "by_class = good:Chip\nby_function = good:make\nby_spec = good:SPEC\n"
             "decorated = good:Chip\nshared = good:Chip"),
    "bad": ("raise OSError('no driver')", "broken = bad:Chip\ncpu = bad:Chip\nshared = bad:Chip"),
}  # fmt: skip
PROBE = """
import json, sys, warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import torchbay
    registry = torchbay.registry
    seen = {"origins": {name: registry[name].origin for name in registry}}
    seen["imported"] = sorted({"good", "bad", "torch"} & set(sys.modules))
    for name in ("by_class", "by_function", "by_spec", "decorated", "broken", "shared"):
        try:
            seen[name] = registry.get(name).size
        except torchbay.TorchbayError as error:
            seen[name] = f"{error} <- {error.__cause__!r}"
    seen["auto"] = torchbay.resolve().name
print(json.dumps(seen | {"warnings": " ".join(str(each.message) for each in caught)}))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name, (source, entries) in PACKAGES.items():
        (folder / f"{name}.py").write_text(source)
        info = folder / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[torchbay.accelerators]\n{entries}\n")
    return folder


@pytest.fixture(scope="module")
def seen(site):
    return json.loads(python("-c", PROBE, cwd=site).stdout)


def test_names_list_without_an_import(seen):
    assert seen["origins"]["by_class"] == "good 1.0"
    assert seen["imported"] == []


def test_an_entry_is_a_class_a_function_or_a_spec(seen):
    names = ("by_class", "by_function", "by_spec", "decorated")
    assert [seen[name] for name in names] == [1, 2, 100, 1]


def test_a_broken_plugin_shows_its_error_and_harms_no_other(seen):
    assert "bad 1.0" in seen["broken"]
    assert seen["broken"].endswith("<- OSError('no driver')")
    assert seen["auto"] == "by_spec"
    assert "skips 'broken'" in seen["warnings"]


def test_a_plugin_cannot_take_a_built_in_name(seen):
    assert seen["origins"]["cpu"] == "built-in"
    assert (
        "'cpu' of bad 1.0 is ignored: that name is taken (its origin: built-in)" in seen["warnings"]
    )


def test_a_clash_names_both_packages(seen):
    assert "bad 1.0 and good 1.0" in seen["shared"]


def test_list_shows_a_broken_plugin(site):
    rows = json.loads(python("-m", "torchbay", "list", "--json", cwd=site).stdout)
    (broken,) = [row for row in rows if row["name"] == "broken"]
    assert not broken["available"]
    assert "no driver" in broken["reason"]
    assert [row["name"] for row in rows if row["auto"]] == ["by_spec"]
