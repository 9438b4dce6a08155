"""The Python examples of a page make one script, which has to run."""

import re

import pytest

from tests.support.processes import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def runnable(page):
    """The frameworks' page is run beside their own tests, where they are installed."""
    return blocks(page, "python") and page.name != "frameworks.md"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(each, id=each.name, marks=() if each is PAGES[0] else pytest.mark.slow)
        for each in filter(runnable, PAGES)
    ],
)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    result = python(script, cwd=tmp_path, check=False)
    assert result.returncode == 0, result.stderr


def test_the_guide_shows_the_example_plugin_as_it_is():
    shown = blocks(ROOT / "docs/backends.md", "(?:python|toml)")
    package = "src/acme_torchbay"
    files = [
        f"{package}/__init__.py",
        "pyproject.toml",
        f"{package}/driver.py",
        "tests/test_acme.py",
    ]
    assert shown == [(ROOT / "docs/examples/acme-plugin" / name).read_text() for name in files]


def test_ci_runs_the_readmes_test_command():
    (command,) = [each for each in blocks(ROOT / "README.md", "sh") if "tox" in each]
    assert command in (ROOT / ".ci/run").read_text()


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]*\.md)", PAGES[0].read_text("utf-8"))
    assert {ROOT / each for each in linked} == set(PAGES[1:]) - {ROOT / "docs/index.md"}
