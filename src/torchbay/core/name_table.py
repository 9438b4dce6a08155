"""A registry's state: which registration holds each name, and how installed plugins join."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from torchbay.core.contract import Contract
from torchbay.core.entry import Entry
from torchbay.core.entry_points import Plugin, discover
from torchbay.core.lazy import LazySpec, Target
from torchbay.core.messages import did_you_mean, qualified_name, short_repr, warn
from torchbay.core.registration import Registration
from torchbay.core.spec import Spec
from torchbay.core.validation import validate_import, validate_spec
from torchbay.errors import MisconfigurationException, UnknownNameError

T = TypeVar("T")

_MOST_NAMES_SHOWN = 40


class NameTable(Generic[T]):
    """The base of `Registry`, which adds the public calls."""

    _entry_class: type[Entry[T]] = Entry

    def __init__(self, contract: Contract, entry_points: str | None) -> None:
        self._contract = contract
        self._unread_group = entry_points
        self._registrations: dict[str, Registration[T]] = {}
        # Only entries whose product has passed its check; `get` reads this without the lock.
        self._builders: dict[str, Callable[[], T]] = {}
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, object]:
        with self._lock:
            registrations = dict(self._all())
            return vars(self) | {"_registrations": registrations, "_builders": {}, "_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _all(self) -> dict[str, Registration[T]]:
        """The registrations, for reading: the first call adds the installed plugins."""
        if self._unread_group is not None:
            self._add_plugins()
        return self._registrations

    def _entries(self) -> dict[str, Entry[T]]:
        with self._lock:
            return {name: each.entry for name, each in self._all().items()}

    def _find(self, name: object) -> Registration[T]:
        # A caller without a type checker may pass something unhashable.
        registration = self._all().get(name) if isinstance(name, str) else None
        if registration is None:
            raise self._unknown(name)
        return registration

    def _add_plugins(self) -> None:
        with self._lock:
            if self._unread_group is None:
                return
            found = discover(self._unread_group)
            problems = list(found.problems)
            for plugin in found.plugins:
                try:
                    self._add_plugin(plugin)
                except MisconfigurationException as error:
                    problems.append(
                        f"The plugin {plugin.name!r} of {plugin.origin} is ignored: {error}"
                    )
            self._unread_group = None
        for problem in problems:  # Last, because a filter may turn a warning into an error.
            warn(problem)

    def _add_plugin(self, plugin: Plugin) -> None:
        name, taken = plugin.name, self._registrations.get(plugin.name)
        if taken is None:
            self._check_name(name)
            self._put(name, plugin.description, plugin.origin, self._lazy(name, plugin))
        elif isinstance(taken.source, Spec) and plugin.provides(taken.source.factory):
            description = taken.entry.description or plugin.description
            self._put(name, description, plugin.origin, taken.source)
        elif not taken.is_override:
            raise MisconfigurationException(
                f"that name belongs to {taken.owner}. Rename the entry point."
            )

    def _restore(self, registrations: dict[str, Registration[T]]) -> None:
        with self._lock:
            self._registrations, self._builders = registrations, {}

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock:
            before = dict(self._all())
            try:
                yield
            except BaseException:
                self._restore(before)
                raise

    def _check_name(self, name: object) -> None:
        if callable(name):
            raise MisconfigurationException(
                f"register needs a name first, but got {qualified_name(name)}. "
                'Write @registry.register("name") or registry.register("name", factory).'
            )
        if not is_word(name) or ":" in str(name):
            raise MisconfigurationException(
                f"{short_repr(name)} cannot be a name: a name is a non-empty string with no white "
                "space or ':'. Choose one such as 'my_chip'."
            )

    def _insert(self, name: str, spec: Spec[T], description: str, override: bool) -> None:
        validate_spec(self._contract, name, spec)
        with self._lock:
            taken = self._registrations.get(name)
            if taken is None or override:
                self._put(name, description, qualified_name(spec.factory), spec, override)
            elif isinstance(taken.source, LazySpec) and taken.source.adopt(spec):
                entry = taken.entry
                self._put(name, description or entry.description, entry.origin, taken.source)
            else:
                raise taken.clash_with(spec.factory)

    def _lazy(self, name: str, target: Target) -> LazySpec[T]:
        return LazySpec(target, functools.partial(validate_import, self._contract, name))

    def _put(
        self,
        name: str,
        description: str,
        origin: str,
        source: Spec[T] | LazySpec[T],
        override: bool = False,
    ) -> None:
        entry = self._entry_class(name, description, origin, source)
        self._registrations[name] = Registration(self._contract, entry, source, override)
        self._builders.pop(name, None)

    def _unknown(self, name: object) -> UnknownNameError:
        names = list(self._entries())
        shown = ", ".join(names[:_MOST_NAMES_SHOWN]) or "none"
        more = len(names) - _MOST_NAMES_SHOWN
        return UnknownNameError(
            f"No {self._contract.interface.__name__} is registered as {short_repr(name)}."
            f"{did_you_mean(name, names)} Register it first, or use one of the registered names: "
            f"{shown}{f' and {more} more' if more > 0 else ''}."
        )


def is_word(value: object) -> bool:
    return isinstance(value, str) and value.split() == [value]
