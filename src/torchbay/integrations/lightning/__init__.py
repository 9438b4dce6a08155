"""Any registered backend inside Lightning's ``Trainer`` and ``Fabric``.

Given only a custom accelerator with one device, Lightning trains on the CPU, and it always
autocasts for CUDA. These functions therefore also give it a strategy and a precision plugin.

``strategy="auto"`` is ``single`` on one device and ``ddp`` on several, and ``fsdp`` is FSDP2 with
the default blocks of torchbay's own ``fsdp``. Under torchrun or ``srun``, ``devices="auto"`` gives
each process its device. On one machine, Lightning's rendezvous and the process group listen only on
loopback, unless ``MASTER_ADDR`` names another address. The backend is seeded with
``torch.initial_seed()``.
"""

from torchbay.integrations.bridge import importing

with importing("lightning"):
    from torchbay.integrations.lightning.fabric import fabric_kwargs
    from torchbay.integrations.lightning.trainer import trainer_kwargs

__all__ = ["fabric_kwargs", "trainer_kwargs"]
