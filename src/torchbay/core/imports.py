"""Taking back what a plugin's module did to any registry before its import failed.

Python runs a failed module again at the next import. Its old names would then clash with its new
ones, and that error would hide the real one. A module that it imported in full is not run again,
so what that one registered stays.
"""

import contextlib
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple


class _Change(NamedTuple):
    module: ModuleType
    subject: object
    #: It may be called more than once.
    undo: Callable[[], None]

    @property
    def has_failed(self) -> bool:
        return sys.modules.get(self.module.__name__) is not self.module


#: For each thread that is importing a plugin, the changes that it has made so far.
_changes: dict[int, list[_Change]] = {}


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Undo, on exit, the changes made inside by modules that failed."""
    thread = threading.get_ident()
    is_outermost = thread not in _changes
    _changes.setdefault(thread, [])
    try:
        yield
    finally:
        undo_failed()
        if is_outermost:
            del _changes[thread]


def record(subject: object, undo: Callable[[], None]) -> None:
    """Note a change, if a plugin's import is making it."""
    changes = _changes.get(threading.get_ident())
    if changes is None:
        return
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame and (module := sys.modules.get(frame.f_globals.get("__name__", ""))):
        changes.append(_Change(module, subject, undo))


def undo_failed() -> None:
    """For every thread, since one that waited for a failing import at once begins its own."""
    for changes in list(_changes.values()):
        for change in changes[::-1]:
            if change.has_failed:
                change.undo()


def wait_for(subject: object) -> bool:
    """Wait for any import that registered this, and return whether it went well."""
    pending = [each for changes in list(_changes.values()) for each in changes[:]]
    for change in pending:
        if change.subject is subject:
            # The thread that began the import reports its error.
            with contextlib.suppress(Exception), importing():
                importlib.import_module(change.module.__name__)
            return not change.has_failed
    return True
