import json
import shutil

import pytest

from tests.trainer.first_release import FOLDER, LOADERS, fit


@pytest.mark.parametrize("stops", [[], [9]], ids=["at once", "with another stop"])
@pytest.mark.parametrize("kind", LOADERS)
def test_its_checkpoints_resume_as_they_did(tmp_path, kind, stops):
    shutil.copy(FOLDER / f"{kind}.pt", tmp_path / "last.pt")
    seen = [each for stop in stops for each in fit(kind, tmp_path, max_steps=stop)["seen"]]
    found, wanted = (
        fit(kind, tmp_path, max_epochs=2),
        json.loads((FOLDER / "resumed.json").read_text())[kind],
    )
    assert seen + found["seen"] == wanted["seen"]
    assert found["weights"] == pytest.approx(wanted["weights"], abs=1e-6)
    assert found["history"] == [pytest.approx(row, abs=1e-6) for row in wanted["history"]]
    assert found["best"] == pytest.approx(wanted["best"], abs=1e-6)
