"""What a registry holds under a name."""

from __future__ import annotations

from typing import Generic, TypeVar

import attrs

from torchbay.core.lazy import LazySpec
from torchbay.core.spec import Spec

T = TypeVar("T")


@attrs.frozen
class Entry(Generic[T]):
    """One registration."""

    #: The name that it answers to.
    name: str
    #: A line for people.
    description: str
    #: Who supplied it: ``built-in``, an installed package, or the factory's qualified name.
    origin: str
    _source: Spec[T] | LazySpec[T]

    @property
    def spec(self) -> Spec[T]:
        """How to build it. For a lazy or installed entry, the first read imports it."""
        return self._source if isinstance(self._source, Spec) else self._source.resolve()
