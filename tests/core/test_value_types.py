"""A value that is certainly of the wrong type is refused, and any other passes."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
import numpy as np
import pydantic
import pytest
from typing_extensions import TypeAliasType

from torchbay import REQUIRED, ContractError, Registry, Spec

Size = TypeAliasType("Size", int | None)


class Mode(enum.Enum):
    FAST = "fast"


def taking(hint):
    def make(a):
        return [a]

    make.__annotations__ = {"a": hint}
    return make


def doors(factory, value, good=REQUIRED):
    """Every way to give the init param `a`, each as a function that builds."""
    registry = Registry(object)
    registry.register("late", factory, a=REQUIRED)
    if good is not REQUIRED:
        registry.create("late", a=good)  # What has passed once must not let another value through.

    def get(register):
        with registry.isolated():
            register()
            return registry.get("x")

    return [
        lambda: get(lambda: registry.register("x", a=value)(factory)),
        lambda: get(lambda: registry.register("x", factory, a=value)),
        lambda: get(lambda: registry.add("x", Spec(factory, {"a": value}))),
        lambda: Spec.of(factory, value).build(),
        lambda: registry["late"].spec.replace(a=value).build(),
        lambda: registry.create("late", a=value),
    ]


CASES = [
    (int, [1, True, np.int64(1), np.uint8(1)], ["1", 1.0, None, [1], (1,), {}, Mode.FAST]),
    (float, [1.5, 1, np.float32(1), np.float64(1), np.int8(1), Fraction(1, 2)], ["1", 1j]),
    (complex, [1j, 1.5, 1], ["1"]),
    (bool, [True, np.bool_(True)], [1, "true"]),
    (str, ["a", np.str_("a"), Path("a")], [1, b"a"]),
    (bytes, [b"a", bytearray(1)], ["a"]),
    (Literal["a", 1], ["a", 1, np.str_("a"), np.int64(1)], ["b", True, 1.0, 2]),
    (Literal[Mode.FAST], [Mode.FAST], ["fast"]),
    (Mode, [Mode.FAST], ["fast"]),
    (int | None, [1, None], ["1"]),
    (list[float], [[1.5, 1], [], (1,), [np.float32(1)], np.ones(1)], [["1"], 1, "1", [[1]]]),
    (list[list[int]] | list[str], [[[1]], ["a"]], [[[1], "a"], [["a"]]]),
    ("list[int] | Literal['auto']", ["auto", [1]], ["atuo"]),
    (Annotated[int, "a note"], [1], ["1"]),
    (Size, [None], ["1"]),
    *(
        (hint, ["1", 1, None], [])
        for hint in (Any, Path, Sequence[int], list[Path], int | Path, "Unknown | int", "1 / 0")
    ),
]


@pytest.mark.parametrize(("hint", "right", "wrong"), CASES, ids=lambda each: repr(each)[:30])
def test_every_door_judges_alike_and_changes_nothing(hint, right, wrong):
    for value in right:
        assert {repr(build()) for build in doors(taking(hint), value)} == {repr([value])}
    for value in wrong:
        for build in doors(taking(hint), value, good=right[0]):
            with pytest.raises(ContractError, match='Argument "a" to "make" has incompatible'):
                build()


@pytest.mark.parametrize(
    ("hint", "value", "said"),
    [
        (int, "1", '"str"; expected "int"'),
        (int | None, 0.5, '"float"; expected "int | None"'),
        (list[int], [1, None], '"list[int | None]"; expected "list[int]"'),
        (Literal["a", "b"], "c", "\"Literal['c']\"; expected \"Literal['a', 'b']\""),
    ],
)
def test_the_words_are_mypys(hint, value, said):
    with pytest.raises(ContractError) as caught:
        Spec.of(dataclasses.make_dataclass("Sota", [("a", hint)]), a=value)
    assert str(caught.value).endswith(f'Argument "a" to "Sota" has incompatible type {said}')


def test_a_factory_that_converts_its_values_is_left_to_do_so():
    @attrs.frozen
    class Converted:
        a: int = attrs.field(converter=int)

    class Validated:
        @pydantic.validate_call
        def __init__(self, a: int):
            self.a = a

    model = pydantic.create_model("Model", a=(int, ...))
    for factory in (Converted, Validated, model, functools.partial(model)):
        assert Spec.of(factory, a="1").build().a == 1


def test_a_default_passes_and_kwargs_follow_their_annotation():
    def factory(size: int = None, **counts: int):  # noqa: RUF013 - as older code is written
        return size, counts

    assert Spec.of(factory, size=None, a=1).build() == (None, {"a": 1})
    with pytest.raises(ContractError, match='Argument "a" to "factory"'):
        Spec.of(functools.partial(factory, 1), a="1")
