import dataclasses
import json
from typing import Literal

import pytest
import torch

from tests.support.backends import Host
from torchbay import REQUIRED, VendorDevice, registry
from torchbay.cli import main


class Chip(Host):
    """A chip for [/tests].

    It has more to say.
    """

    built = None

    def __init__(self, cards: int, mode: Literal["a", "b"] = "a", fast: "bool" = True, note=""):
        Chip.built = cards, mode, fast, note
        self.cards = cards

    def is_available(self):
        return self.cards > 0

    def teardown(self): ...


@pytest.fixture(autouse=True)
def chip(monkeypatch):
    monkeypatch.setattr(Chip, "built", None)
    with registry.isolated():
        registry.register("chip", Chip, cards=REQUIRED, mode="b")
        yield


def shown(capsys, *arguments):
    assert main(["show", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_show_describes_a_backend_without_building_it(capsys):
    details = shown(capsys, "CHIP")
    assert [tuple(each.values()) for each in details.pop("init_params")] == [
        ("cards", "int", None, "REQUIRED", True),
        ("mode", "Literal['a', 'b']", "'a'", "'b'", False),
        ("fast", "bool", "True", None, False),
        ("note", None, "''", None, False),
    ]
    assert details == {
        "name": "chip",
        "description": "A chip for [/tests].",
        "origin": f"{__name__}.Chip",
        "factory": f"{__name__}.Chip",
        "hooks": ["teardown"],
        "distributed_backend": None,
    }
    assert Chip.built is None


def test_show_as_text_with_a_param(capsys):
    assert main(["show", "chip", "--param", "cards=2", "--param", "note=[/a]=b"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["hooks:", "teardown"] in lines
    assert ["cards", "int", "2"] in lines
    assert ["note", "''", "'[/a]=b'"] in lines


def test_show_names_the_distributed_backend_where_it_knows_the_device(capsys, monkeypatch):
    registry.register("other", VendorDevice, kind="xpu")
    assert shown(capsys, "cpu")["distributed_backend"] == "gloo"
    monkeypatch.delitem(torch.distributed.Backend.default_device_backend_map, "xpu")
    assert shown(capsys, "other")["distributed_backend"] == "host"
    main(["show", "other"])
    assert "host, which stages collectives through the CPU" in capsys.readouterr().out


def test_secrets_are_hidden(capsys):
    @registry.register("cloud", account="s3cret-1", headers={"Authorization": "s3cret-2"})
    @dataclasses.dataclass
    class Cloud(Host):
        account: str = dataclasses.field(repr=False)
        headers: dict
        token: str = "s3cret-3"

    for options in ([], ["--json"], ["--param", "token=s3cret-4"], ["--param", "token:s3cret-5"]):
        main(["show", "cloud", *options])
        said = "".join(capsys.readouterr())
        assert "token" in said
        assert "s3cret" not in said
    assert shown(capsys, "cloud")["init_params"][0]["value"] == "<hidden>"


def test_every_built_in_can_be_shown(capsys):
    for name, entry in registry.items():
        if entry.origin == "built-in":
            assert shown(capsys, name)["description"] == entry.description


def test_neither_a_generated_nor_an_inherited_docstring_is_a_description(capsys):
    registry.register("child", dataclasses.dataclass(type("Child", (Chip,), {})))
    assert shown(capsys, "child")["description"] == ""


@pytest.mark.slow
def test_the_demo_builds_the_backend_with_typed_params(capsys):
    params = ["--param", "cards=2", "--param", "fast=False"]
    assert main(["demo", "--accelerator", "chip", *params, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accelerator"] == "chip"
    assert Chip.built == (2, "b", False, "")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["show", "chp"], "Did you mean 'chip'"),
        (["show", "chip", "--param", "cards"], "KEY=VALUE"),
        (["show", "chip", "--param", "cards=1", "--param", "cards=2"], "given twice"),
        (["check", "chip", "--param", "cards=2.5"], "cards: '2.5' must be a whole number"),
        (["demo", "--param", "core=2"], "Did you mean 'cores'"),
        (["demo", "--accelerator", "auto", "--param", "a=1"], "plain name"),
    ],
)
def test_a_mistake_is_explained(capsys, arguments, said):
    assert main(arguments) == 1
    assert said in capsys.readouterr().err


@pytest.mark.slow
def test_check_gets_the_params(capsys):
    def verdict(*params):
        status = main(["check", "chip", "--only", "availability", "--json", *params])
        return status, json.loads(capsys.readouterr().out)["backend"]

    assert verdict("--param", "cards=2") == (0, "chip")
    assert verdict("--param", "cards=0") == (1, "chip")
