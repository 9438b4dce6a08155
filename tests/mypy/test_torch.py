"""The plugin with torch's real types. Elsewhere they are ``Any``, which is quicker."""

import pytest

from tests.mypy.checkers import expected, mypy, project, pyright
from tests.mypy.test_plugin import assert_reports
from torchbay import MisconfigurationException
from torchbay.engine.precision import DTYPES, precision_name
from torchbay.mypy.training import PRECISIONS, SHORT_PRECISIONS


@pytest.mark.slow
def test_every_case_with_torch_in_sight(tmp_path):
    cases = project(tmp_path, torch=True)
    assert_reports(mypy(tmp_path, *cases), expected("EDMP", torch=True))
    assert pyright(tmp_path, "real.py") == {}


def test_the_plugin_knows_the_precisions_that_the_engine_takes():
    assert list(PRECISIONS) == list(DTYPES) == list(map(precision_name, SHORT_PRECISIONS))
    with pytest.raises(MisconfigurationException):
        precision_name("fp16")
