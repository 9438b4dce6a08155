"""A backend as DeepSpeed's accelerator. Importing this module imports DeepSpeed."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import NoReturn

import torch
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator

from torchbay.accelerators.device_modules import function, select
from torchbay.distributed.groups import distributed_backend
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Accelerator
from torchbay.selection.backend import Hooks
from torchbay.selection.device import Device, RandomState

#: What DeepSpeed found by itself, and has bound its kernels to.
_DETECTED = get_accelerator()
_STREAM_API = ("Stream", "Event", "stream", "current_stream", "default_stream")


def install(accelerator: Accelerator, device: torch.device) -> None:
    """Make DeepSpeed use `device` in this process, whatever ``LOCAL_RANK`` says.

    The device must be selected already. Nothing is compiled, and no process group is made.
    """
    if is_native(device):
        set_accelerator(_pinned(_DETECTED, device))
        return
    if missing := sorted(getattr(Adapter, "__abstractmethods__", ())):
        raise MisconfigurationException(
            f"This release of DeepSpeed needs {', '.join(missing)} from an accelerator, which "
            "torchbay does not supply. Install torchbay's 'deepspeed' extra, which pins a "
            "release that works."
        )
    set_accelerator(Adapter(Hooks.of(accelerator), device))


def is_native(device: torch.device) -> bool:
    """Whether DeepSpeed's own accelerator is used. Its CPU one is not, as it needs a compiler."""
    return device.type != "cpu" and _DETECTED.device_name() == device.type


def _pinned(native: DeepSpeedAccelerator, device: torch.device) -> DeepSpeedAccelerator:
    """A copy of `native` that does not take ``LOCAL_RANK`` for the index of the device."""

    class Pinned(DeepSpeedAccelerator):
        def device_name(self, device_index: int | str | None = None) -> str:
            return super().device_name(None if device_index is None else device.index)

        def set_device(self, device_index: int | torch.device) -> None:
            super().set_device(device.index or 0)

    pinned = copy.copy(native)
    pinned.__class__ = type(type(native).__name__, (Pinned, type(native)), {})
    return pinned


