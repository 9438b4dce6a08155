"""Calling the callbacks, so that one of them can save a checkpoint before the others have run."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from torchbay.checkpoint.agreement import state_digest
from torchbay.checkpoint.states import Stateful, on_host
from torchbay.distributed.collectives import Collectives
from torchbay.errors import CheckpointError
from torchbay.trainer.callbacks.events import HOOKS
from torchbay.trainer.callbacks.monitor import BuiltIn

#: In place of a rank's state: it is still that of the start, as where only rank 0 does the work.
_UNTOUCHED = "untouched"


@attrs.frozen
class Moment:
    """What the callbacks are told of. They share it, so each sees what the others have logged."""

    epoch: int
    step: int
    metrics: Mapping[str, float]
    #: Whether a fit that is resumed before a call has to make that call up.
    is_owed: bool = True


class Dispatcher:
    """Every rank must call each method. `tell` calls one callback's hook with an event."""

    def __init__(
        self,
        callbacks: Sequence[object],
        ranks: Collectives,
        tell: Callable[[object, str, Moment], None],
    ) -> None:
        self._ranks, self._tell = ranks, tell
        #: Under keys that outlast the adding of other kinds.
        self._callbacks: dict[str, object] = {}
        for at, each in enumerate(callbacks):
            kinds = [type(earlier).__name__ for earlier in callbacks[: at + 1]]
            self._callbacks[f"{kinds[-1]}/{kinds.count(kinds[-1]) - 1}"] = each
        keyed = self._callbacks.items()
        self._keys = {hook: [key for key, each in keyed if hasattr(each, hook)] for hook in HOOKS}
        self._stateful = {key: each for key, each in keyed if isinstance(each, Stateful)}
        #: Each call's hook, key and moment. The one that is running is the first.
        self._calls: collections.deque[tuple[str, str, Moment]] = collections.deque()
        self._has_started = False
        self._first_states: dict[str, str | None] = {}
        for key, stateful in self._stateful.items() if ranks.rank else ():
            with contextlib.suppress(AttributeError):  # It sets its state up in on_fit_start.
                self._first_states[key] = state_digest(stateful.state_dict())

    def __iter__(self) -> Iterator[object]:
        return iter(self._callbacks.values())

    def start(self, moment: Moment) -> None:
        """Call ``on_fit_start``, and then make the calls that a loaded checkpoint still owes."""
        hook = "on_fit_start"
        self._calls.extendleft((hook, key, moment) for key in reversed(self._keys[hook]))
        self.call([], moment)
        self._has_started = True

    def call(self, hooks: Sequence[str], moment: Moment, *, without: object = None) -> None:
        """Call each of the hooks in turn, on every callback that has it.

        Our own callbacks go last, unless their metric is there, as another one may log it.
        """
        last: list[tuple[str, str, Moment]] = []
        for hook in hooks:
            for key in self._keys[hook]:
                if (each := self._callbacks[key]) is not without:
                    waits = isinstance(each, BuiltIn) and each.monitor not in moment.metrics
                    (last if waits else self._calls).append((hook, key, moment))
        self._calls += last
        while self._calls:
            hook, key, moment = self._calls[0]
            self._tell(self._callbacks[key], hook, moment)
            self._calls.popleft()

    def finish_logs(self) -> None:
        """If a callback has raised, as to prune a trial, the loggers still get that row."""
        for hook, key, moment in list(self._calls)[1:] if self._has_started else ():
            each = self._callbacks[key]
            # A step's means would need a collective call.
            if isinstance(each, BuiltIn) and not each.monitor and hook != "on_step_end":
                self._tell(each, hook, moment)

    def end(self, moment: Moment, first: int = 0) -> None:
        """Call every ``on_fit_end``, even if one of them raises."""
        # Not an ExitStack, which would cut a hook's error off from the failure before it.
        if first < len(keys := self._keys["on_fit_end"]):
            try:
                self._tell(self._callbacks[keys[first]], "on_fit_end", moment)
            finally:
                self.end(moment, first + 1)

    # Any, from here on: a state holds whatever its owner put there.
    def state(self, *, repeats_call: bool) -> dict[str, Any]:
        """Rank 0's states, those of the other ranks that differ, and the calls that are owed."""
        own = {key: each.state_dict() for key, each in self._stateful.items()}
        owed = [
            {"hook": hook, "callback": key, "moment": (at.epoch, at.step, dict(at.metrics))}
            for hook, key, at in list(self._calls)[0 if repeats_call else 1 :]
            if at.is_owed
        ]
        others = self._differing(own) if self._ranks.world_size > 1 else []
        return {"callbacks": own, "own_callbacks": others, "owed_calls": owed}

    def restore(self, saved: Mapping[str, Any]) -> None:
        rank, size, others = self._ranks.rank, self._ranks.world_size, saved["own_callbacks"]
        own = others[min(rank, len(others)) - 1] if rank and others else {}
        for key, callback in self._stateful.items():
            is_each_ranks = any(isinstance(each.get(key), Mapping) for each in others)
            if is_each_ranks and len(others) + 1 != size:
                raise CheckpointError(
                    f"the {key.partition('/')[0]} had another state on each of {len(others) + 1} "
                    f"ranks, and this fit has {size}; use as many, or leave that callback out"
                )
            state = own.get(key, saved["callbacks"].get(key, _UNTOUCHED))
            if not (isinstance(state, str) and state == _UNTOUCHED):
                callback.load_state_dict(state)
        moments = {each["moment"][:2]: Moment(*each["moment"]) for each in saved["owed_calls"]}
        self._calls = collections.deque(
            (each["hook"], each["callback"], moments[each["moment"][:2]])
            for each in saved["owed_calls"]
            if each["callback"] in self._keys[each["hook"]]
        )

    def _differing(self, own: Mapping[str, Any]) -> list[dict[str, Any]]:
        digests = {key: state_digest(each) for key, each in own.items()}
        first, *others = self._ranks.all_gather(digests)
        keys = [key for key in own if any(theirs.get(key) != first.get(key) for theirs in others)]
        on_hosts = {key: on_host(own[key]) for key in keys}  # Every rank joins in the gathers.
        differing = {
            key: _UNTOUCHED if digests[key] == self._first_states.get(key) else on_hosts[key]
            for key in keys
            if digests[key] != first.get(key)
        }
        return self._ranks.all_gather(differing)[1:]
