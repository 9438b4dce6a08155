"""The distributed backend ``host`` by name. The table of traits covers ``ddp`` and the kit."""

import pytest

from tests.support.backends import Host
from tests.support.training import assert_same, fit, loader, net, plain_loop


class Staged(Host):
    def distributed_backend(self):
        return "host"


@pytest.mark.slow
def test_fsdp_on_it_gives_one_devices_weights():
    found, _ = fit(net(), loader(16, 4), accelerator=Staged(), devices=2, strategy="fsdp")
    assert_same(found, plain_loop(net(), loader(16, 8)), 1e-6)
