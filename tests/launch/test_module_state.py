"""The caller's answers about its own modules, with a second import standing for the worker's."""

import importlib.util
import os
import sys
import threading
import types
from unittest import mock

import pytest

from torchbay import MisconfigurationException
from torchbay.launch import pickling
from torchbay.launch.memory import open_arena
from torchbay.launch.module_state import Answer, Answers, Question, _variables
from torchbay.launch.sources import Source, Variable
from torchbay.launch.tasks import Receiver

SETTINGS = """
import concurrent.futures, enum, functools, threading, torch

class Config:
    class Optim:
        lr = 0.1
    @property
    def name(self): return "a"
    @classmethod
    def make(cls): return cls()
    @functools.cached_property
    def once(self): return 1

class Level(enum.Enum):
    LOW = 1

def scale(x): return [each * 2 for each in x]

Config.DEFAULT, Level.LOW.weight, scale.calls = Config(), 1, 0
guarded = {"lock": threading.Lock(), "size": 1}
pool, words, weight = concurrent.futures.ThreadPoolExecutor(), {"a", "b"}, torch.ones(2)
ring = []
ring.append(ring)
"""
RANKED = """
import os, random, types
def read(name, default): return int(os.getenv(name, default))
IS_MAIN, SEED, LR = read("RANK", 0) == 0, random.random(), 0.1
"""


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Imports a source as the script would, and gives what a worker would be sent for it."""
    file = tmp_path / "lab.py"

    def imported():
        spec = importlib.util.spec_from_file_location("lab", file)
        monkeypatch.setitem(sys.modules, "lab", module := importlib.util.module_from_spec(spec))
        exec(compile(file.read_text(), str(file), "exec"), vars(module))
        return module

    def fresh(**variables):
        with mock.patch.dict(os.environ, variables):
            imported()
        return Question.about(["lab"]).digests

    def sent(source, change=lambda module: None, later=None):
        file.write_text(source)
        question = Question(["lab"], fresh(RANK="1", WORLD_SIZE="2"), "getenv" in source)
        theirs = dict(_variables("lab"))
        probed = [fresh(), *(fresh(RANK="0", WORLD_SIZE="2") for _ in range(2))]
        change(module := imported())
        with open_arena() as arena:
            answers = Answers(arena, {})
            answers.use(lambda modules: probed)
            if later:
                answers._note("lab")
                answers.is_running = True
                later(module)
            if isinstance(answer := answers.to(question), Exception):
                raise answer
            (changed,) = pickling.load(answer.payload, arena.fileno(), known=theirs)
        sent.theirs = {str(variable): value for variable, value in theirs.items()}
        return {str(variable): value for variable, value in changed.items()}

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return sent


def test_exactly_what_was_changed_is_sent(lab):
    def change(module):
        module.Config.Optim.lr, module.Level.LOW.weight, module.scale.calls = 0.3, 2, 5
        module.Config.DEFAULT.width = 8
        module.weight.requires_grad_()

    assert lab(SETTINGS) == {}
    names = ["Config.DEFAULT", "Config.Optim.lr", "Level.LOW.weight", "scale.calls", "weight"]
    assert sorted(lab(SETTINGS, change)) == [f"lab.{name}" for name in names]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda module: module.guarded.update(size=2), "changed lab.guarded, which cannot be"),
        (lambda module: setattr(module, "words", threading.Lock()), "changed lab.words"),
    ],
)
def test_a_change_that_does_not_pickle_is_refused(lab, change, said):
    with pytest.raises(MisconfigurationException, match=f"{said}.*torchrun"):
        lab(SETTINGS, change)


DRAWN = """
import attrs, dataclasses, os, threading
MISSING, LOCK = object(), threading.Lock()
state = {"lock": LOCK, "draw": os.urandom(8)}

def choose(given=MISSING, draw=os.urandom(8)): ...

@dataclasses.dataclass
class Plain:
    draw: bytes = os.urandom(8)
    tags: list = dataclasses.field(default_factory=list)

