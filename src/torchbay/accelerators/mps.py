"""The GPU of Apple silicon. There is one, and it shares the host's memory."""

import torch

from torchbay.accelerators.probing import existing_indices
from torchbay.protocols import Devices


class Mps:
    def parse_devices(self, devices: Devices) -> list[int]:
        return existing_indices(devices, self.auto_device_count())

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        return [torch.device("mps", index) for index in devices]

    def auto_device_count(self) -> int:
        return torch.mps.device_count()

    def is_available(self) -> bool:
        return self.auto_device_count() > 0

    def unavailable_reason(self) -> str:
        if not torch.backends.mps.is_built():
            return f"torch {torch.__version__} is built without MPS"
        return "this Mac has no GPU that Metal can use, or its macOS is too old"

    def auto_priority(self) -> int:
        return 20

    def supported_precisions(self) -> list[str]:
        has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
        return ["32-true", "16-mixed", *(["bf16-mixed"] if has_bf16 else [])]

    def supported_strategies(self) -> list[str]:
        return ["single"]

    def synchronize(self, device: torch.device) -> None:
        torch.mps.synchronize()

    def get_device_stats(self, device: torch.device) -> dict[str, float]:
        return {
            "allocated_bytes": torch.mps.current_allocated_memory(),
            "reserved_bytes": torch.mps.driver_allocated_memory(),
            "total_bytes": torch.mps.recommended_max_memory(),
        }
