"""Unpacking a task in a worker, and making the worker look as the script left its own process."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import BinaryIO

import attrs
import torch

from torchbay.launch import module_state, pickling, tensors
from torchbay.launch.left_behind import default_device
from torchbay.launch.module_state import Variable
from torchbay.launch.output import OutputSetup
from torchbay.launch.patches import Patches
from torchbay.launch.pickling import Packer, Payload
from torchbay.launch.relay import WorkerEnd
from torchbay.launch.sources import Finder, Source, own_sources
from torchbay.launch.switches import TorchSettings


@attrs.frozen
class TaskMessage:
    """A task, and all that it needs of the caller's process."""

    imports: Sequence[str]
    sources: dict[str, Source]
    output: OutputSetup
    default_device: str
    patches: Patches
    #: Holds `first`, the task, torch's settings, and the modules' variables that the task shares.
    payload: Payload


def prepare(
    what: str,
    first: object,
    task: object,
    imports: Sequence[str],
    patches: Patches,
    arena: BinaryIO,
) -> tuple[TaskMessage, module_state.Answers]:
    """In the caller. `first` is unpickled ahead of the task, after `imports`."""
    sources = own_sources()
    packer = Packer(what, arena)
    for value in (first, task, TorchSettings.current()):
        packer.add(value)
    shared = module_state.shared_with(packer, list(sources))
    packer.add(shared)
    setup = OutputSetup.current(), default_device(), patches
    message = TaskMessage(imports, sources, *setup, packer.finish())
    return message, module_state.Answers(arena, shared)


class Receiver:
    """In the worker."""

    def __init__(self, relay: WorkerEnd, arena: int) -> None:
        self._relay, self._arena = relay, arena
        self._finder = Finder(self._sync_variables)
        sys.meta_path.insert(0, self._finder)
        self._shared: dict[Variable, object] = {}
        self._offloaded: list[tensors.Offloaded] = []
        self._default_device = "cpu"
        self._device: torch.device | None = None

    def unpack(self, message: TaskMessage) -> Callable[..., object]:
        output, tell = message.output, self._relay.tell
        self._finder.sources = message.sources
        self._default_device = message.default_device
        output.forward_streams(tell)
        output.forward_logging(tell)  # So that basicConfig in an import opens no file again.
        with self._finder.unwatched():  # A vendor's package looks after its own state.
            for name in message.imports:
                importlib.import_module(name)
        with self._finder.importing():
            for name in message.patches.modules:
                importlib.import_module(name)
            loaded = pickling.load(message.payload, self._arena)
            task: Callable[..., object] = loaded.values[1]
            settings, self._shared = loaded.values[2:]
            self._offloaded += loaded.offloaded
        settings.apply()
        output.forward_logging(tell)
        output.forward_warnings(tell)
        message.patches.apply()
        return task

    def move_tensors_to(self, device: torch.device) -> None:
        """Once the device is set up, put there what the script had on one of its kind."""
        self._device = device
        tensors.restore_devices(self._offloaded, device)
        if (default := torch.device(self._default_device)).type != "cpu":
            torch.set_default_device(device if default.type == device.type else default)

    def _sync_variables(self, modules: Sequence[str]) -> None:
        answer = self._relay.ask(module_state.Question.about(modules, self._shared))
        assert isinstance(answer, Payload)
        with self._finder.importing():
            loaded = pickling.load(answer, self._arena, list(self._shared.values()).__getitem__)
            shared = {each: value for each, value in self._shared.items() if each.module in modules}
            for variable, value in (loaded.values[0] | shared).items():
                variable.set(value)
        self._offloaded += loaded.offloaded
        if self._device is not None:
            tensors.restore_devices(self._offloaded, self._device)
