"""``torchbay run``."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial

import attrs
import psutil
import pytest

from tests.docs.test_pages import blocks
from tests.sim import needs_the_device
from tests.support.processes import ROOT, is_gone, started, wait_until
from tests.testing.forks import in_forks
from torchbay.cli import main

TRAINING = """\
import sys, torch
device = torch.accelerator.current_accelerator()
weight = torch.linspace(-3, 3, 9).to(device).requires_grad_()
optimizer = torch.optim.SGD([weight], lr=0.1)
while True:
    hidden = torch.nn.functional.gelu(weight)
    torch.nn.functional.silu(hidden).sum().backward()
    optimizer.step()
    print("stepped")
"""
FILES = {
    "train.py": TRAINING,
    "tool/__init__.py": "",
    "tool/beside.py": "",
    "tool/echo.py": "import sys, beside; print(__name__, sys.argv[1:]); sys.exit(7)",
    "tool/__main__.py": "import sys; print(__name__, sys.argv[1:])",
    "raises.py": "import torchbay\ntorchbay.resolve('nowhere')",
    "says.py": "raise SystemExit('no data')",
    "host.py": "import torch; torch.ones(2) + 1",
    "fit.py": """
from tests.support.training import loader, net, sgd, step
from torchbay import Trainer
trainer = Trainer(max_epochs=100)
print(*trainer.parallel_devices)
trainer.fit(net(), loader(8, 4), step=step, optimizer=sgd)
""",
    "wraps.py": """
import torch
class Outer(torch.optim.SGD):
    def step(self):
        inner.step()
        print("stepped")
inner, outer = (kind([torch.ones(1)]) for kind in (torch.optim.SGD, Outer))
while True:
    outer.step()
""",
    "chip.py": """
from tests.support.backends import Host, registry
@registry.register("chip")
class Chip(Host):
    def __init__(self, cores: int = 1): self.cores = cores
    def setup_environment(self, device): print("set up")
    def teardown(self): print("torn down")
""",
    "asks.py": """
import torchbay
print(*((x.name, x.accelerator.cores) for x in map(torchbay.resolve, ["auto", "chip"])))
print(torchbay.resolve("cpu").name)
""",
    "waits.py": """
import os, pathlib, signal, sys, time
def note(what): pathlib.Path(f"{what}-{os.environ['RANK']}").touch()
signal.signal(signal.SIGUSR1, lambda *_: note("warned"))
signal.signal(signal.SIGTERM, lambda *_: (note("ended"), sys.exit()))
note("ready")
time.sleep(300)
""",
    "ranks.py": """
import os, sys, time, torch
if sys.argv[1:]:
    sys.exit(5) if os.environ["RANK"] == "1" else time.sleep(300)
