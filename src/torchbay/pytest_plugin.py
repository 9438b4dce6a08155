"""The fixture ``sim_device``. pytest imports this in every run, so it loads torch only on use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import torch


@pytest.fixture
def sim_device() -> Iterator[torch.device]:
    """The simulated device ``sim:0``, which is torch's accelerator until the test ends."""
    import torch

    from torchbay.accelerators.sim import Sim, is_loaded

    backend = Sim()
    if reason := backend.unavailable_reason():
        pytest.skip(f"The simulated device is not available: {reason}.")
    # Autograd serves one kind of accelerator in a process, and an added one takes that for good.
    if not is_loaded() and torch.accelerator.is_available():
        pytest.skip(
            "The simulated device would break backward passes on this machine's "
            f"{torch.accelerator.current_accelerator()} device in later tests. Hide that device, "
            "or import torchbay.sim in conftest.py if no test uses it."
        )
    (device,) = backend.get_parallel_devices([0])
    backend.setup_environment(device)
    yield device
    backend.teardown()
