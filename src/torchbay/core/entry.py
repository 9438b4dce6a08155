"""What a registry holds under a name."""

from __future__ import annotations

from typing import Generic, TypeVar

import attrs

from torchbay.core.lazy import LazySpec
from torchbay.core.spec import Spec

T = TypeVar("T")


@attrs.frozen
class Entry(Generic[T]):
    """What a registry holds under one name."""

    #: The registered name.
    name: str
    #: A one-line description, which may be empty.
    description: str
    #: Who supplied it: ``built-in``, an installed package, or the factory's name or import path.
    origin: str
    _source: Spec[T] | LazySpec[T]

    @property
    def spec(self) -> Spec[T]:
        """How to build it. For a lazy or installed entry, the first read imports it."""
        return self._source if isinstance(self._source, Spec) else self._source.resolve()
