"""Warning of hardware that is present, but that ``"auto"`` cannot use."""

import os

from torchbay.accelerators.cuda import Cuda, driver_problem
from torchbay.accelerators.tpu_chips import count_tpu_devices
from torchbay.accelerators.xla import Xla
from torchbay.core.messages import warn


def warn_of_unusable_hardware() -> None:
    """For when ``"auto"`` has chosen the CPU."""
    remedy = "Fix that, or pass accelerator='cpu'."
    is_wanted = os.environ.get("PJRT_DEVICE", "TPU") == "TPU"
    if is_wanted and count_tpu_devices() and (reason := Xla(tpu_only=True).unavailable_reason()):
        warn(f"accelerator='auto' picks the CPU, though there are TPU chips: {reason}. {remedy}")
    if (reason := driver_problem()) and Cuda().auto_device_count():
        warn(f"accelerator='auto' picks the CPU, though there is a GPU: {reason}. {remedy}")
