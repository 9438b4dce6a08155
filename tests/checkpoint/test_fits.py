"""Checkpoints as a Trainer writes and resumes them."""

import pathlib
import shutil
import signal

import pytest

from tests.checkpoint.helpers import both_formats, load, names_in, shards_of
from tests.checkpoint.test_checkpoints import fixture_fit
from tests.checkpoint.test_kills import die_at
from tests.support.processes import python
from tests.support.training import assert_same
from torchbay import CheckpointError, WorkerError

#: What `fixture_fit` wrote with ``max_steps=4``, which is in the middle of its second epoch.
SHARDED_VERSION_1 = pathlib.Path(__file__).with_name("sharded_version_1")


@both_formats
def test_a_version_1_folder_resumes_and_goes_on_in_either_format(tmp_path, sharded):
    path = shutil.copytree(SHARDED_VERSION_1, tmp_path / "last.pt")
    assert load(path)["trainer"]["step"] == 4
    found, history = fixture_fit(tmp_path, resume=True, sharded_checkpoints=sharded)
    wanted, wanted_history = fixture_fit(None)
    assert_same(found, wanted, 1e-5)
    assert history == [pytest.approx(row, abs=1e-5) for row in wanted_history]
    assert (names_in(tmp_path), path.is_dir()) == (["last.pt"], sharded)


class Kill:
    """Kills a rank inside the save that follows a step."""

    def __init__(self, step, rank, moment):
        self.when, self.moment = (step, rank), moment

    def on_step_end(self, event):
        if (event.step, event.worker.rank) == self.when:
            die_at(self.moment)


TWO_RANKS = {"devices": 2, "strategy": "fsdp", "sharded_checkpoints": True, "checkpoint_every": 1}
KILLING_RANK_0 = """
import pathlib, sys
from tests.checkpoint.test_fits import TWO_RANKS, Kill, fixture_fit
fixture_fit(pathlib.Path(sys.argv[1]), resume=True, callbacks=[Kill(3, 0, 12)], **TWO_RANKS)
"""


@pytest.mark.slow
def test_two_ranks_resume_after_either_is_killed_in_a_save(tmp_path):
    options = TWO_RANKS
    with pytest.raises(WorkerError, match="SIGKILL"):
        fixture_fit(tmp_path, resume=True, callbacks=[Kill(2, 1, 1)], **options)
    # Rank 0 is the script itself.
    assert python("-c", KILLING_RANK_0, tmp_path, check=False).returncode == -signal.SIGKILL
    found, _ = fixture_fit(tmp_path, resume=True, **options)
    assert_same(found, fixture_fit(None, **options | {"checkpoint_every": None})[0])

    shard = shards_of(tmp_path / "last.pt")[-1]
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    with pytest.raises(CheckpointError, match="checksum"):
        fixture_fit(tmp_path, resume=True, **options)
