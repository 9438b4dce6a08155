"""Calling the callbacks, so that one of them can save a checkpoint before the others have run."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from torchbay.checkpoint.states import Stateful
from torchbay.trainer.callbacks.events import HOOKS, Event

#: Makes the event for an epoch, a step and their metrics.
MakeEvent: TypeAlias = Callable[[int, int, Mapping[str, float]], Event]


@attrs.define
class _Call:
    hook: str
    callback: str
    event: Event
    #: Whether a fit that is resumed before this call has to make it up.
    is_owed: bool


class Dispatcher:
    def __init__(self, callbacks: Sequence[object], make_event: MakeEvent) -> None:
        self._callbacks, self._make_event = _keyed(callbacks), make_event
        self._hooks: dict[str, dict[str, Callable[[Event], object]]] = {
            hook: {
                key: getattr(each, hook)
                for key, each in self._callbacks.items()
                if hasattr(each, hook)
            }
            for hook in HOOKS
        }
        self._waiting: collections.deque[_Call] = collections.deque()

    def has(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def call(self, hooks: Sequence[str], event: Event, *, is_owed: bool = True) -> None:
        """Call each of the hooks in turn, on every callback that has it."""
        self._waiting += (_Call(h, key, event, is_owed) for h in hooks for key in self._hooks[h])
        while self._waiting:
            call = self._waiting.popleft()
            self._hooks[call.hook][call.callback](call.event)

    def start(self, event: Event) -> None:
        """Call ``on_fit_start``, and then make the calls that a loaded checkpoint still owes."""
        starts = [_Call("on_fit_start", key, event, False) for key in self._hooks["on_fit_start"]]
        self._waiting.extendleft(reversed(starts))
        self.call([], event)

    def end(self, event: Event) -> None:
        """Call every ``on_fit_end``, even if one of them raises."""
        _call_all(list(self._hooks["on_fit_end"].values()), event)

    # Any, in the four: a state holds whatever its owner put there.
    def states(self) -> dict[str, Any]:
        return {key: each.state_dict() for key, each in self._stateful().items()}

    def owed(self) -> list[dict[str, Any]]:
        return [
            {
                "hook": call.hook,
                "callback": call.callback,
                "moment": (call.event.epoch, call.event.step, dict(call.event.metrics)),
            }
            for call in self._waiting
            if call.is_owed
        ]

    def restore(self, states: Mapping[str, Any], owed: Sequence[Mapping[str, Any]]) -> None:
        for key, callback in self._stateful().items():
            if key in states:
                callback.load_state_dict(states[key])
        self._waiting = collections.deque(
            _Call(each["hook"], each["callback"], self._make_event(*each["moment"]), True)
            for each in owed
            if each["callback"] in self._hooks[each["hook"]]
        )

    def _stateful(self) -> dict[str, Stateful]:
        return {key: each for key, each in self._callbacks.items() if isinstance(each, Stateful)}


def _call_all(hooks: Sequence[Callable[[Event], object]], event: Event) -> None:
    """Not an ExitStack, which would cut a hook's error off from the failure before it."""
    if hooks:
        try:
            hooks[0](event)
        finally:
            _call_all(hooks[1:], event)


def _keyed(callbacks: Sequence[object]) -> dict[str, object]:
    """The callbacks under keys that outlast the adding of other kinds."""
    seen: collections.Counter[str] = collections.Counter()
    keyed = {}
    for callback in callbacks:
        kind = type(callback).__name__
        keyed[f"{kind}/{seen[kind]}"] = callback
        seen[kind] += 1
    return keyed
