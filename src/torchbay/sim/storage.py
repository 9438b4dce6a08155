"""Device storages, which ``copy.deepcopy`` and ``torch.load`` make.

torch would take their memory from an allocator. A backend written in Python has none, and crashes.
"""

from typing import Any

import torch
from torch import UntypedStorage

from torchbay.accelerators.sim import KIND
from torchbay.sim import memory
from torchbay.sim.state import index_of

_AHEAD_OF_TORCHS_DESERIALIZER = 19


# Any: the arguments are passed on as they come.
def _new(cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> UntypedStorage:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != KIND:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    host = UntypedStorage(*args, **kwargs | {"device": memory.CPU})
    return memory.device_storage(host, index_of(device))


# Any: torch declares three classes of storage here, but passes only untyped ones.
def _deserialize(storage: Any, location: str) -> UntypedStorage | None:
    if location.partition(":")[0] != KIND:
        return None
    # The copy cuts the tie to a file loaded with `mmap=True`.
    return memory.device_storage(storage.clone(), index_of(location))


def register() -> None:
    UntypedStorage.__new__ = staticmethod(_new)  # type: ignore[method-assign,assignment]  # A patch.
    torch.serialization.register_package(
        _AHEAD_OF_TORCHS_DESERIALIZER, tagger=lambda storage: None, deserializer=_deserialize
    )
