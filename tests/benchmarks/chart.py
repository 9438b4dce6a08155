"""Draw the performance page's chart from its first table."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


def worst_rows():
    """Each contender's row for the kind of loader that costs it most, on one process."""
    table = re.search(r"(?:^\|.*\n)+", PAGE.read_text("utf-8"), re.M)[0]
    header, _, *rows = (line.split("|")[3:-1] for line in table.splitlines())
    for contender, *cells in zip(
        header, *(row for row in rows if all(map(str.strip, row))), strict=True
    ):
        median, low, high = max([*map(float, re.findall(r"[\d.]+", cell))] for cell in cells)
        yield contender.strip(), median, median - low, high - median


contenders, medians, *errors = zip(*worst_rows(), strict=True)
figure = Figure(figsize=(7, 3), layout="constrained")
axes = figure.subplots()
colours = ["#2a6fbb" if name.startswith("torchbay") else "#b0b0b0" for name in contenders]
axes.bar_label(axes.barh(contenders, medians, xerr=errors, color=colours), fmt="%.2f", padding=4)
axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
axes.set_xlabel("Time over a plain PyTorch loop, on the worst kind of loader")
axes.margins(x=0.1)
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})
