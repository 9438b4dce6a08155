"""Whatever device torch_xla's runtime has.

Questions about the hardware avoid torch_xla. Beside TPU chips, importing it calls a metadata
server, and counting through it starts the runtime, after which it can launch no processes.
"""

import importlib.metadata
import os

import attrs
import torch

from torchbay.accelerators.probing import existing_indices, is_installed
from torchbay.core.spec import Spec
from torchbay.errors import MisconfigurationException
from torchbay.integrations.xla.chips import VISIBILITY, count_tpu_devices
from torchbay.protocols import Devices

_RUNTIME = "PJRT_DEVICE"
_HOST_DEVICES = "CPU_NUM_DEVICES"
_EXTRA = " (the `tpu` extra has it)"


@attrs.frozen
class Xla:
    #: Then it is available only with real chips, so it cannot end up on the CPU runtime.
    tpu_only: bool = False

    def parse_devices(self, devices: Devices) -> list[int]:
        found = self.auto_device_count()
        indices = existing_indices(devices, found, VISIBILITY, _HOST_DEVICES)
        if len(indices) > 1 and indices != list(range(found)):
            raise MisconfigurationException(
                f"the devices {indices} were asked for, but XLA runs on one device or on all "
                f"{found}, in order. Pass devices=1 or devices={found}."
            )
        return indices

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        return [torch.device("xla", index) for index in devices]

    def auto_device_count(self) -> int:
        if runtime() == "TPU":
            return count_tpu_devices()
        if runtime() == "CPU":
            return int(os.environ.get(_HOST_DEVICES, "1"))
        import torch_xla.runtime as xr

        return xr.addressable_runtime_device_count()

    def is_available(self) -> bool:
        return self.unavailable_reason() is None

    def unavailable_reason(self) -> str | None:
        chosen = os.environ.get(_RUNTIME)
        if (self.tpu_only or chosen == "TPU") and not count_tpu_devices():
            return "there is no TPU chip on the PCI bus"
        if self.tpu_only and chosen not in (None, "TPU"):
            return f"{_RUNTIME}={chosen!r} makes torch_xla use a runtime other than the TPU"
        if not is_installed("torch_xla"):
            return "torch_xla is not installed" + (_EXTRA if count_tpu_devices() else "")
        if chosen in (None, "TPU") and count_tpu_devices() and not is_installed("libtpu"):
            return "libtpu is not installed, and without it torch_xla runs on the CPU" + _EXTRA
        version = importlib.metadata.version("torch_xla")
        if version.split(".")[:2] != torch.__version__.split(".")[:2]:
            return f"torch_xla {version} is not built for torch {torch.__version__}"
        return None

    def has_hardware(self) -> bool:
        is_wanted = self.tpu_only and os.environ.get(_RUNTIME, "TPU") == "TPU"
        return is_wanted and count_tpu_devices() > 0

    def auto_priority(self) -> int | None:
        if self.tpu_only:
            return 40
        # XLA on the host is a test bed, and slower than the host itself.
        return None if os.environ.get(_RUNTIME, "CPU") == "CPU" else 5

    def supported_precisions(self) -> list[str]:
        return ["32-true", "bf16-mixed"]

    def supported_strategies(self) -> list[str]:
        # Not ddp: gloo leaves an XLA tensor unchanged, without an error.
        return ["single", "xla_spmd", "xla_ddp"]

    def setup_environment(self, root_device: torch.device) -> None:
        import torch_xla

        if torch_xla.device(root_device.index) != root_device:
            raise MisconfigurationException(
                f"{root_device} cannot be selected: once a process has used SPMD it has only "
                "xla:0. Pass devices=1, or start a new process."
            )
        _require_autograd(root_device)

    def mark_step(self) -> None:
        import torch_xla

        torch_xla.sync()

    def synchronize(self, device: torch.device) -> None:
        import torch_xla.core.xla_model as xm

        self.mark_step()
        xm.wait_device_ops()

    def manual_seed(self, seed: int, device: torch.device) -> None:
        import torch_xla

        torch_xla.manual_seed(seed)

    def get_rng_state(self, device: torch.device) -> torch.Tensor:
        import torch_xla.core.xla_model as xm

        # The state is an unsigned 64-bit number, too large for an int64 tensor.
        return torch.tensor(list(xm.get_rng_state().to_bytes(8, "big")), dtype=torch.uint8)

    def set_rng_state(self, state: torch.Tensor, device: torch.device) -> None:
        import torch_xla.core.xla_model as xm

        xm.set_rng_state(int.from_bytes(bytes(state.tolist()), "big"))

    def get_device_stats(self, device: torch.device) -> dict[str, float]:
        import torch_xla.core.xla_model as xm
        import torch_xla.runtime as xr

        if runtime() == "CPU" or xr.is_spmd():
            raise NotImplementedError("XLA reports no memory on its CPU runtime or under SPMD")
        memory = xm.get_memory_info(device)
        return {
            "allocated_bytes": memory["bytes_used"],
            "peak_allocated_bytes": memory["peak_bytes_used"],
            "total_bytes": memory["bytes_limit"],
        }


def _require_autograd(device: torch.device) -> None:
    """Autograd counts devices at a process's first backward pass, and asserts on later ones."""
    try:
        with torch.inference_mode(False):
            torch.autograd.backward(torch.zeros((), device=device, requires_grad=True).neg())
    except RuntimeError as error:
        if "device_ready_queues_" not in str(error):
            raise
        raise MisconfigurationException(
            f"{device} cannot train in this process: a backward pass ran before torch_xla was "
            "imported, so autograd does not know the device. Import torch_xla first."
        ) from error


def runtime() -> str | None:
    """The kind of runtime that torch_xla has or will pick: ``TPU``, ``CPU``, ``NEURON``."""
    if _RUNTIME in os.environ:
        return os.environ[_RUNTIME]
    if count_tpu_devices():
        return "TPU" if is_installed("libtpu") else "CPU"
    import torch_xla.runtime as xr

    return xr.device_type()


TPU = Spec.of(Xla, tpu_only=True)