@attrs.define
class Slotted:
    draw: bytes = os.urandom(8)
"""


def test_defaults_that_differ_are_sent_and_keep_the_workers_own_objects(lab):
    changed = lab(DRAWN)
    assert changed["lab.choose.__defaults__"][0] is lab.theirs["lab.MISSING"]
    assert changed["lab.state"]["lock"] is lab.theirs["lab.LOCK"]
    name = "lab.Plain.__init__.__defaults__"
    assert changed[name][0] == sys.modules["lab"].Plain().draw
    assert changed[name][1] is lab.theirs[name][1]
    assert changed["lab.Slotted.__init__.__defaults__"] == (sys.modules["lab"].Slotted().draw,)


def test_an_enum_whose_members_differ_is_refused(lab):
    with pytest.raises(MisconfigurationException, match=r"members of lab\.Label.*Sort"):
        lab("import enum, os; Label = enum.Enum('Label', ['a' + os.urandom(8).hex()])")


def test_code_that_was_edited_after_its_import_is_refused(lab, tmp_path):
    assert lab(SETTINGS, lambda _: (tmp_path / "lab.py").write_text("# Same.\n" + SETTINGS)) == {}
    with pytest.raises(MisconfigurationException, match=r"module lab was edited.*torchrun"):
        lab(SETTINGS, lambda _: (tmp_path / "lab.py").write_text(SETTINGS.replace("* 2", "* 3")))


def test_a_late_import_gets_the_module_as_it_was_at_the_launch(lab):
    def add(module):
        module.words.add(str(len(module.words)))

    assert lab(SETTINGS, later=add) == {}
    with pytest.raises(MisconfigurationException, match=r"already changed lab\.words"):
        lab(SETTINGS, add, later=add)


def test_what_comes_from_the_rank_is_kept_or_refused(lab):
    assert sorted(lab(RANKED, lambda module: setattr(module, "LR", 1))) == ["lab.LR", "lab.SEED"]
    for line in (
        "X = read('WORLD_SIZE', 1)",
        "X = read('RANK', -1)",
        "X = os.getenv('RANK') == '0'",
    ):
        with pytest.raises(MisconfigurationException, match=r"lab\.X depends on RANK"):
            lab(RANKED + line)
    with pytest.raises(MisconfigurationException, match=r"lab\.X depends on RANK"):
        lab(RANKED + "X = {'main': IS_MAIN}", lambda module: module.X.update(lr=1))


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Imports the first of some files as a worker would, and gives the modules that it asks for."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    sources = {"odd": Source(None, [])}

    def imports(files, changed):
        def ask(question):
            asked.append((question.modules, question.has_read_rank))
            return Answer(pickling.pack("It", changed), set())

        for number, (name, text) in enumerate(files.items()):
            (file := tmp_path / f"{number}.py").write_text(text)
            sources[name] = Source(str(file), None)
        asked, finder = [], Receiver(1, types.SimpleNamespace(ask=ask), None)._finder
        finder.provider, finder.sources = "sdk_device", sources
        importlib.import_module(next(iter(files)))
        return asked

    yield imports
    for name in sources:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("line", ["X = rank()", "X = 'WORLD_SIZE' in os.environ"])
def test_a_worker_says_that_an_import_has_read_the_rank(worker, line):
    files = {
        "odd.place": f"import os\nfrom odd.ranks import rank\n{line}",
        "odd.ranks": "import os\ndef rank(): return os.getenv('RANK')",
    }
    assert worker(files, {}) == [(["odd.ranks", "odd.place"], True)]


def test_a_worker_imports_from_the_scripts_files_and_leaves_the_sdk_alone(worker):
    files = {
        "odd.place": "import sdk_device\nX = 1",
        "sdk_device": "import sdk_core",
        "sdk_core": "import os\nRANK = os.getenv('RANK')",
    }
    assert worker(files, {Variable("odd.place", ("X",)): 2}) == [(["odd.place"], False)]
    assert sys.modules["odd.place"].X == 2
