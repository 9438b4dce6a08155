import json

import pytest

from tests.checkpoint.stored import FOLDER, copy, fit

RESUMED = {
    (index.parent.name, name): wanted
    for index in sorted(FOLDER.glob("*/resumed.json"))
    for name, wanted in json.loads(index.read_text()).items()
}


def cases():
    for release, name in RESUMED:
        if ".two" in name:
            yield pytest.param(release, name, [], marks=pytest.mark.slow)
        else:
            yield from [(release, name, []), (release, name, [10])]


@pytest.mark.parametrize(("release", "name", "stops"), list(cases()), ids=str)
def test_a_stored_checkpoint_resumes_as_it_did_in_its_release(tmp_path, release, name, stops):
    copy(FOLDER / release / f"{name}.pt", tmp_path / "last.pt")
    seen = [each for stop in stops for each in fit(name, tmp_path, max_steps=stop)["seen"]]
    found, wanted = fit(name, tmp_path, max_epochs=2), RESUMED[release, name]
    assert seen + found["seen"] == pytest.approx(wanted["seen"], abs=1e-7)
    assert found["weights"] == pytest.approx(wanted["weights"], abs=1e-6)
    assert found["history"] == [pytest.approx(row, abs=1e-6) for row in wanted["history"]]
    assert found["best"] == pytest.approx(wanted["best"], abs=1e-6)
