"""Sending what workers log to the caller's handlers, and giving them its warning filters."""

from __future__ import annotations

import logging
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import attrs

Tell: TypeAlias = Callable[[object], None]

_PLAIN = (str, int, float, bool, type(None))


@attrs.frozen
class _LoggerSetup:
    name: str
    level: int
    propagate: bool
    disabled: bool
    #: The lowest level that one of its handlers takes, or ``None`` if it has none.
    handled_from: int | None


@attrs.frozen
class OutputSetup:
    """The caller's arrangements, in a form that a worker reads without importing anything."""

    loggers: list[_LoggerSetup]
    disabled_level: int
    #: As in `warnings`, but with the category's name.
    filters: Sequence[tuple[str, object, str, object, int]]

    @classmethod
    def current(cls) -> OutputSetup:
        loggers = [
            _LoggerSetup(
                each.name,
                each.level,
                each.propagate,
                each.disabled,
                min((handler.level for handler in _real_handlers(each)), default=None),
            )
            for each in _loggers()
        ]
        filters = [
            (action, message, _name(category), module, line)
            for action, message, categories, module, line in warnings.filters
            for category in (categories if isinstance(categories, tuple) else [categories])
        ]
        return cls(loggers, logging.root.manager.disable, filters)

    def forward_logging(self, tell: Tell) -> None:
        logging.disable(self.disabled_level)
        for setup in self.loggers:
            logger = logging.getLogger(setup.name)
            logger.propagate, logger.disabled = setup.propagate, setup.disabled
            if logger.level != setup.level:
                logger.setLevel(setup.level)
            # Those that an import has added here are among the caller's, unless it removed them.
            for handler in _real_handlers(logger):
                logger.removeHandler(handler)
            if setup.handled_from is not None:
                logger.addHandler(_Forwarder(setup.name, setup.handled_from, tell))

    def filter_warnings(self) -> None:
        warnings.resetwarnings()
        # Not `filterwarnings`, which cannot make the exact matches that Python's defaults have.
        filters: list[object] = vars(warnings)["filters"]
        for action, message, name, module, line in self.filters:
            filters.append((action, message, _ByName(name, (Warning,), {}), module, line))


@attrs.frozen
class Logged:
    #: The logger whose handlers are due, which may be above the record's own.
    logger: str
    fields: dict[str, object]

    def handle(self) -> None:
        """In the caller."""
        record = logging.makeLogRecord(self.fields)
        if logging.getLogger(record.name).filter(record):
            for handler in logging.getLogger(self.logger).handlers:
                if record.levelno >= handler.level:
                    handler.handle(record)


class _Forwarder(logging.Handler):
    def __init__(self, logger: str, level: int, tell: Tell) -> None:
        super().__init__(level)
        self._logger, self._tell = logger, tell

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # It fills in `message` and `exc_text`.
            done = {"msg": record.message, "args": None, "exc_info": None}
            fields = {name: _portable(value) for name, value in (vars(record) | done).items()}
            self._tell(Logged(self._logger, fields))
        except Exception:  # noqa: BLE001 - as in any handler, this prints it
            self.handleError(record)


class _ByName(type):
    """Stands for a class of warnings whose module may never be imported here."""

    def __subclasscheck__(cls, other: type) -> bool:
        return cls.__name__ in map(_name, other.__mro__)


def _name(kind: type) -> str:
    return kind.__name__ if isinstance(kind, _ByName) else f"{kind.__module__}:{kind.__qualname__}"


def _portable(value: object, depth: int = 4) -> object:
    """A record's extra field: itself if it is plain data, or else its text."""
    if type(value) in _PLAIN:
        return value
    if depth and isinstance(value, dict):
        return {_portable(key, 0): _portable(each, depth - 1) for key, each in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_portable(each, depth - 1) for each in value]
    return float(value) if isinstance(value, numbers.Real) else str(value)


def _loggers() -> Iterator[logging.Logger]:
    yield logging.root
    for each in list(logging.root.manager.loggerDict.values()):
        if isinstance(each, logging.Logger):
            yield each


def _real_handlers(logger: logging.Logger) -> list[logging.Handler]:
    return [each for each in logger.handlers if type(each) is not logging.NullHandler]
