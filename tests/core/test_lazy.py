"""Lazy entries and installed plugins, in an application's own registry."""

import pickle
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.core.test_registry import Codec, Other, Plain
from torchbay import ContractError, MisconfigurationException, Registry

GROUP = "notes.codecs"
SOURCE = """
from torchbay import Spec

class Zip:
    def __init__(self, level=1): self.level = level
    def encode(self, text): return b""

BEST = Spec.of(Zip, 9)
"""
DECORATED = SOURCE + "import notes\nnotes.codecs.register('zip', description='Own', level=5)(Zip)"


@pytest.fixture
def install(tmp_path, monkeypatch):
    names = []

    def install(name, source=SOURCE, entries=""):
        names.append(name)
        site = tmp_path / name
        info = site / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (site / f"{name}.py").write_text(source)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\nSummary: By {name}\n")
        (info / "entry_points.txt").write_text(f"[{GROUP}]\n{entries}\n")
        monkeypatch.syspath_prepend(site)

    yield install
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def codecs(monkeypatch):
    registry = Registry(Codec, entry_points=GROUP)
    monkeypatch.setitem(sys.modules, "notes", types.SimpleNamespace(codecs=registry))
    return registry


def test_nothing_is_imported_before_first_use(codecs, install):
    install("zipper", entries="best = zipper:BEST")
    codecs.add_lazy("zip", "zipper:Zip", description="Small")
    assert [(name, each.origin, each.description) for name, each in codecs.items()] == [
        ("zip", "zipper:Zip", "Small"),
        ("best", "zipper 1.0", "By zipper"),
    ]
    clone = pickle.loads(pickle.dumps(codecs))
    assert "zipper" not in sys.modules
    assert [clone.get("best").level, codecs.create("zip", level=2).level] == [9, 2]


def test_what_a_lazy_factory_needs_is_given_later(codecs, install):
    install("zipper", SOURCE.replace("level=1", "level"), "plugin = zipper:Zip")
    codecs.add_lazy("lazy", "zipper:Zip")
    for name in ("lazy", "plugin"):
        assert codecs.create(name, level=2).level == 2
        with pytest.raises(ContractError, match=r"REQUIRED init param.*'level'"):
            codecs.get(name)


@pytest.mark.parametrize(
    ("path", "error", "said"),
    [
        ("nowhere:Zip", MisconfigurationException, "'x' failed to import nowhere:Zip.*No module"),
        ("zipper:Zap", MisconfigurationException, "no attribute 'Zap'"),
        ("quitter:Zip", MisconfigurationException, "SystemExit"),
        ("zipper:Spec", ContractError, "encode.* is missing"),
    ],
)
def test_a_broken_entry_fails_each_time_that_it_is_used(codecs, install, path, error, said):
    install("zipper")
    install("quitter", "raise SystemExit(3)")
    codecs.add_lazy("x", path)
    for _ in range(2):
        with pytest.raises(error, match=said):
            codecs.get("x", None)


@pytest.mark.parametrize("path", ["zipper.Zip", "zipper:", ":Zip", "a b:Zip", "a:b:c", Plain, None])
def test_a_bad_path_is_refused_at_once(codecs, path):
    with pytest.raises(MisconfigurationException, match="not an import path"):
        codecs.add_lazy("x", path)


def test_a_lazy_name_is_taken_even_for_its_own_package(codecs):
    codecs.add_lazy("x", f"{Plain.__module__}:Plain")
    with pytest.raises(MisconfigurationException, match=r"belongs to .*:Plain"):
        codecs.register("x", Other)


@pytest.mark.parametrize("declared_by", ["add_lazy", "entry point"])
@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_target_may_also_use_the_decorator(codecs, install, declared_by, is_imported_first):
    install("zipper", DECORATED, "zip = zipper:Zip" if declared_by == "entry point" else "")
    if declared_by == "add_lazy":
        codecs.add_lazy("zip", "zipper:Zip")
    if is_imported_first:
        __import__("zipper")
    assert [codecs.get("zip").level for _ in range(2)] == [5, 5]
    assert codecs["zip"].description == "Own"
    assert codecs["zip"].origin == ("zipper:Zip" if declared_by == "add_lazy" else "zipper 1.0")


def test_the_applications_names_win_and_no_message_names_torchbay(codecs, install):
    install("one", entries="own = one:Zip\nlazy = one:Zip\nshared = one:Zip\nchosen = one:Zip")
    install("two", "1 / 0", "shared = two:Zip\nbroken = two:Zip\nbad name = two:Zip")
    codecs.register("own", Plain)
    codecs.add_lazy("lazy", "notes:Lazy", origin="built-in")
    codecs.register("chosen", Plain, override=True)
    with pytest.warns(UserWarning, match="is ignored") as caught:
        assert list(codecs) == ["own", "lazy", "chosen", "broken", "shared"]
    said = [str(each.message) for each in caught]
    for name in ("broken", "shared"):
        with pytest.raises(MisconfigurationException) as error:
            codecs.get(name)
        said.append(str(error.value))
    wanted = [
        "'bad name' cannot be a name",
        "'lazy' of one 1.0 is ignored: that name is taken (its origin: built-in)",
        f"'own' of one 1.0 is ignored: that name is taken (its origin: {Plain.__module__}.Plain)",
        "two 1.0 failed to import two:Zip: ZeroDivisionError",
        "declared by one 1.0 and two 1.0",
    ]
    assert all(part in whole for part, whole in zip(wanted, said, strict=True)), said
    assert "torchbay" not in " ".join(said)
    assert type(codecs.get("own")) is Plain