def _answers(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


def _from_module(name: str, default: object = None) -> Callable[..., object]:
    """A method that calls that function of torch's device module, for the current device."""

    def method(self: Adapter, device_index: object = None) -> object:
        own = self._function(name)
        return own() if own else copy.copy(default)

    return method


def _tensor_type(dtype: torch.dtype) -> property:
    return property(
        lambda self: functools.partial(torch.tensor, dtype=dtype, device=self.own_device)
    )


def _refuses(feature: str) -> Callable[..., NoReturn]:
    def method(self: Adapter, *args: object, **kwargs: object) -> NoReturn:
        raise MisconfigurationException(
            f"DeepSpeed asked for {feature}, which torchbay does not supply on "
            f"{self.own_device.type} devices. Turn off the DeepSpeed feature that needs it."
        )

    return method


class _Generator:
    """The one method of a generator that DeepSpeed's activation checkpointing calls."""

    def __init__(self, set_state: Callable[[torch.Tensor], None]) -> None:
        self.set_state = set_state


class Adapter(DeepSpeedAccelerator):
    """A process has one device, so every index that DeepSpeed passes stands for that one."""

    def __init__(self, hooks: Hooks, device: torch.device) -> None:
        super().__init__()
        self.own_device, self._hooks = device, hooks
        self._name, self._compile_backend = device.type, "inductor"
        self._own, self._function = Device(hooks, device), functools.partial(function, device.type)
        self._has_streams = device.type != "cpu" and all(map(self._function, _STREAM_API))
        self._torch_pins_host_memory = bool(hooks.pinned_transfers and hooks.pinned_transfers())
        # DeepSpeed takes the bare name both for a device type and for the current device. On a
        # device written in Python, `Tensor.to` reads it as device 0.
        is_current = torch.empty(0).to(device.type).device == device
        self._bare_name = device.type if is_current or device.type == "cpu" else str(device)

    # The device

    def device_name(self, device_index: int | str | None = None) -> str:
        return self._bare_name if device_index is None else str(self.own_device)

    def device(self, device_index: object = None) -> torch.device:
        return self.own_device

    def set_device(self, device_index: int | torch.device) -> None:
        select(self.own_device)

    def current_device(self) -> int:
        return self.own_device.index or 0

    def current_device_name(self) -> str:
        return str(self.own_device)

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.own_device.type

    def synchronize(self, device_index: object = None) -> None:
        self._own.synchronize()

    def lazy_call(self, callback: Callable[[], object]) -> None:
        callback()

    def communication_backend_name(self) -> str:
        return distributed_backend(self._hooks, self.own_device)

    device_count = _from_module("device_count", 1)
    is_available = _answers(True)

    # Random numbers

    def get_rng_state(self, device_index: object = None) -> RandomState:
        state = self._own.random_state()
        return torch.get_rng_state() if state is None else state

    def set_rng_state(self, new_state: RandomState, device_index: object = None) -> None:
        if self._own.draws_from_host and isinstance(new_state, torch.Tensor):
            torch.set_rng_state(new_state)
        else:
            self._own.set_random_state(new_state)

    def manual_seed(self, seed: int) -> None:
        (self._own.seed if self._own.has_generator else torch.manual_seed)(seed)

    def initial_seed(self) -> int:
        return int((self._function("initial_seed") or torch.initial_seed)())

    def default_generator(self, device_index: object) -> _Generator:
        return _Generator(self.set_rng_state)

    manual_seed_all = manual_seed
    random = _answers(torch.random)

    # Streams

    def is_synchronized_device(self) -> bool:
        return not self._has_streams

    use_host_timers = is_synchronized_device
    resolves_data_dependency = handles_memory_backpressure = is_synchronized_device

    def _stream_api(self, name: str) -> Callable[..., object] | None:
        return self._function(name) if self._has_streams else None

    Stream = property(lambda self: self._stream_api("Stream"))
    Event = property(lambda self: self._stream_api("Event"))

    def stream(self, stream: object) -> object:
        return (self._stream_api("stream") or contextlib.nullcontext)(stream)

    def current_stream(self, device_index: object = None) -> object:
        return (self._stream_api("current_stream") or _answers(None))()

    def default_stream(self, device_index: object = None) -> object:
        return (self._stream_api("default_stream") or _answers(None))()

    # Memory

    def total_memory(self, device_index: object = None) -> int:
        return int(self._own.stats().get("total_bytes", sys.maxsize))

    def available_memory(self, device_index: object = None) -> int:
        # Told that there is none, DeepSpeed would move the parameters through the host.
        return int(self._own.stats().get("free_bytes", sys.maxsize))

    empty_cache = _from_module("empty_cache")
    memory_stats = _from_module("memory_stats", {})
    memory_allocated = _from_module("memory_allocated", 0)
    max_memory_allocated = _from_module("max_memory_allocated", 0)
    memory_reserved = memory_cached = _from_module("memory_reserved", 0)
    max_memory_reserved = max_memory_cached = _from_module("max_memory_reserved", 0)
    reset_peak_memory_stats = _from_module("reset_peak_memory_stats")
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def _torch_pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory() if self._torch_pins_host_memory else tensor

    def _torch_empty_pinned(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return tensor.new_empty(shape, pin_memory=self._torch_pins_host_memory)

    def _torch_is_pinned(self, tensor: torch.Tensor) -> bool:
        return self._torch_pins_host_memory and tensor.is_pinned()

    # Types

    def supported_dtypes(self) -> list[torch.dtype]:
        halves = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
        if self._hooks.supported_precisions:
            claimed = self._hooks.supported_precisions()
            return [torch.float32, *(halves[name] for name in halves if name in claimed)]
        return [torch.float32, *(self._function("get_amp_supported_dtype") or halves.values)()]

    def is_bf16_supported(self) -> bool:
        return torch.bfloat16 in self.supported_dtypes()

    def is_fp16_supported(self) -> bool:
        return torch.float16 in self.supported_dtypes()

    def is_fp64_supported(self) -> bool:
        """Only norms would use it, and few accelerators have it."""
        return self.own_device.type == "cpu"

    BFloat16Tensor = _tensor_type(torch.bfloat16)
    ByteTensor = _tensor_type(torch.uint8)
    DoubleTensor = _tensor_type(torch.float64)
    FloatTensor = _tensor_type(torch.float32)
    HalfTensor = _tensor_type(torch.float16)
    IntTensor = _tensor_type(torch.int32)
    LongTensor = _tensor_type(torch.int64)

    # Kernels, graphs, profiling and DeepSpeed's own launcher

    def get_compile_backend(self) -> str:
        return self._compile_backend

    def set_compile_backend(self, backend: str) -> None:
        self._compile_backend = backend

    create_op_builder = get_op_builder = range_push = range_pop = _answers(None)
    is_triton_supported = _answers(False)
    op_builder_dir = build_extension = _refuses("compiled kernels")
    create_graph = capture_to_graph = replay_graph = _refuses("graph capture")
    export_envs = visible_devices_envs = set_visible_devices_envs = _refuses("a launcher")
