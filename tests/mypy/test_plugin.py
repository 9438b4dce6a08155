import os
import time

import pytest

from tests.mypy.checkers import expected, mypy, project
from tests.support.processes import python


def assert_reports(found, wanted):
    assert sorted(found) == sorted(wanted), found
    assert {place: found[place] for place in wanted if wanted[place] not in found[place]} == {}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("with_plugin")


def test_each_mistake_is_reported_on_its_line_also_from_the_cache(folder):
    cases = project(folder)
    for _ in range(2):
        assert_reports(mypy(folder, *cases), expected("EDMP"))


def test_without_the_plugin_the_contract_and_the_direct_form_are_still_checked(tmp_path):
    assert_reports(mypy(tmp_path, *project(tmp_path, plugin=False)), expected("EDMF"))


def test_a_plain_dict_of_init_params_is_accepted(folder):
    project(folder)
    (folder / "splat.py").write_text(
        "from good import Base\nfrom torchbay import registry\n"
        "params = {'a': 1}\n"
        "@registry.register('x', **params)\n"
        "class Chip(Base):\n"
        "    def __init__(self, a: int) -> None: ...\n"
        "registry.register('y', Chip, **params)\n"
    )
    assert mypy(folder, "splat.py") == {}


GOOD_BASE = """from good import Base
class Parent(Base):
    def __init__(self, a: int) -> None: ...
"""
EDITS = [
    (GOOD_BASE, None),
    (GOOD_BASE.replace("a: int", "a: str"), 'expected "str"'),
    (GOOD_BASE + "    def teardown(self, extra: int) -> None: ...\n", "SupportsTeardown"),
    (GOOD_BASE + "    def tear_down(self) -> None: ...\n", 'did you mean "teardown"'),
    (GOOD_BASE, None),
]


@pytest.mark.parametrize("mode", ["incremental", "daemon"])
def test_an_edit_to_a_base_class_in_another_file_is_noticed(folder, mode):
    project(folder)
    (folder / "middle.py").write_text("from parent import Parent\nclass Middle(Parent): ...\n")
    (folder / "user.py").write_text(
        "from middle import Middle\nfrom torchbay import registry\n"
        "@registry.register('x', a=1)\nclass Chip(Middle): ...\n"
    )
    arguments, module = (["run", "--"], "mypy.dmypy") if mode == "daemon" else ([], "mypy")
    try:
        for number, (source, said) in enumerate(EDITS):
            (folder / "parent.py").write_text(source)
            os.utime(folder / "parent.py", (time.time() + number,) * 2)
            found = mypy(folder, *arguments, "user.py", module=module)
            assert_reports(found, {("user.py", 3): said} if said else {})
    finally:
        if mode == "daemon":
            python("-m", "mypy.dmypy", "kill", cwd=folder)


def test_each_missing_method_is_named(folder):
    project(folder)
    (folder / "sparse.py").write_text(
        "from torchbay import Spec, registry\n"
        "class Sparse:\n    def is_available(self) -> bool: return True\n"
        "registry.register('x', Sparse)\n"
        "registry.register('x')(Sparse)\n"
        "registry.add('x', Spec.of(Sparse))\n"
    )
    said = "auto_device_count, get_parallel_devices, parse_devices"
    assert_reports(mypy(folder, "sparse.py"), {("sparse.py", line): said for line in (4, 5, 6)})


FACTORY = "from good import Zip\nclass Own(Zip):\n    def __init__(self, a: int) -> None: ...\n"
HOME = (
    "from factory import Own\nfrom good import Codec\nfrom torchbay import REQUIRED, Registry\n"
    "codecs = Registry(Codec)\n"
)
REGISTERED = HOME + "codecs.register('own', Own, a=1)\n"
STEPS = [
    ("home.py", HOME, {}),
    ("home.py", REGISTERED, {2: 'expected "int"'}),
    ("factory.py", FACTORY.replace("a: int", "a: int | str"), {}),
    ("home.py", REGISTERED.replace("a=1", "a=REQUIRED"), {4: 'Missing named argument "a"'}),
    ("home.py", HOME, {}),
]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["incremental", "daemon"])
def test_create_follows_edits_to_a_registration_in_another_module(folder, mode):
    project(folder)
    (folder / "factory.py").write_text(FACTORY)
    (folder / "facade.py").write_text("from home import codecs as codecs\n")
    caller = (
        "from facade import codecs\ncodecs.create('own', a='1')\n"
        "def later() -> None:\n    codecs.create('own')\n"
    )
    (folder / "caller.py").write_text(caller)
    arguments, module = (["run", "--"], "mypy.dmypy") if mode == "daemon" else ([], "mypy")
    try:
        for number, (name, source, said) in enumerate(STEPS):
            # First the edit alone, then the caller alone, with the registration from the cache.
            for file, text in [(name, source), ("caller.py", caller + "#" * (number + 1))]:
                (folder / file).write_text(text)
                os.utime(folder / file, (time.time() + 2 * number,) * 2)
                found = mypy(folder, *arguments, "caller.py", module=module)
                assert_reports(found, {("caller.py", line): each for line, each in said.items()})
    finally:
        if mode == "daemon":
            python("-m", "mypy.dmypy", "kill", cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("del mypy.subtypes.get_member_flags", "None of its checks are made"),
        ("mypy.subtypes.find_member = lambda: None", "This call is not fully checked"),
    ],
)
def test_a_mypy_with_other_internals_is_named_and_does_not_crash(tmp_path, change, said):
    project(tmp_path)
    (tmp_path / "changed.py").write_text(
        "import mypy.subtypes\nbefore = dict(vars(mypy.subtypes))\n"
        f"{change}\nimport torchbay.mypy\n"
        "def plugin(version):\n"
        "    found = torchbay.mypy.plugin(version)\n"
        "    vars(mypy.subtypes).update(before)\n"
        "    return found\n"
    )
    config = tmp_path / "mypy.ini"
    config.write_text(config.read_text().replace("torchbay.mypy", "changed.py"))
    result = python("-m", "mypy", "good.py", cwd=tmp_path)
    shown = result.stdout + result.stderr
    assert "does not support the internals of mypy" in shown
    assert said in shown
