"""What ``import torch`` runs, so that every framework knows the chip without an import."""

import torch


def load() -> None:
    # For real cards, import the compiled kernels here, and give torch the device:
    #   torch.utils.rename_privateuse1_backend("acme")
    #   torch._register_device_module("acme", module)
    torch.library.define("acme::driver_version", "() -> int")
    torch.library.impl("acme::driver_version", "default", lambda: 1)
