import importlib.util
import os
import sys
from pathlib import Path

# torch_xla's TPU helpers call a cloud metadata server unless both are set.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")

# `pytest -m hardware` needs only the source tree and pytest. tox tests the installed wheel.
if not importlib.util.find_spec("torchbay"):
    sys.path.insert(0, source := str(Path(__file__).parents[1] / "src"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [source, os.getenv("PYTHONPATH")]))

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """Other tests import packages that a hardware run does without."""
    if config.option.markexpr == "hardware" and "hardware" not in collection_path.parts[-2:]:
        return collection_path.name != "tests"
    return None
