"""The mypy plugin. Enable it with ``plugins = ["torchbay.mypy"]``.

It checks what annotations cannot say: init params against their factory, a factory's product
against the registry's interface, optional hooks, and the literal options of a run.
"""

import sys

from mypy.plugin import Plugin

from torchbay.mypy.guard import unsupported


def plugin(version: str) -> type[Plugin]:
    try:
        from torchbay.mypy.dispatch import TorchbayPlugin
    except ImportError as error:
        print(f"{unsupported(error)} None of its checks are made.", file=sys.stderr)
        return Plugin
    return TorchbayPlugin
