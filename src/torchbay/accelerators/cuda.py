"""NVIDIA GPUs, and AMD GPUs: torch's ROCm build answers to the same names."""

import ctypes
import sys

import torch

from torchbay.accelerators.device_modules import memory_stats
from torchbay.accelerators.probing import existing_indices, visibility
from torchbay.protocols import Devices

# Shown in messages, never parsed: they may hold UUIDs or MIG ids, which torch knows how to count.
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Cuda:
    def parse_devices(self, devices: Devices) -> list[int]:
        return existing_indices(devices, self.auto_device_count(), *_VISIBILITY)

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        return [torch.device("cuda", index) for index in devices]

    def auto_device_count(self) -> int:
        return torch.cuda.device_count()

    def is_available(self) -> bool:
        # Counting asks NVML or amdsmi; torch.cuda.is_available() would start the runtime.
        return self.auto_device_count() > 0 and driver_problem() is None

    def unavailable_reason(self) -> str:
        if torch.version.cuda is None and torch.version.hip is None:
            return f"torch {torch.__version__} is built without CUDA or ROCm"
        return driver_problem() or f"the driver shows no GPU{visibility(*_VISIBILITY)}"

    def has_hardware(self) -> bool:
        return self.auto_device_count() > 0

    def auto_priority(self) -> int:
        return 30

    def supported_precisions(self) -> list[str]:
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return ["32-true", "16-mixed", *(["bf16-mixed"] if has_bf16 else [])]

    def pinned_transfers(self) -> bool:
        return True

    def synchronize(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)

    def get_device_stats(self, device: torch.device) -> dict[str, float]:
        free, total = torch.cuda.mem_get_info(device)
        return memory_stats(device) | {"free_bytes": free, "total_bytes": total}


def driver_problem() -> str | None:
    """NVML counts the GPUs of a driver that is too old for torch to start."""
    if torch.version.cuda is None or (found := driver_version()) is None:
        return None
    # A driver runs every minor version of its own major one.
    if found // 1000 >= int(torch.version.cuda.partition(".")[0]):
        return None
    return (
        f"the driver supports CUDA {found // 1000}.{found % 1000 // 10}, which is too old for this "
        f"torch's CUDA {torch.version.cuda}; update it, or install a torch built for it"
    )


def driver_version() -> int | None:
    """Such as 12040 for CUDA 12.4. Asking starts nothing."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if library.cuDriverGetVersion(ctypes.byref(version)) else version.value
