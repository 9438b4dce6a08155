"""The manual's way from a faulty chip to a clean report: its commands, reports and fixes."""

import re
import shlex
import shutil

import pytest

from tests.support.processes import ROOT, python


@pytest.mark.slow
def test_the_guide_ends_with_a_clean_report(tmp_path):
    text = (ROOT / "docs/conformance.md").read_text("utf-8")
    guide = text.partition("## From a faulty chip to a clean report")[2].partition("\n## ")[0]
    chip = tmp_path / "young_chip.py"
    shutil.copy(ROOT / "docs/examples" / chip.name, chip)
    runs = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", guide, re.M | re.S):
        if language == "sh":
            runs.append(python("-m", *shlex.split(block), cwd=tmp_path, check=False))
        elif language == "text":
            shown = " ".join(runs[-1].stdout.split())
            parts = [" ".join(each.split()) for each in block.split("...")]
            assert re.search(".*".join(map(re.escape, parts)), shown), runs[-1]
        else:
            old, new = ("".join(re.findall(rf"^[{sign} ](.*\n)", block, re.M)) for sign in "-+")
            assert old in chip.read_text()
            chip.write_text(chip.read_text().replace(old, new))
    assert [each.returncode for each in runs] == [1, 0]
    assert "failure-cumsum" in (tmp_path / "report.html").read_text("utf-8")
