"""Any registered backend inside Lightning's ``Trainer`` and ``Fabric``.

Given only a custom accelerator with one device, Lightning trains on the CPU, and it always
autocasts for CUDA. These functions therefore also give it a strategy and a precision plugin.
"""

from torchbay.integrations.bridge import importing

with importing("lightning"):
    from torchbay.integrations.lightning.fabric import fabric_kwargs
    from torchbay.integrations.lightning.trainer import trainer_kwargs

__all__ = ["fabric_kwargs", "trainer_kwargs"]
