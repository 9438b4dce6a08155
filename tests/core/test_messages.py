"""However absurd a value is, the error is one of ours and it is short."""

import collections
import functools

import pytest

from tests.core.test_registry import Codec, Plain
from torchbay import Registry, Spec, TorchbayError, call_register_accelerators, resolve
from torchbay.core.messages import first_names, short_repr
from torchbay.core.options import flag, positive_number, whole_number


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def absurd_values():
    deep = functools.reduce(lambda inner, _: [inner], range(20_000), [])
    cyclic = {}
    cyclic["self"] = [cyclic]
    doubling = functools.reduce(lambda inner, _: (inner, inner), range(100), ())
    hidden = collections.OrderedDict(a=deep)
    return [deep, cyclic, doubling, hidden, 10**5000, "x " * 10**5, [0] * 10**5, Unprintable()]


DOORS = {
    "whole_number": lambda value: whole_number("n", value, most=9),
    "positive_number": lambda value: positive_number("n", value),
    "flag": lambda value: flag("n", value),
    "Registry": Registry,
    "name": lambda value: Registry(Codec).register(value),
    "factory": lambda value: Registry(Codec).register("x", value),
    "override": lambda value: Registry(Codec).register("x", Plain, override=value),
    "add": lambda value: Registry(Codec).add("x", value),
    "add_lazy": lambda value: Registry(Codec).add_lazy("x", value),
    "create": lambda value: Registry(Codec).create(value),
    "from_config": lambda value: Registry(Codec).from_config({"name": value}),
    "Spec.of": lambda value: Spec.of(Plain, 1, 2, value),
    "accelerator": resolve,
    "devices": lambda value: resolve("cpu", value),
    "registry": lambda value: resolve(registry=value),
    "module": call_register_accelerators,
}


@pytest.mark.parametrize("door", DOORS)
def test_an_absurd_value_gets_a_short_error(door):
    for value in absurd_values():
        with pytest.raises(TorchbayError) as caught:
            DOORS[door](value)
        assert len(str(caught.value)) < 700


def test_an_init_param_too_deep_to_copy_is_named():
    with pytest.raises(TorchbayError, match="'seen' is nested too deeply"):
        Spec.of(Plain, seen=absurd_values()[0])


@pytest.mark.parametrize("value", [2**64, -1.5, "it's", [0, (1,), {"a": None}], range(10**12)])
def test_an_ordinary_value_is_shown_whole(value):
    assert short_repr(value) == repr(value)


def test_limits_are_inclusive():
    assert (whole_number("n", 9, most=9), positive_number("n", 9, most=9)) == (9, 9.0)
    with pytest.raises(TorchbayError, match=r"n=10: .* from 1 to 9"):
        whole_number("n", 10, most=9)
    with pytest.raises(TorchbayError, match=r"n=9\.5: .* at most 9"):
        positive_number("n", 9.5, most=9)


def test_a_list_of_names_says_when_some_are_left_out():
    assert first_names(list("abcde")) == "a, b, c, d, e"
    assert first_names(list("abcdef")) == "a, b, c, d, e, and more"
    assert first_names(list("abc"), most=2) == "a, b, and more"