values = torch.linspace(-3, 3, 9).to("sim")
(torch.nn.functional.gelu if values.device.index else torch.neg)(values)
""",
}
FAULTY = "sim --import young_chip --compare"
ANY_TORCH = {
    "arguments": "cpu tool/echo.py --steps 'a b' --json -m --dev -- -h",
    "module": "cpu -m tool --compare",
    "no module": "cpu -m nowhere.tool",
    "raises": "cpu raises.py",
    "says": "cpu says.py",
    "wraps": "cpu --steps 3 wraps.py",
    "params": "chip --import chip --param cores=3 asks.py",
}
ON_SIM = {
    "clean": "sim --compare --steps 3 --json train.py",
    "faulty": f"{FAULTY} --steps 2 train.py",
    "host": "sim --compare host.py",
    "fit": "sim --devices 1, --compare --steps 3 fit.py",
}


@attrs.frozen
class Ran:
    status: int
    out: str
    err: str


def command(folder, line):
    os.chdir(folder)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    status = main(["run", *shlex.split(line)])
    sys.stdout.flush()
    return Ran(status, (folder / "out").read_text(), (folder / "err").read_text())


def run_all(folder, lines):
    return in_forks({name: partial(command, folder, line) for name, line in lines.items()}, folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "tool").mkdir()
    for name, source in FILES.items():
        (folder / name).write_text(source)
    shutil.copy(ROOT / "docs/examples/young_chip.py", folder)
    return folder


@pytest.fixture(scope="module")
def ran(folder):
    return run_all(folder, ANY_TORCH | ON_SIM)


def test_the_script_gets_its_arguments_and_gives_its_status(ran):
    arguments = ["--steps", "a b", "--json", "-m", "--dev", "--", "-h"]
    assert ran("arguments") == Ran(7, f"__main__ {arguments}\n", "")
    assert ran("module") == Ran(0, "__main__ ['--compare']\n", "")
    assert ran("says") == Ran(1, "", "no data\n")


def test_a_scripts_error_has_its_own_traceback(ran):
    assert ran("raises").status == 1
    assert 'raises.py", line 2' in ran("raises").err.splitlines()[1]
    assert "no module 'nowhere.tool'" in ran("no module").err


def test_a_wrapped_optimizer_makes_no_further_step(ran):
    assert ran("wraps").out.count("stepped") == 3
    assert ran("wraps").status == 0


def test_auto_means_the_backend_with_its_params(ran):
    assert ran("params").out == "set up\n('chip', 3) ('chip', 3)\ncpu\ntorn down\n"


@needs_the_device
def test_a_correct_device_passes_and_only_json_is_printed(ran):
    found = json.loads(ran("clean").out)
    assert (ran("clean").status, ran("clean").err) == (0, "stepped\n" * 2)
    wanted = {"passed": True, "steps": 3, "was_stopped": True, "wrong": {}, "missing": {}}
    assert found.items() >= wanted.items()
    assert found["fallbacks"]["aten.gelu.default"][0].endswith("train.py:6")


@needs_the_device
def test_wrong_and_missing_operators_have_the_users_lines(ran):
    assert ran("faulty").status == 1
    assert "Wrong:\n  aten.gelu.default at train.py:6\n" in ran("faulty").out
    assert "Missing:\n  aten.silu.default at train.py:7\n" in ran("faulty").out


@needs_the_device
def test_a_script_that_stays_on_the_host_fails(ran):
    assert ran("host").status == 1
    assert "never used sim:0" in ran("host").out


@needs_the_device
def test_a_trainer_takes_the_commands_device_and_is_stopped(ran):
    assert ran("fit").status == 0, ran("fit")
    assert ran("fit").out.startswith("sim:1\n")
    assert "stopped after 3 optimizer step(s).\nOperators on sim:1: 0 wrong" in ran("fit").out


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("cpu nowhere.py", "no script 'nowhere.py'"),
        ("cpu --steps 0 host.py", "--steps=0"),
        ("cpu --compare host.py", "other than the CPU"),
        ("cpu --devices 0 host.py", "must be positive"),
        ("cpuu host.py", "Did you mean 'cpu'"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(folder, monkeypatch, capsys, line, said):
    monkeypatch.chdir(folder)
    assert main(["run", *line.split()]) == 1
    assert said in capsys.readouterr().err


@pytest.mark.slow
@needs_the_device
def test_copies_merge_their_findings_and_one_failure_ends_them_all(folder):
    two = "--devices 2 --json ranks.py"
    ran = run_all(folder, {"merged": f"{FAULTY} {two}", "fails": f"cpu {two} fail"})
    found = json.loads(ran("merged").out)
    assert (ran("merged").status, found["devices"]) == (1, ["sim:0", "sim:1"])
    assert list(found["wrong"]) == ["aten.gelu.default"]
    assert "aten.neg.default" in found["fallbacks"]
    assert ran("fails").status == json.loads(ran("fails").out)["script_status"] == 5


@pytest.mark.slow
def test_copies_listen_only_on_loopback_and_get_the_signals(folder):
    def both(what):
        return wait_until(lambda: len(list(folder.glob(f"{what}-*"))) == 2, 120)

    line = ["-m", "torchbay", "run", "cpu", "--devices", "2", "waits.py"]
    with started(*line, cwd=folder, stderr=subprocess.DEVNULL) as process:
        assert both("ready")
        agent = psutil.Process(process.pid)
        copies = agent.children()
        addresses = {each.laddr.ip for each in agent.net_connections() if each.status == "LISTEN"}
        assert addresses == {"127.0.0.1"}
        process.send_signal(signal.SIGUSR1)
        assert both("warned")
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
        assert both("ended")
        assert all(map(is_gone, copies))


@pytest.mark.slow
@needs_the_device
def test_gpt2_passes_on_the_clean_device_and_fails_as_the_manual_shows(tmp_path):
    pytest.importorskip("transformers")
    shutil.copy(ROOT / "tests/cli/gpt2.py", tmp_path / "train.py")
    shutil.copy(ROOT / "docs/examples/young_chip.py", tmp_path)
    page = ROOT / "docs/run.md"
    faulty = blocks(page, "sh")[1].removeprefix("torchbay run")
    ran = run_all(tmp_path, {"clean": "sim --compare --steps 2 --json train.py", "faulty": faulty})
    assert ran("clean").status == 0, ran("clean")
    assert json.loads(ran("clean").out)["calls"] > 500
    assert ran("faulty").status == 1
    parts = [" ".join(each.split()) for each in blocks(page, "text")[0].split("...")]
    shown = " ".join(ran("faulty").out.split())
    assert re.search(".*".join(map(re.escape, parts)), shown), ran("faulty")
