"""gloo's interface, on a made-up machine."""

import os
import socket
import types

import psutil
import pytest
import torch

from torchbay import MisconfigurationException
from torchbay.distributed import groups, routes

INTERFACES = {"lo": "127.0.0.1", "eth0": "192.0.2.5", "ib0": "198.51.100.5"}


@pytest.mark.parametrize(
    ("own_name", "masters", "given", "chosen"),
    [
        ("127.0.1.1", ["192.0.2.1"], None, "eth0"),
        ("127.0.1.1", ["127.0.1.1", "192.0.2.5"], None, "eth0"),
        (None, ["192.0.2.1"], None, "eth0"),
        ("198.51.100.5", ["192.0.2.1"], None, None),
        ("198.51.100.5", ["127.0.0.1"], None, "lo"),
        ("127.0.1.1", ["192.0.2.1"], "ib0", "ib0"),
    ],
)
def test_a_name_that_is_loopback_gives_way_to_the_route(
    monkeypatch, own_name, masters, given, chosen
):
    addresses = {name: [types.SimpleNamespace(address=each)] for name, each in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(os, "environ", {routes.INTERFACE: given} if given else {})
    monkeypatch.setattr(routes, "resolve", {socket.gethostname(): own_name}.get)
    monkeypatch.setattr(routes, "_source_address", lambda remote: INTERFACES["eth0"])
    routes.choose_gloo_interface(masters)
    assert os.environ.get(routes.INTERFACE) == chosen


def test_the_route_to_loopback_is_loopback():
    assert routes._interface_of(routes._source_address("127.0.0.1")) == routes.LOOPBACK_INTERFACE


def test_a_failure_to_connect_names_the_variable(monkeypatch):
    def refuse(**options):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused")

    monkeypatch.setattr(torch.distributed, "new_group", refuse)
    with pytest.raises(MisconfigurationException, match="set GLOO_SOCKET_IFNAME"):
        groups.new_group(1, on_host=True)
