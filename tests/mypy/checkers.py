"""Running the real type checkers on cases whose comments say what must be reported.

``# E: text`` is an error from any checker, ``# D:`` one too but in other words without the plugin,
``# M:`` one from mypy, ``# P:`` one that needs the plugin, ``# R:`` one from pyright, and ``# N:``
a mistake that none can see. The text is part of mypy's message. ``# F:`` is right, but only the
plugin accepts it, and ``# O:`` is right, but pyright refuses it. Every other line must be accepted.
``## Row: kind`` starts a kind of mistake, and names the row of the manual's table that counts it.
"""

import collections
import importlib.metadata
import importlib.util
import json
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import python

CASES = Path(__file__).with_name("cases")

# Only these packages are in sight, because reading torch would add a minute to each run.
_PACKAGES = ("torchbay", "attr", "attrs")
_CONFIG = """
[mypy]
strict = True
plugins = {plugins}
no_site_packages = True
mypy_path = packages
[mypy-torch.*]
ignore_missing_imports = True
[mypy-torchbay.*,attr.*,attrs.*]
ignore_errors = True
"""
_CONFIG_WITH_TORCH = (
    "[mypy]\nstrict = True\nplugins = {plugins}\n[mypy-torchbay.*]\nignore_errors = True"
)


class MarkedLine(NamedTuple):
    place: tuple[str, int]
    #: Some checkers put an error about a class decorator on the line of the class.
    place_of_class: tuple[str, int]
    mark: str
    text: str
    heading: str


def _cases(torch):
    return sorted(CASES.rglob("*.txt") if torch else CASES.glob("*.txt"))


def project(folder, *, plugin=True, torch=False):
    """Fill a folder with the cases and a configuration, and return the cases' names."""
    config = _CONFIG_WITH_TORCH if torch else _CONFIG
    (folder / "mypy.ini").write_text(config.format(plugins="torchbay.mypy" if plugin else ""))
    for name in () if torch else _PACKAGES:
        source = Path(importlib.util.find_spec(name).origin).parent
        shutil.copytree(source, folder / "packages" / name, dirs_exist_ok=True)
    for case in _cases(torch):
        shutil.copy(case, folder / f"{case.stem}.py")
    return [f"{case.stem}.py" for case in _cases(torch)]


def marked_lines(*, torch=False):
    for case in _cases(torch):
        name, heading = f"{case.stem}.py", ""
        for number, line in enumerate(case.read_text().splitlines(), start=1):
            heading = line[3:].partition(": ")[0] if line.startswith("## ") else heading
            if match := re.search(r"# ([EDMPRNFO]): (.*)", line):
                below = name, number + line.startswith("@")
                yield MarkedLine((name, number), below, match[1], match[2], heading)


def expected(marks, *, torch=False):
    is_old = "M" in marks and importlib.metadata.version("mypy").startswith("1.15.")
    # Without the plugin, which "P" stands for, these have other messages.
    any_text = "" if "P" in marks else "DF"
    at_class = f"E{any_text}" if is_old else ""
    return {
        line.place_of_class if line.mark in at_class else line.place: (
            "" if line.mark in any_text else line.text
        )
        for line in marked_lines(torch=torch)
        if line.mark in marks
    }


def mypy(folder, *arguments, module="mypy"):
    """The messages for each line that has an error."""
    result = python("-m", module, *arguments, cwd=folder, check=False)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    assert "internals of mypy" not in result.stdout + result.stderr
    messages, errors = collections.defaultdict(str), set()
    for name, line, kind, text in re.findall(r"^(\S+):(\d+): (\w+): (.*)", result.stdout, re.M):
        messages[name, int(line)] += f"{text}\n"
        errors |= {(name, int(line))} if kind == "error" else set()
    return {place: messages[place] for place in sorted(errors)}


def pyright(folder, *cases):
    # `--outputjson` also keeps the wrapper from asking for a newer release.
    arguments = ["--outputjson", "--pythonpath", sys.executable, *cases]
    result = python("-m", "pyright", *arguments, cwd=folder, check=False)
    return {
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1): each["message"]
        for each in json.loads(result.stdout)["generalDiagnostics"]
        if each["severity"] == "error"
    }


def ty(folder, *cases):
    options = ["--python", sys.executable, "--output-format", "concise"]
    # It does not run the .pth files through which one environment can extend another.
    sites = [each for each in sys.path if each.endswith("site-packages")]
    options += [f"--extra-search-path={each}" for each in sites if not each.startswith(sys.prefix)]
    return _errors("ty", folder, [*options, *cases], r"^(\S+):(\d+):\d+: error(.*)")


def pyrefly(folder, *cases):
    # With no configuration of its own it would take mypy's, or report very little.
    (folder / "pyrefly.toml").write_text("")
    options = ["--python-interpreter-path", sys.executable, "--output-format", "min-text"]
    return _errors("pyrefly", folder, [*options, *cases], r"^ERROR (\S+?):(\d+):(.*)")


def _errors(checker, folder, arguments, pattern):
    result = python("-m", checker, "check", *arguments, cwd=folder, check=False)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    return {
        (name, int(line)): text for name, line, text in re.findall(pattern, result.stdout, re.M)
    }