def test_a_listed_plugin_keeps_its_name_until_it_is_overridden(codecs, install):
    install("one", entries="zip = one:Zip")
    with codecs.isolated():
        codecs.remove("zip")
    with pytest.raises(MisconfigurationException, match=r"belongs to one 1\.0"):
        codecs.register("zip", Plain)
    codecs.register("zip", Plain, override=True)
    assert type(codecs.get("zip")) is Plain


def test_a_warning_that_is_an_error_loses_no_plugin(codecs, install):
    install("one", entries="a = one:Zip\nz = one:Zip")
    codecs.register("a", Plain)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="'a' of one"):
            len(codecs)
        assert list(codecs) == ["a", "z"]


HALFWAY = (
    DECORATED
    + """
import helper
notes.codecs.register("fast", Zip, level=2)
notes.codecs.register("kept", Zip, override=True)
notes.codecs.remove("gone")
notes.others.register("zip", Zip)
notes.load_driver()
"""
)


@pytest.fixture
def notes(codecs, install):
    """An application with a plugin that changes two registries and then loads its driver."""
    install("helper", SOURCE + "import notes\nnotes.codecs.register('helped', Zip)")
    install("zipper", HALFWAY)
    codecs.add_lazy("zip", "zipper:Zip")
    for name in ("kept", "gone"):
        codecs.register(name, Plain)
    sys.modules["notes"].others = Registry(Codec)
    return sys.modules["notes"]


def test_a_plugin_that_fails_halfway_leaves_nothing_behind(notes):
    notes.load_driver = lambda: 1 / 0
    for _ in range(2):
        with pytest.raises(MisconfigurationException, match="ZeroDivisionError"):
            notes.codecs.get("zip")
        assert list(notes.codecs) == ["zip", "kept", "helped", "gone"]
        assert type(notes.codecs.get("kept")) is Plain
        assert not list(notes.others)
    notes.load_driver = lambda: None
    assert [notes.codecs.get(name).level for name in ("zip", "fast", "helped")] == [5, 2, 1]


def test_a_class_from_an_import_that_the_program_saw_fail_is_not_used(codecs, install):
    install("zipper", DECORATED + "\n1 / 0")
    codecs.add_lazy("zip", "zipper:Zip")
    with pytest.raises(ZeroDivisionError):
        __import__("zipper")
    with pytest.raises(MisconfigurationException, match="ZeroDivisionError"):
        codecs.get("zip")


@pytest.mark.parametrize("works", [True, False])
@pytest.mark.parametrize("name", ["zip", "fast"])
def test_a_thread_waits_for_the_import_that_another_has_begun(notes, name, works):
    halfway, go_on = threading.Event(), threading.Event()

    def load_driver():
        halfway.set()
        go_on.wait(60)
        return 1 / works

    notes.load_driver = load_driver
    with ThreadPoolExecutor() as pool:
        first = pool.submit(notes.codecs.get, "zip")
        halfway.wait(60)
        second = pool.submit(notes.codecs.get, name)
        was_early = wait([second], timeout=0.1).done
        go_on.set()
    assert not was_early
    if works:
        assert type(first.result()) is type(second.result())
    else:
        assert "ZeroDivisionError" in str(first.exception())
        assert "failed to import" in str(second.exception())
        assert "cannot be registered" not in str(second.exception())
        assert "fast" not in notes.codecs


@pytest.mark.parametrize(("entries", "names"), [("new = my_kit:Zip", ["new"]), ("", [])])
def test_of_a_package_that_is_on_the_path_twice_the_first_counts(
    codecs, install, tmp_path, monkeypatch, entries, names
):
    install("my_kit", entries="new = my_kit:Zip\nold = my_kit:Zip")
    info = tmp_path / "checkout" / "My_Kit.egg-info"
    info.mkdir(parents=True)
    (info / "PKG-INFO").write_text("Name: My-Kit\nVersion: 2.0\n")
    (info / "entry_points.txt").write_text(entries and f"[{GROUP}]\n{entries}\n")
    monkeypatch.syspath_prepend(info.parent)
    assert {name: each.origin for name, each in codecs.items()} == dict.fromkeys(
        names, "My-Kit 2.0"
    )


@pytest.mark.parametrize("group", ["", "a b", ["a"], True])
def test_a_bad_group_is_refused(group):
    with pytest.raises(MisconfigurationException, match="entry-point group"):
        Registry(Codec, entry_points=group)
