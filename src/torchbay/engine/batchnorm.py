"""Batch normalization over all ranks, with no layer replaced."""

import contextlib
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from torchbay.distributed.batch_norm import SharedStatistics, batch_norm
from torchbay.distributed.fillers import Fillers
from torchbay.distributed.groups import Group


class SyncedBatchNorm(TorchFunctionMode):
    """Redirects the layers' call of ``batch_norm``, so that subclasses keep their own forward."""

    def __init__(self, group: Group, fillers: Fillers, cleanups: contextlib.ExitStack) -> None:
        self._statistics, self._fillers = SharedStatistics(group), fillers
        self._cleanups = cleanups
        self._models: set[nn.Module] = set()
        self._numbers: dict[nn.Module, int] = {}
        #: The numbers of the layers whose forward pass is under way.
        self._active: list[int] = []
        cleanups.push(lambda kind, *_: None if kind else self._statistics.check())

    def add(self, model: nn.Module) -> None:
        self._models.add(model)
        self.follow(model)

    def follow(self, model: nn.Module) -> None:
        """Take on the new layers of a model that was added."""
        for layer in model.modules() if model in self._models else ():
            if isinstance(layer, _BatchNorm) and layer not in self._numbers:
                self._numbers[layer] = len(self._numbers)
                # Functions, not methods: a deep copy of the model must not copy this object.
                entering = layer.register_forward_pre_hook(lambda each, _: self._enter(each))
                leaving = layer.register_forward_hook(
                    lambda each, *_: self._leave(each), always_call=True
                )
                self._cleanups.enter_context(entering)
                self._cleanups.enter_context(leaving)

    def _enter(self, layer: nn.Module) -> None:
        if layer in self._numbers:  # A copy of a layer has its hooks, but is not prepared.
            self._active.append(self._numbers[layer])
            self.__enter__()  # type: ignore[no-untyped-call]

    def _leave(self, layer: nn.Module) -> None:
        if self._active and self._active[-1] == self._numbers.get(layer):
            self._active.pop()
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    # Any: torch's hook for extension is untyped, and passes on whatever it gets.
    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        options = dict(kwargs or {})
        if func is nn.functional.batch_norm and options["training"]:
            del options["training"]
            return batch_norm(
                self._statistics, self._active[-1], self._fillers.is_in_use(), *args, **options
            )
        return func(*args, **options)
