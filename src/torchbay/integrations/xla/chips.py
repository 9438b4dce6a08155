"""Counting TPU devices from the PCI bus. torch_xla's own helpers call a metadata server."""

import os
from pathlib import Path

VISIBILITY = "TPU_VISIBLE_CHIPS"
PCI_DEVICES = Path("/sys/bus/pci/devices")

_GOOGLE = "0x1ae0"
# By PCI device id: v2 and v3, v4, v5e, v6e, 7x, and two more that torch_xla counts.
_DEVICES_PER_CHIP = {"0x0027": 2} | dict.fromkeys(
    ["0x005e", "0x0063", "0x006f", "0x0076", "0x0056", "0x0062"], 1
)


def count_tpu_devices() -> int:
    return sum(devices_per_chip())


def devices_per_chip() -> list[int]:
    models = [
        vendor.with_name("device").read_text().strip()
        for vendor in PCI_DEVICES.glob("*/vendor")
        if vendor.read_text().strip() == _GOOGLE
    ]
    chips = [_DEVICES_PER_CHIP[model] for model in models if model in _DEVICES_PER_CHIP]
    if visible := os.environ.get(VISIBILITY):
        chips = chips[: len(visible.split(","))]
    return chips
