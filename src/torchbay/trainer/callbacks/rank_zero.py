"""`rank_zero_only`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import attrs

from torchbay.checkpoint.states import Stateful
from torchbay.core.messages import package_of
from torchbay.distributed.groups import running_alone
from torchbay.errors import MisconfigurationException
from torchbay.launch.clusters import detect_cluster
from torchbay.trainer.callbacks.events import HOOKS, Callback, Event, checked_callbacks


def rank_zero_only(callback: Callback) -> Callback:
    """Call `callback` on rank 0 alone. It stays in this process, so it need not pickle.

    It must make no collective call, and so cannot save a checkpoint, but it may request a stop.
    Its ``state_dict`` is saved and resumed under its own class's name.
    """
    checked_callbacks([callback])
    if isinstance(callback, _Wrapper):
        return callback
    name = type(callback).__name__
    if any(package_of(kind) == "torchbay" for kind in type(callback).__mro__):
        raise MisconfigurationException(
            f"rank_zero_only({name}(...)): torchbay's own callbacks need every rank, and write on "
            "rank 0 only. Pass it as it is."
        )
    hooks = [hook for hook in HOOKS if hasattr(callback, hook)]
    if (cluster := detect_cluster()) and cluster.rank:
        return _stand_in(name, hooks)
    members: dict[str, object] = {hook: _calling(callback, hook) for hook in hooks}
    members["__reduce__"] = lambda self: (_stand_in, (name, hooks))
    members["__copy__"] = members["__deepcopy__"] = lambda self, memo=None: self
    if isinstance(callback, Stateful):
        members["state_dict"] = lambda self: callback.state_dict()
        members["load_state_dict"] = lambda self, state: callback.load_state_dict(state)
    return _instance(name, members)


class _Wrapper:
    """On every rank it has the callback's class name and hooks, by which the ranks stay in step."""

    def __repr__(self) -> str:
        return f"rank_zero_only({type(self).__name__}(...))"


def _instance(name: str, members: dict[str, object]) -> Callback:
    members = {"on_fit_start": lambda self, event: None, **members}
    made: Callback = type(name, (_Wrapper,), members)()
    return made


def _calling(callback: Callback, hook: str) -> Callable[[_Wrapper, Event], None]:
    name = f"rank_zero_only({type(callback).__name__}(...))"

    def refuse_to_save(path: Path) -> NoReturn:
        raise MisconfigurationException(
            f"{name} cannot save {path}, because every rank must call save_checkpoint. Save from "
            "a callback that runs on every rank."
        )

    def call(self: _Wrapper, event: Event, /) -> None:
        if event.worker.is_main:
            with running_alone(name):
                getattr(callback, hook)(attrs.evolve(event, save=refuse_to_save))

    return call


def _stand_in(name: str, hooks: Sequence[str]) -> Callback:
    def skip(self: _Wrapper, event: Event, /) -> None:
        if event.worker.is_main:
            raise MisconfigurationException(
                f"{self!r} stays in the script's process, but this strategy runs rank 0 in a new "
                "one. Pass a callback that opens its writer in on_fit_start, if "
                "event.worker.is_main."
            )

    return _instance(name, dict.fromkeys(["on_fit_start", *hooks], skip))
