"""The caller's answers about its own modules."""

import importlib
import sys

import pytest

from torchbay.launch.memory import open_arena
from torchbay.launch.module_state import Answers, Question

SOURCE = "class Net:\n    def forward(self, x):\n        return [each * 2 for each in x]\n"


def test_code_that_was_edited_after_its_import_is_named(tmp_path, monkeypatch):
    (file := tmp_path / "edited.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "edited", importlib.import_module("edited"))
    question = Question.about(["edited"], {})
    with open_arena() as arena:
        file.write_text("# A comment changes nothing.\n" + SOURCE)
        Answers(arena, {}).to(question)
        file.write_text(SOURCE.replace("2", "3"))
        with pytest.warns(UserWarning, match="module edited was edited"):
            Answers(arena, {}).to(question)
