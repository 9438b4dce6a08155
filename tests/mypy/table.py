"""The table of docs/typing.md, made by running each checker on the cases.

``python -m tests.mypy.table`` rewrites it in the page.
"""

import json
import re
import tempfile
from pathlib import Path

from tests.mypy.checkers import marked_lines, mypy, project, pyrefly, pyright, ty
from tests.support.processes import ROOT, python

PAGE = ROOT / "docs/typing.md"
_TABLE = re.compile(r"^\| Mistakes \|.*\n(?:\|.*\n)*", re.M)


def mistakes():
    """For each heading, its mistakes: each the lines on which a checker may report it."""
    rows = {}
    for line in marked_lines():
        if line.mark in "FO":
            continue
        row = rows.setdefault(line.heading, [])
        if line.mark == "R":  # The mistake above, where other checkers than mypy report it.
            row[-1].add(line.place)
        else:
            row.append({line.place, line.place_of_class})
    return rows


def findings(folder):
    """The lines on which each checker reports an error."""
    cases = project(folder, plugin=False)
    alone = mypy(folder, *cases)
    project(folder)
    others = {each.__name__: each(folder, *cases) for each in (pyright, ty, pyrefly)}
    checkers = {"mypy with the plugin": mypy(folder, *cases), "mypy alone": alone, **others}
    return checkers | {"at run time": run_time(folder)}


def run_time(folder):
    said = python("-m", "tests.mypy.running", str(folder), cwd=ROOT).stdout
    return {tuple(place) for place in json.loads(said.splitlines()[-1])}


def render(found):
    def caught(row):
        return [sum(not lines.isdisjoint(errors) for lines in row) for errors in found.values()]

    rows = mistakes()
    everything = [lines for row in rows.values() for lines in row]
    table = [["Mistakes", "Cases", *found], ["---"] * (2 + len(found))]
    table += [[heading, len(row), *caught(row)] for heading, row in rows.items()]
    table += [["**All**", len(everything), *caught(everything)]]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in table)


def published():
    return _TABLE.search(PAGE.read_text("utf-8"))[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        new = render(findings(Path(scratch)))
    PAGE.write_text(PAGE.read_text("utf-8").replace(published(), new), "utf-8")
