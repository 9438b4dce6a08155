"""Unpacking a task in a worker, and making the worker look as the script left its own process."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import PurePath

import attrs
import torch

from torchbay.launch import pickling
from torchbay.launch.child import Channel
from torchbay.launch.module_state import Answer, Question, Variable, digests_of, variables_of
from torchbay.launch.output import OutputSetup
from torchbay.launch.patches import Patches
from torchbay.launch.pickling import Payload
from torchbay.launch.refusals import NotSentError
from torchbay.launch.sources import Finder, Source


@attrs.frozen
class TaskMessage:
    """A task, and all that it needs of the caller's process."""

    imports: Sequence[str]
    #: The module that provides the device, or "".
    provider: str
    sources: dict[str, Source]
    output: OutputSetup
    patches: Patches
    #: Holds the backend, and a function from a rank to its device. A server has neither.
    placement: Payload | None
    #: Holds the task, torch's settings, and the modules' variables that the task shares.
    payload: Payload


class Receiver:
    """In the worker."""

    def __init__(self, rank: int, channel: Channel, arena: int) -> None:
        self._rank, self._channel, self._arena, self._caller = rank, channel, arena, os.getppid()
        self._finder = Finder(self._sync_variables)
        sys.meta_path.insert(0, self._finder)
        self._shared: dict[Variable, object] = {}
        self._device: torch.device | None = None

    def unpack(self, message: TaskMessage) -> Callable[..., object]:
        output, tell = message.output, self._channel.tell
        self._finder.sources, self._finder.provider = message.sources, message.provider
        output.forward_logging(tell)  # So that basicConfig in an import opens no file again.
        with self._finder.importing():
            for name in (*message.imports, *message.patches.modules):
                importlib.import_module(name)
            if message.placement:
                ((_, device_of),) = pickling.load(message.placement, self._arena)
                self._device = device_of(self._rank)
            loaded = pickling.load(message.payload, self._arena, self._device)
            task: Callable[..., object] = loaded[0]
            settings, self._shared = loaded[1:]
        settings.apply()
        message.patches.apply(self._device)
        if message.placement:
            message.patches.require_rest()
        output.forward_logging(tell)
        output.filter_warnings()
        return task

    def _sync_variables(self, modules: Sequence[str]) -> None:
        has_read_rank = self._finder.has_read_rank
        digests = digests_of(modules, without=() if has_read_rank else self._shared)
        answer = self._channel.ask(Question(tuple(modules), digests, has_read_rank))
        if isinstance(answer, NotSentError):
            raise answer
        assert isinstance(answer, Answer)
        with self._finder.importing():
            own = variables_of(modules)
            known = [*self._shared.values(), *map(own.get, answer.alike)]
            (changed,) = pickling.load(answer.payload, self._arena, self._device, known)
            shared = {each: value for each, value in self._shared.items() if each.module in modules}
            for variable, value in (changed | shared).items():
                is_present = variable in digests
                if variable not in answer.kept and not (
                    is_present and self._is_id(variable, value)
                ):
                    variable.set(value)

    def _is_id(self, variable: Variable, theirs: object) -> bool:
        """Whether the variable differs from the caller's only by the id of the process."""
        own = variable.get() if isinstance(theirs, int | str | PurePath) else None
        is_alike = own is not None and type(own) is type(theirs)
        return is_alike and str(own).replace(str(os.getpid()), str(self._caller)) == str(theirs)
