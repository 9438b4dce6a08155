"""Intel GPUs."""

import attrs
import torch

from torchbay.accelerators.device_modules import memory_stats
from torchbay.accelerators.probing import existing_indices, visibility
from torchbay.protocols import Devices

_VISIBILITY = "ZE_AFFINITY_MASK"


@attrs.define
class Xpu:
    _chosen: list[int] = attrs.field(init=False, factory=lambda: [0])

    def parse_devices(self, devices: Devices) -> list[int]:
        return existing_indices(devices, self.auto_device_count(), _VISIBILITY)

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        self._chosen = devices
        return [torch.device("xpu", index) for index in devices]

    def auto_device_count(self) -> int:
        return torch.xpu.device_count()

    def is_available(self) -> bool:
        return self.auto_device_count() > 0

    def unavailable_reason(self) -> str:
        if getattr(torch.version, "xpu", None) is None:
            return f"torch {torch.__version__} is built without XPU support"
        return f"the driver shows no Intel GPU{visibility(_VISIBILITY)}"

    def auto_priority(self) -> int:
        return 10

    def supported_precisions(self) -> list[str]:
        has_fp64 = all(torch.xpu.get_device_properties(each).has_fp64 for each in self._chosen)
        return ["32-true", "bf16-mixed", *(["16-mixed"] if has_fp64 else [])]

    def why_unsupported(self, precision: str) -> str:
        return "torch's loss scaling computes in float64, which this GPU lacks"

    def pinned_transfers(self) -> bool:
        return True

    def synchronize(self, device: torch.device) -> None:
        torch.xpu.synchronize(device)

    def get_device_stats(self, device: torch.device) -> dict[str, float]:
        # Not mem_get_info, which raises on cards that cannot report free memory.
        total = torch.xpu.get_device_properties(device).total_memory
        return memory_stats(device) | {"total_bytes": total}
