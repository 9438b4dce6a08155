"""DeepSpeed: any backend inside it, and its ZeRO as the ``deepspeed`` strategy."""

from typing import TYPE_CHECKING

from torchbay.core.exports import lazy_exports

__all__ = ["set_accelerator"]

if TYPE_CHECKING:
    from torchbay.integrations.deepspeed.bridge import set_accelerator
else:
    # The strategy's settings are read without importing DeepSpeed.
    _LAZY = {"set_accelerator": "integrations.deepspeed.bridge"}
    __getattr__, __dir__ = lazy_exports(__name__, _LAZY)
