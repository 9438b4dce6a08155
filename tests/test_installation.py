"""Real installs by pip, used from outside the checkout. Dependencies come from this environment."""

import json
import shutil
import subprocess

import pytest

from tests.docs.test_pages import blocks
from tests.mypy.checkers import mypy, project
from tests.support.processes import ROOT, python

OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def install(what, folder):
    python("-m", "pip", "install", *OFFLINE, "--target", folder, what)
    return {"cwd": folder.parent, "PYTHONPATH": str(folder)}


def wheel(source):
    python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


TWO_COMMANDS = """
from torchbay.cli import main
assert main(["demo", "--accelerator", "sim"]) == 0
assert main(["check", "sim", "--only", "protocol", "--html", "report.html"]) == 0
"""


def pytest_on_the_guide(folder, **there):
    """The manual's test, which finds its fixture through the installed entry point."""
    (folder / "test_guide.py").write_text(blocks(ROOT / "docs/simulated-device.md", "python")[0])
    return python("-m", "pytest", "test_guide.py", check=False, **there).stdout


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_install_works_outside_the_checkout(tmp_path, package):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    there = install(package(source), site)

    found = python("-c", "import torchbay; print(*torchbay.__path__)", **there).stdout.strip()
    assert found == str(site / "torchbay")
    assert (site / "torchbay/py.typed").exists()
    assert (site / "torchbay/testing/report/page.css").exists()
    # The two installs differ only in how the files arrive, so they share the work.
    if package is wheel:
        assert "on the same device" in pytest_on_the_guide(tmp_path, **there)
        return
    (tmp_path / "script.py").write_text(TWO_COMMANDS)
    run = ["run", "sim", "--json", "script.py"]
    finished = python(site / "bin/torchbay", *run, **there)
    assert json.loads(finished.stdout)["devices"] == ["sim:0"]
    assert float(finished.stderr.split("accuracy: ")[1].split()[0]) >= 0.95
    assert "sim conforms" in (tmp_path / "report.html").read_text("utf-8")


@pytest.fixture
def plugin(tmp_path):
    return shutil.copytree(ROOT / "docs/examples/acme-plugin", tmp_path / "plugin")


def test_the_example_plugin_lists_without_an_import_and_conforms(plugin, tmp_path):
    there = install(plugin, tmp_path / "site")
    listing = "import sys, torchbay; print(torchbay.registry['acme'].origin, *sys.modules)"
    name, version, *modules = python("-c", listing, **there).stdout.split()
    assert (name, version) == ("acme-torchbay", "1.0")
    assert not {"acme_torchbay", "torch"} & set(modules)
    some = ["-k", "protocol or hook_order or forward"]
    assert " passed" in python("-m", "pytest", plugin / "tests", *some, **there).stdout


@pytest.mark.slow
def test_torch_loads_the_example_plugin_whatever_is_imported_first(plugin, tmp_path):
    there = install(plugin, tmp_path / "site")
    use = "import torch; print(torch.ops.acme.driver_version())"
    resolve = "import torchbay; torchbay.resolve('acme')"
    for first in ("pass", resolve, "import acme_torchbay", "import acme_torchbay.driver"):
        assert python("-c", f"{first}; {use}; {resolve}", **there).stdout == "1\n"


ONE_MODULE = """
import torch
from torchbay import Spec
from torchbay.accelerators.vendor import VendorDevice

SPEC = Spec.of(VendorDevice, "sim")

def load():
    import tests.support.sim
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["torch", "torchbay"])
def test_both_entry_points_may_name_one_module(tmp_path, first):
    (tmp_path / "chip.py").write_text(ONE_MODULE)
    metadata = tmp_path / "chip-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: chip\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[torchbay.accelerators]\nchip = chip:SPEC\n[torch.backends]\nchip = chip:load\n"
    )
    program = (
        f"import {first}, torchbay; device = torchbay.resolve('chip').parallel_devices[1]; "
        "import torch; print(torch.ones(1, device=device).device)"
    )
    assert python("-c", program, cwd=tmp_path).stdout == "sim:1\n"


def test_mypy_checks_the_example_plugin(plugin, tmp_path):
    project(tmp_path)
    source = plugin / "src/acme_torchbay/__init__.py"
    assert mypy(tmp_path, source) == {}
    source.write_text(source.read_text().replace("unavailable_reason", "unavailable_reson"))
    (message,) = mypy(tmp_path, source).values()
    assert 'did you mean "unavailable_reason"' in message
