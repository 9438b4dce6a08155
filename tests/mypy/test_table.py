import pytest

from tests.mypy.checkers import expected, marked_lines
from tests.mypy.table import findings, published, render

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return findings(tmp_path_factory.mktemp("table"))


def test_the_manual_shows_what_the_checkers_find(found):
    assert published() == render(found), "Run `python -m tests.mypy.table`."


@pytest.mark.parametrize("checker", ["ty", "pyrefly"])
def test_other_checkers_accept_all_that_is_right(found, checker):
    wrong = {place for line in marked_lines() for place in (line.place, line.place_of_class)}
    assert {place: said for place, said in found[checker].items() if place not in wrong} == {}
    assert found[checker].keys() & expected("E")
    # pyrefly checks no decorator of a class.
    direct = [line for line in marked_lines() if line.mark == "D"]
    missed = [line for line in direct if found[checker].keys().isdisjoint(line[:2])]
    assert [line for line in missed if checker == "ty" or line.place == line.place_of_class] == []
