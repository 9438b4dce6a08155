"""The interface of a backend: `Accelerator`, and one small Protocol for each optional hook.

A backend does not need to subclass any of these. Static, class and instance methods all conform,
and leaving out a hook is always safe: it falls back to torch's module for the device, such as
``torch.npu``, and then to ``torch.accelerator``.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from torchbay.core.contract import optional_for

if TYPE_CHECKING:
    import torch

    from torchbay.core.registry import Registry

__all__ = [
    "Accelerator",
    "Devices",
    "SupportsAutoPriority",
    "SupportsDeviceStats",
    "SupportsDistributedBackend",
    "SupportsHasHardware",
    "SupportsManualSeed",
    "SupportsMarkStep",
    "SupportsPinnedTransfers",
    "SupportsPrecisions",
    "SupportsRandomState",
    "SupportsRegisterAccelerators",
    "SupportsSetup",
    "SupportsSetupDevice",
    "SupportsSetupEnvironment",
    "SupportsStrategies",
    "SupportsSynchronize",
    "SupportsTeardown",
    "SupportsUnavailableReason",
]

#: What ``parse_devices`` receives: a count, or a list of indices.
Devices: TypeAlias = int | list[int]


@runtime_checkable
class Accelerator(Protocol):
    """A backend for one kind of hardware."""

    # Any: each backend chooses the type that its first method passes to its second.
    @abstractmethod
    def parse_devices(self, devices: Devices, /) -> Any:
        """Take a positive count or distinct indices, and raise if those devices do not exist."""

    @abstractmethod
    def get_parallel_devices(self, devices: Any, /) -> Sequence[object]:
        """Turn the result of `parse_devices` into devices. A run needs ``torch.device`` values."""

    @abstractmethod
    def auto_device_count(self) -> int:
        """How many devices ``devices="auto"`` stands for."""

    @abstractmethod
    def is_available(self) -> bool:
        """Whether the hardware is there. It should not start a runtime or use the network."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsSetupEnvironment(Protocol):
    """Without this hook, torch's device module, such as ``torch.cuda``, selects the device."""

    def setup_environment(self, root_device: torch.device, /) -> None:
        """Called once in each process, before the device is used or a process group is made."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsSetupDevice(Protocol):
    """Lightning 2's name for ``setup_environment``. It is not called if a backend has both."""

    def setup_device(self, device: torch.device, /) -> None:
        """Called once in each process, before the device is used or a process group is made."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsSetup(Protocol):
    """For a backend that needs to know its rank and world size in a Trainer's run."""

    # Any: the Trainer lies in a later layer. The mypy plugin checks the hook against its type.
    def setup(self, trainer: Any, /) -> None:
        """Called once in each process, when the `Trainer` has its device, ranks and world size."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsTeardown(Protocol):
    """For a backend that has resources to release."""

    def teardown(self) -> None:
        """Called once in each process as a run ends, also after a failure."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsDeviceStats(Protocol):
    """Without this hook, a device reports the memory figures that torch has for it."""

    def get_device_stats(self, device: torch.device, /) -> Mapping[str, float]:
        """A number for each statistic's name. Raise ``NotImplementedError`` if there are none."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsSynchronize(Protocol):
    """Without this hook, torch's device module waits for the device, if it can."""

    def synchronize(self, device: torch.device, /) -> None:
        """Wait for queued work. Called as a run ends, so that the run raises that work's errors."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsMarkStep(Protocol):
    """For a lazy device, which records a graph and runs it later."""

    def mark_step(self) -> None:
        """Run the recorded graph. Called around each batch and after each backward pass or step."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsDistributedBackend(Protocol):
    """Without this hook, a run uses torch's default for the device, or else ``"host"``."""

    def distributed_backend(self) -> str:
        """The name to give to ``torch.distributed.init_process_group``, or ``"host"``."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsAutoPriority(Protocol):
    """Without this hook, ``accelerator="auto"`` does not pick the backend.

    The exception is a backend that is registered under the name of torch's own accelerator, such
    as ``npu``. It keeps that device's priority.
    """

    def auto_priority(self) -> int | None:
        """The priority for ``"auto"``, or ``None`` to be left out. The CPU's is 0.

        The available backend of highest priority is picked; in a tie, the first one registered.
        """


@optional_for(Accelerator)
@runtime_checkable
class SupportsUnavailableReason(Protocol):
    """Its answer is shown in errors and by ``torchbay list``."""

    def unavailable_reason(self) -> str | None:
        """Why ``is_available()`` is false, in words. It is called only in that case."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsHasHardware(Protocol):
    """Without this hook, ``accelerator="auto"`` passes over an unavailable backend in silence."""

    def has_hardware(self) -> bool:
        """Whether the hardware is there though ``is_available()`` is false, as with no driver."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsRegisterAccelerators(Protocol):
    """For a class that registers itself through ``call_register_accelerators``."""

    @classmethod
    def register_accelerators(cls, registry: Registry[Accelerator], /) -> None:
        """Add this class's names to `registry`."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsPrecisions(Protocol):
    """Without this hook, a backend supports each precision that torch autocasts on its device."""

    def supported_precisions(self) -> Collection[str]:
        """Which of ``32-true``, ``bf16-mixed`` and ``16-mixed`` work.

        A mixed precision that is not listed is refused. ``32-true`` is always allowed.
        """


@optional_for(Accelerator)
@runtime_checkable
class SupportsStrategies(Protocol):
    """Without this hook, a backend supports ``single``, ``ddp`` and, with streams, ``fsdp``."""

    def supported_strategies(self) -> Sequence[str]:
        """The strategies that work. Other built-in ones are refused; ``ddp`` implies ``deepspeed``.

        On several devices, the default is the first one that is not ``single``.
        """


@optional_for(Accelerator)
@runtime_checkable
class SupportsManualSeed(Protocol):
    """Without this hook, the device module's ``manual_seed_all`` or ``manual_seed`` is used."""

    def manual_seed(self, seed: int, device: torch.device, /) -> None:
        """Seed the device's random number generator."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsRandomState(Protocol):
    """For exact resume. Without these hooks, the state comes from torch's device module."""

    def get_rng_state(self, device: torch.device, /) -> torch.Tensor:
        """The state of the device's random number generator, as a tensor on the host."""

    def set_rng_state(self, state: torch.Tensor, device: torch.device, /) -> None:
        """Restore a state that `get_rng_state` returned."""


@optional_for(Accelerator)
@runtime_checkable
class SupportsPinnedTransfers(Protocol):
    """Without this hook, batches are copied from pageable memory, and each copy blocks."""

    def pinned_transfers(self) -> bool:
        """Whether to pin batches and copy them to the device without blocking."""
