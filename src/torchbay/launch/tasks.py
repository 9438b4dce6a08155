"""Packing a task with all that it needs of the script's process, and unpacking it in a worker."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import BinaryIO, TypeAlias

import attrs
import torch

from torchbay.accelerators.vendor import provider_of, vendor_kind
from torchbay.launch import pickling
from torchbay.launch.child import Channel, Child
from torchbay.launch.config import LaunchConfig
from torchbay.launch.module_state import Answer, Answers, Question, shared_with
from torchbay.launch.output import OutputSetup
from torchbay.launch.patches import Patches
from torchbay.launch.refusals import NotSentError
from torchbay.launch.sources import Finder, Source, Variable, own_sources
from torchbay.launch.switches import read_switches, write_switches

Task: TypeAlias = Callable[[Child], object]
#: A run's config, and the function with which a worker finds its device from its rank.
Run: TypeAlias = tuple[LaunchConfig, Callable[[int], torch.device]]


@attrs.frozen
class Message:
    argv: list[str]
    #: The module that provides the device, if any.
    provider: str | None
    sources: dict[str, Source]
    output: OutputSetup
    patches: Patches
    #: For a run, which no other task follows: its backend, and its function for the device.
    run: pickling.Payload | None
    #: Holds the task, torch's switches, the patches' values, and the variables that these share.
    payload: pickling.Payload


def pack_task(
    task: Task, run: Run | None, arena: BinaryIO, *, is_first: bool, is_bare: bool
) -> tuple[Message, Answers]:
    what = "The run's backend, function or data" if run else "The function"
    provider = provider_of(run[0].devices[0].type if run else vendor_kind() or "cpu")
    sources, packer = own_sources(), pickling.Packer(what, arena)
    # A worker that serves calls makes its own imports, and with them their patches.
    is_patched = is_first and not is_bare
    patches, values = Patches.find(sources if run else ()) if is_patched else (Patches(), {})
    packed_run = run and pickling.pack(what, (run[0].backend, run[1]), arena)
    packer.add(task)
    packer.add(({} if is_bare else read_switches(), values))
    packer.add(shared := shared_with(packer, sources))
    output, payload = OutputSetup.current(), packer.finish()
    message = Message(sys.argv, provider, sources, output, patches, packed_run, payload)
    return message, Answers(arena, shared)


class Receiver:
    """In the worker."""

    def __init__(self, rank: int, channel: Channel, arena: int) -> None:
        self._rank, self._channel, self._arena, self._caller = rank, channel, arena, os.getppid()
        self._finder = Finder(self._set_variables)
        sys.meta_path.insert(0, self._finder)
        self._shared: dict[Variable, object] = {}
        self._device: torch.device | None = None

    def unpack(self, message: Message) -> Task:
        sys.argv, output, tell = message.argv, message.output, self._channel.tell
        self._finder.sources, self._finder.provider = message.sources, message.provider or ""
        output.forward_logging(tell)  # So that basicConfig in an import opens no file again.
        with self._finder.importing():
            if message.run:
                # These go first: their imports may create the kind of device that the rest names.
                for name in filter(None, (message.provider, *message.patches.modules)):
                    importlib.import_module(name)
                ((_, device_of),) = pickling.load(message.run, self._arena)
                self._device = device_of(self._rank)
            loaded = pickling.load(message.payload, self._arena, self._device)
            task: Task = loaded[0]
            (switches, patched), self._shared = loaded[1:]
        write_switches(switches)
        message.patches.apply(patched, self._device)
        if message.run:
            message.patches.require_rest()
        output.forward_logging(tell)
        output.filter_warnings()
        return task

    def _set_variables(self, modules: Sequence[str], has_read_rank: bool) -> None:
        """Give the modules that were just imported the values that the script has."""
        shared = {each: value for each, value in self._shared.items() if each.module in modules}
        question = Question.about(modules, without=() if has_read_rank else shared)
        answer = self._channel.ask(attrs.evolve(question, has_read_rank=has_read_rank))
        if isinstance(answer, NotSentError):
            raise answer
        assert isinstance(answer, Answer)
        with self._finder.importing():
            (changed,) = pickling.load(answer.payload, self._arena, self._device, self._shared)
            changed |= {each: value for each, value in shared.items() if each not in answer.kept}
            for variable, value in changed.items():
                if not (variable in question.digests and self._is_id(variable.get(), value)):
                    variable.set(value)

    def _is_id(self, own: object, theirs: object) -> bool:
        """Whether a value differs from the caller's only by the id of the process."""
        is_alike = isinstance(theirs, int | str | PurePath) and type(own) is type(theirs)
        return is_alike and str(own).replace(str(os.getpid()), str(self._caller)) == str(theirs)
