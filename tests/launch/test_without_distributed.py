import pytest

from tests.support.processes import python

# torch decides by these functions whether it was built with torch.distributed.
SCRIPT = """
import sys

class Remover:
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed":
            for each in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                delattr(sys.modules["torch._C"], each)

sys.meta_path.insert(0, Remover())
import torch, torchbay
from tests.support.training import fit, loader, net

_, history = fit(net(), loader(8, 4), checkpoint_dir=sys.argv[1])
print(torch.distributed.is_available(), len(history))
try:
    fit(net(), loader(8, 4), devices=2)
except torchbay.MisconfigurationException as error:
    print(error)
"""


@pytest.mark.slow
def test_one_device_works_and_several_are_refused(tmp_path):
    works, refusal = python("-c", SCRIPT, tmp_path).stdout.splitlines()
    assert works == "False 1"
    assert "built without torch.distributed" in refusal
