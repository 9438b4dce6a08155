"""Any registered backend inside Lightning's ``Trainer`` and ``Fabric``.

Left alone, Lightning trains a custom accelerator on the CPU and autocasts for another device. So
these functions give it an explicit strategy and precision plugin too.
"""

from torchbay.integrations.versions import importing

with importing("lightning"):
    from torchbay.integrations.lightning.fabric import fabric_kwargs
    from torchbay.integrations.lightning.trainer import trainer_kwargs

__all__ = ["fabric_kwargs", "trainer_kwargs"]
