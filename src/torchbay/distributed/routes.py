"""The network interface that gloo uses.

By itself gloo offers the address of the machine's name, which on Debian and Ubuntu is 127.0.1.1.
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Sequence

import psutil

INTERFACE = "GLOO_SOCKET_IFNAME"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def names_loopback(host: str) -> bool:
    """Whether the name or address stands for loopback on every machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def resolve(host: str) -> str | None:
    """The host's address, as this machine sees it."""
    try:
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except (socket.gaierror, UnicodeError):
        return None


def choose_gloo_interface(masters: Sequence[str]) -> None:
    """Set the interface for all later groups, given rank 0's address as each rank sees it.

    The other ranks' view matters, because rank 0's own machine may resolve its name to loopback.
    """
    if os.environ.get(INTERFACE) or not masters:
        return
    remote = next((each for each in masters if not names_loopback(each)), None)
    if remote is None:
        chosen = _interface_of("127.0.0.1")
    else:
        own = resolve(socket.gethostname())
        is_usable = own is not None and not names_loopback(own) and _interface_of(own)
        chosen = None if is_usable else _interface_of(_source_address(remote))
    if chosen:
        os.environ[INTERFACE] = chosen


def _source_address(remote: str) -> str | None:
    family = socket.AF_INET6 if ":" in remote else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        # This only looks up the route. Nothing is sent.
        return None if probe.connect_ex((remote, 1)) else str(probe.getsockname()[0])


def _interface_of(address: str | None) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)
