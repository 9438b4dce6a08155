"""Calling the callbacks, so that one of them can save a checkpoint before the others have run."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from torchbay.checkpoint.agreement import state_digest
from torchbay.checkpoint.states import Stateful, on_host
from torchbay.distributed.collectives import Collectives
from torchbay.errors import CheckpointError
from torchbay.trainer.callbacks.events import HOOKS, Event
from torchbay.trainer.callbacks.monitor import BuiltIn

#: In place of a rank's state: it is still that of the start, as where only rank 0 does the work.
_UNTOUCHED = "untouched"
_ROW_HOOKS = ("on_validation_end", "on_epoch_end")


@attrs.frozen
class Moment:
    """What the callbacks are told of. They share it, so each sees what the others have logged."""

    epoch: int
    step: int
    metrics: Mapping[str, float]
    #: Whether a fit that is resumed before a call has to make that call up.
    is_owed: bool = True


@attrs.frozen
class _Call:
    hook: str
    callback: str
    moment: Moment
    has_waited: bool = False


class Dispatcher:
    """Every rank must call each method. `run` calls one callback's hook with an event."""

    def __init__(
        self,
        callbacks: Sequence[object],
        ranks: Collectives,
        run: Callable[[Callable[[Event], object], str, Moment], None],
    ) -> None:
        self._callbacks, self._ranks, self._run = _keyed(callbacks), ranks, run
        self._hooks: dict[str, dict[str, Callable[[Event], object]]] = {
            hook: {
                key: getattr(each, hook)
                for key, each in self._callbacks.items()
                if hasattr(each, hook) and (hook in HOOKS or isinstance(each, BuiltIn))
            }
            for hook in (*HOOKS, "forget_scores", "fork", "amend")
        }
        self._waiting: collections.deque[_Call] = collections.deque()
        self._running: _Call | None = None
        #: The loggers that have come before a callback which logs a metric.
        self._late: set[str] = set()
        self._first_states = self._digests() if ranks.rank else {}

    def has(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    @property
    def is_in_built_in(self) -> bool:
        return self._running is not None and isinstance(
            self._callbacks[self._running.callback], BuiltIn
        )

    def call(self, hooks: Sequence[str], moment: Moment, *, without: object = None) -> None:
        """Call each of the hooks in turn, on every callback that has it."""
        calls = (_Call(hook, key, moment) for hook in hooks for key in self._hooks[hook])
        self._waiting += (each for each in calls if self._callbacks[each.callback] is not without)
        written: dict[str, tuple[Moment, set[str]]] = {}
        while self._waiting:
            call = self._running = self._waiting.popleft()
            if not call.has_waited and self._goes_last(call):
                self._waiting.append(attrs.evolve(call, has_waited=True))
            else:
                self._run(self._hooks[call.hook][call.callback], call.hook, call.moment)
                if call.callback in self._hooks["amend"] and call.hook in _ROW_HOOKS:
                    written[call.callback] = call.moment, set(call.moment.metrics)
            self._running = None
        for key, (past, names) in written.items():
            if added := {name: past.metrics[name] for name in past.metrics if name not in names}:
                self._late.add(key)
                self._run(self._hooks["amend"][key], "amend", attrs.evolve(past, metrics=added))

    def start(self, moment: Moment, *, is_fork: bool) -> None:
        """Call ``on_fit_start``, and then make the calls that a loaded checkpoint still owes."""
        for hook in self._hooks["fork"].values() if is_fork else ():
            self._run(hook, "fork", moment)
        starts = [_Call("on_fit_start", key, moment, True) for key in self._hooks["on_fit_start"]]
        self._waiting.extendleft(reversed(starts))
        self.call([], moment)

    def forget_validation_scores(self, moment: Moment, unchanged: Iterable[str]) -> None:
        """`unchanged` are the prefixes of the loaders whose scores still hold."""
        valid = ("train/", *unchanged)
        for key, hook in self._hooks["forget_scores"].items():
            callback = self._callbacks[key]
            if isinstance(callback, BuiltIn) and not callback.monitor.startswith(valid):
                self._run(hook, "forget_scores", moment)

    def end(self, moment: Moment) -> None:
        """Call every ``on_fit_end``, even if one of them raises."""
        self._end(list(self._hooks["on_fit_end"].values()), moment)

    # Any, from here on: a state holds whatever its owner put there.
    def states(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Rank 0's states, and for each further rank those that differ from them."""
        own = {key: each.state_dict() for key, each in self._stateful().items()}
        if self._ranks.world_size == 1:
            return own, []
        digests = {key: state_digest(each) for key, each in own.items()}
        first, *others = self._ranks.all_gather(digests)
        keys = [key for key in own if any(theirs.get(key) != first.get(key) for theirs in others)]
        on_hosts = {key: on_host(own[key]) for key in keys}
        differing = {
            key: _UNTOUCHED if digests[key] == self._first_states.get(key) else on_hosts[key]
            for key in keys
            if digests[key] != first.get(key)
        }
        return own, self._ranks.all_gather(differing)[1:]

    def owed(self, *, with_running: bool) -> list[dict[str, Any]]:
        running = [self._running] if with_running and self._running else []
        return [
            {
                "hook": call.hook,
                "callback": call.callback,
                "moment": (call.moment.epoch, call.moment.step, dict(call.moment.metrics)),
            }
            for call in (*running, *self._waiting)
            if call.moment.is_owed
        ]

    def restore(
        self,
        states: Mapping[str, Any],
        others: Sequence[Mapping[str, Any]],
        owed: Sequence[Mapping[str, Any]],
    ) -> None:
        rank, size = self._ranks.rank, self._ranks.world_size
        own = others[min(rank, len(others)) - 1] if rank and others else {}
        for key, callback in self._stateful().items():
            is_each_ranks = any(isinstance(each.get(key), Mapping) for each in others)
            if is_each_ranks and len(others) + 1 != size:
                raise CheckpointError(
                    f"the {key.partition('/')[0]} had another state on each of {len(others) + 1} "
                    f"ranks, and this fit has {size}; use as many, or leave that callback out"
                )
            state = own.get(key, states.get(key, _UNTOUCHED))
            if not (isinstance(state, str) and state == _UNTOUCHED):
                callback.load_state_dict(state)
        moments = {each["moment"][:2]: Moment(*each["moment"]) for each in owed}
        self._waiting = collections.deque(
            _Call(each["hook"], each["callback"], moments[each["moment"][:2]])
            for each in owed
            if each["callback"] in self._hooks[each["hook"]]
        )

    def _goes_last(self, call: _Call) -> bool:
        """Our own callbacks wait for the metrics that later ones log."""
        callback = self._callbacks[call.callback]
        if call.callback in self._hooks["amend"]:
            return call.callback in self._late or call.hook == "on_step_end"
        return isinstance(callback, BuiltIn) and callback.monitor not in call.moment.metrics

    def _end(self, hooks: Sequence[Callable[[Event], object]], moment: Moment) -> None:
        """Not an ExitStack, which would cut a hook's error off from the failure before it."""
        if hooks:
            try:
                self._run(hooks[0], "on_fit_end", moment)
            finally:
                self._end(hooks[1:], moment)

    def _stateful(self) -> dict[str, Stateful]:
        return {key: each for key, each in self._callbacks.items() if isinstance(each, Stateful)}

    def _digests(self) -> dict[str, str | None]:
        found = {}
        for key, each in self._stateful().items():
            with contextlib.suppress(AttributeError):  # It sets its state up in on_fit_start.
                found[key] = state_digest(each.state_dict())
        return found


def _keyed(callbacks: Sequence[object]) -> dict[str, object]:
    """The callbacks under keys that outlast the adding of other kinds."""
    seen: collections.Counter[str] = collections.Counter()
    keyed = {}
    for callback in callbacks:
        kind = type(callback).__name__
        keyed[f"{kind}/{seen[kind]}"] = callback
        seen[kind] += 1
    return keyed
