"""A log that somebody has opened and saved between a checkpoint and its resume."""

import csv
import re

import pytest

from tests.support.training import fit, loader, net
from tests.trainer.test_recipes import on
from torchbay import CSVLogger

#: Two epochs of an earlier fit, and then three of the resumed one.
STEPS = [1, 2, 1, 2, 3]


def resumed(folder, edit):
    """The rows after a fit of four epochs was rolled back to its first, and went on to three."""
    path, saved = folder / "log.csv", folder / "saved.pt"
    saver = on(epoch_end=lambda event: event.epoch or event.save_checkpoint(saved))
    fit(net(), loader(4, 4), max_epochs=2, callbacks=[CSVLogger(path)])
    fit(net(), loader(4, 4), max_epochs=4, callbacks=[CSVLogger(path), saver])
    path.write_text("\n".join(edit(path.read_text().splitlines())))
    fit(net(), loader(4, 4), max_epochs=3, callbacks=[CSVLogger(path)], resume=saved)
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def each_line(change):
    return lambda lines: map(change, lines)


@pytest.mark.parametrize(
    "edit",
    [
        each_line(lambda line: re.sub(r"^(\d),(\d)", r"\1.0,\2.0", line)),
        each_line(lambda line: ",".join(line.split(",")[::-1])),
        each_line(lambda line: line.replace(",", ", ")),
        each_line(lambda line: f"{line},,\n   "),
        lambda lines: [lines[0], "a note", *lines[1:5], "another", *lines[5:], "mean,,0.5"],
    ],
)
def test_rolled_back_rows_are_still_found(tmp_path, edit):
    assert [float(row["step"]) for row in resumed(tmp_path, edit) if row["step"]] == STEPS


@pytest.mark.parametrize(
    "edit", [lambda lines: [lines[0], *lines[:0:-1]], lambda lines: [lines[0], *lines[2:]]]
)
def test_moved_rows_are_all_kept_with_a_warning(tmp_path, edit):
    with pytest.warns(UserWarning, match="moved or deleted.*after 1 may appear twice"):
        assert len(resumed(tmp_path, edit)) >= 7


@pytest.mark.parametrize(
    "edit",
    [
        each_line(lambda line: f"{line},note,note"),
        each_line(lambda line: line.replace(",", ";")),
        lambda lines: ["a note above the header", *lines],
        lambda lines: [*lines[:2], '"an open quote', *lines[2:]],
    ],
)
def test_a_log_that_can_no_longer_be_read_is_set_aside(tmp_path, edit):
    edited = []
    with pytest.warns(UserWarning, match=r"It is now log-edited-1\.csv"):
        rows = resumed(tmp_path, lambda lines: edited.extend(edit(lines)) or edited)
    assert [int(row["step"]) for row in rows] == [1, 2, 3]
    assert (tmp_path / "log-edited-1.csv").read_text() == "\n".join(edited)


def test_a_log_that_cannot_be_written_for_a_while_costs_no_checkpoint_and_no_row(tmp_path):
    folder = tmp_path / "logs"
    block = on(step_end=lambda event: folder.touch() if event.step == 1 else folder.unlink())
    callbacks = [block, CSVLogger(folder / "log.csv")]
    with pytest.warns(UserWarning, match="cannot be written now"):
        fit(net(), loader(4, 4), max_epochs=2, checkpoint_dir=tmp_path, callbacks=callbacks)
    assert len((folder / "log.csv").read_text().splitlines()) == 3
