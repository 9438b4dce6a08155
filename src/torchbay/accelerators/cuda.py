"""NVIDIA GPUs, and AMD GPUs: torch's ROCm build answers to the same names."""

import ctypes
import re
import sys

import attrs
import torch

from torchbay.accelerators.device_modules import memory_stats, select
from torchbay.accelerators.probing import existing_indices, visibility
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Devices

# Shown in messages, never parsed: they may hold UUIDs or MIG ids, which torch knows how to count.
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
#: The first compute capability with bfloat16.
_AMPERE = 80


@attrs.define
class Cuda:
    #: That of this process's card, once the card may be asked.
    _capability: int | None = attrs.field(init=False, default=None)

    def parse_devices(self, devices: Devices) -> list[int]:
        return existing_indices(devices, self.auto_device_count(), *_VISIBILITY)

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        return [torch.device("cuda", index) for index in devices]

    def auto_device_count(self) -> int:
        return torch.cuda.device_count()

    def is_available(self) -> bool:
        # Counting asks NVML or amdsmi; torch.cuda.is_available() would start the runtime.
        return self.auto_device_count() > 0 and not (
            driver_problem() or build_problem(capabilities())
        )

    def unavailable_reason(self) -> str:
        if torch.version.cuda is None and torch.version.hip is None:
            return f"torch {torch.__version__} is built without CUDA or ROCm"
        problem = driver_problem() or build_problem(capabilities())
        return problem or f"the driver shows no GPU{visibility(*_VISIBILITY)}"

    def has_hardware(self) -> bool:
        return self.auto_device_count() > 0

    def auto_priority(self) -> int:
        return 30

    def supported_precisions(self) -> list[str]:
        # Asking a card starts CUDA. Until then, a precision passes if any card may have it.
        cards = [self._capability] if self._capability else capabilities()
        has_bf16 = not cards or max(cards) >= _AMPERE
        return ["32-true", "16-mixed", *(["bf16-mixed"] if has_bf16 else [])]

    def setup_environment(self, root_device: torch.device) -> None:
        select(root_device)
        if torch.version.hip is None:
            major, minor = torch.cuda.get_device_capability(root_device)
            self._capability = 10 * major + minor
            if problem := build_problem([self._capability]):
                raise MisconfigurationException(f"{root_device} cannot be used: {problem}.")

    def teardown(self) -> None:
        self._capability = None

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


def build_problem(cards: list[int]) -> str | None:
    """torch counts a card that is older than all of its kernels, and then fails in the first."""
    # No build has dropped Ampere, and in some releases of torch the question starts the driver.
    if not cards or max(cards) >= _AMPERE:
        return None
    built = re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if max(cards) >= (oldest := min(map(int, built), default=0)):
        return None
    return (
        f"the GPU has compute capability {max(cards) / 10}, but this torch needs {oldest / 10} or "
        "later; install a torch that is built for an earlier CUDA"
    )


def capabilities() -> list[int]:
    """Those of all the machine's NVIDIA cards, such as 75, or none if NVML cannot tell.

    Asking does not start CUDA. NVML orders the cards in its own way, and ignores what hides them.
    """
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return []
    if torch.version.cuda is None or nvml.nvmlInit_v2():
        return []
    count, card, major, minor = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    found, pointer = [], ctypes.pointer
    nvml.nvmlDeviceGetCount_v2(pointer(count))
    for index in range(count.value):
        if not (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, pointer(card))
            or nvml.nvmlDeviceGetCudaComputeCapability(card, pointer(major), pointer(minor))
        ):
            found.append(10 * major.value + minor.value)
    nvml.nvmlShutdown()
    return found if len(found) == count.value else []
