import json
import sys

import pytest

from tests.support.backends import Host
from tests.support.processes import python
from torchbay import registry
from torchbay.cli import main


@pytest.fixture(autouse=True)
def isolated():
    with registry.isolated():
        yield


def test_the_demo_says_where_it_ran_and_credits_the_data(capsys):
    assert main(["demo"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("sota (an example that runs on the CPU)", "cpu", "UCI"))
    assert float(shown.split("accuracy: ")[1].split()[0]) >= 0.95


def test_the_demo_on_two_devices():
    result = python("-m", "torchbay", "demo", "--devices", "2", "--json")
    found = json.loads(result.stdout)
    assert found["accuracy"] >= 0.95
    assert (found["devices"], result.stderr) == (["cpu", "cpu"], "")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["demo", "--devices", "0"], "a count must be positive"),
        (["demo", "--accelerator", "ipu"], "not available"),
        (["demo", "--accelerator", "sotta"], "Did you mean 'sota'"),
        (["check", "cpuu"], "Did you mean 'cpu'"),
        (["check", "cpu", "--import", "nowhere"], "No module named 'nowhere'"),
        (["check", "cpu", "--html", "nowhere/report.html"], "cannot be written"),
        (["check", "cpu", "--tolerance", "nan"], "tolerance=nan"),
    ],
)
def test_an_error_is_one_message_and_a_status(capsys, monkeypatch, arguments, said):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(arguments) == 1
    shown, error = capsys.readouterr()
    assert (shown, len(error.splitlines())) == ("", 1)
    assert said in error


def test_list_as_json(capsys):
    assert main(["list", "--json"]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)}
    assert list(rows) == list(registry)
    assert rows["cpu"].items() >= {"available": True, "reason": None, "devices": 1}.items()
    assert "torch 2.0" in rows["ipu"]["reason"]
    assert sum(row["auto"] for row in rows.values()) == 1


def test_list_keeps_text_as_text(capsys):
    registry.register("[red]x", Host, description="[/bold] :smile:")
    main(["list"])
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("[red]x")
    assert last.endswith("[/bold] :smile:")


CHIP = """
from tests.support.backends import Host, registry

@registry.register("good")
class Good(Host):
    def supported_strategies(self):
        print("a chatty driver")
        return ["single"]

@registry.register("bad")
class Bad(Good):
    def get_device_stats(self, device): return {"[/x]": None}
"""


@pytest.mark.slow
def test_check_exits_by_its_verdict(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_chip.py").write_text(CHIP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["check", "good", "--import", "my_chip", "--json", "--only", "stats"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["results"][0]["status"]) == (True, "passed")
    assert main(["check", "bad", "--only", "stats", "--html", "bad.html"]) == 1
    assert "bad fails" in (tmp_path / "bad.html").read_text("utf-8")
    assert "'[/x]': None. Return a mapping" in capsys.readouterr().out
    assert main(["check", "ipu"]) == 1
    assert "ipu was not checked" in capsys.readouterr().out
