import collections
import pickle
import time
from typing import Any

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchbay import ContractError, Registry, Spec

Pair = collections.namedtuple("Pair", ["first", "second"])


class Tags(list):
    def __init__(self, items):
        super().__init__(items)
        self.label = "tags"


class Doubling(dict):
    """What is put in through its methods does not come out."""

    def __setitem__(self, key, value):
        super().__setitem__(key, [value, value])

    def update(self, *args, **kwargs):
        raise TypeError


class Growing(dict):
    """Even asking it for ``__deepcopy__`` changes it."""

    def __getattr__(self, name):
        return self.setdefault(name, Growing())


class Labels(set): ...


class Logged(list):
    """It has state that a shallow copy would share."""

    def __init__(self, items):
        super().__init__(items)
        self.log = []

    def append(self, item):
        self.log.append(item)
        super().append(item)

    extend = append


class Slotted(dict):
    __slots__ = ("label",)


class Namespace(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


def nested(lists=(), dicts=()):
    def containers(inner):
        items = st.lists(inner, max_size=3)
        pairs = st.dictionaries(st.text(max_size=2), inner, max_size=3)
        return st.one_of(
            *(items.map(each) for each in (list, tuple, *lists)),
            *(pairs.map(each) for each in (dict, collections.OrderedDict, *dicts)),
            st.builds(Pair, inner, inner),
        )

    sets = st.sets(st.integers(), max_size=2)
    counters = st.text("ab", max_size=4).map(collections.Counter)
    leaves = st.none() | st.integers() | st.text(max_size=3) | sets | sets.map(Labels) | counters
    return st.recursive(leaves, containers, max_leaves=8)


COPIED_DICTS = (Doubling, Growing, lambda pairs: collections.defaultdict(list, pairs))
copied = nested([Tags], COPIED_DICTS)
anything = nested([Tags, Logged, collections.deque], [*COPIED_DICTS, Slotted, Namespace])


def echo(first, /, second=2, *, third=3):
    return first, second, third


def portrait(value):
    """All of a value's classes, contents and attributes, as text that later changes leave alone."""
    state = [vars(value)] if isinstance(value, Tags | Logged) else []
    state += [value.default_factory] if isinstance(value, collections.defaultdict) else []
    if isinstance(value, dict):
        return f"{type(value)}{[(key, portrait(each)) for key, each in value.items()]}{state}"
    if isinstance(value, list | tuple | collections.deque):
        return f"{type(value)}({', '.join(map(portrait, value))}){state}"
    return f"{type(value)}{sorted(value) if isinstance(value, set) else value}"


def vandalize(value):
    for part in value.values() if isinstance(value, dict) else value:
        if isinstance(part, list | tuple | dict | set):
            vandalize(part)
    if not isinstance(value, tuple):
        value.clear()


def arrivals(value):
    def factory(value: Any):
        return [value]

    registry = Registry(list)
    registry.register("x", factory, value=value)
    yield from (registry.get("x")[0] for _ in range(2))
    yield registry.create("x")[0]
    yield registry["x"].spec.init_params["value"]
    yield Spec.of(factory, None).replace(value=value).build()[0]
    yield registry.from_config({"name": "x"}).build()[0]
    yield registry.from_config({"name": "x", "init_params": {"value": value}}).build()[0]


@given(anything)
def test_any_init_param_arrives_equal_and_the_callers_is_untouched(value):
    before = portrait(value)
    for each in arrivals(value):
        assert each == value
        assert portrait(each) == before
    assert portrait(value) == before


@given(copied)
def test_no_instance_changes_the_callers_value_or_a_later_instance(value):
    before = portrait(value)
    for each in arrivals(value):
        assert portrait(each) == before
        vandalize([each])
    assert portrait(value) == before


@given(copied)
def test_the_caller_cannot_change_a_spec(value):
    before, spec = portrait(value), Spec.of(echo, value)
    vandalize([value])
    assert portrait(spec.build()[0]) == before


def test_cycles_are_kept_and_handles_are_shared():
    value = [handle := object(), time.gmtime(0)]
    value.append(value)
    made = Spec.of(echo, value).build()[0]
    assert made is not value
    assert made[0] is handle
    assert made[1] == time.gmtime(0)
    assert made[2] is made


@given(nested())
def test_a_spec_pickles(value):
    spec = Spec.of(echo, 1, third=value)
    assert pickle.loads(pickle.dumps(spec)) == spec


def test_a_spec_is_frozen():
    spec = Spec.of(echo, 1, 5)
    assert spec.init_params == {"first": 1, "second": 5}
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        spec.factory = print
    with pytest.raises(TypeError):
        spec.init_params["first"] = 2


@pytest.mark.parametrize(
    ("args", "kwargs", "said"),
    [((), {}, "first"), ((1, 2, 3), {}, "no named"), ((1, 2), {"second": 2}, "twice")],
)
def test_a_call_that_cannot_work_is_refused(args, kwargs, said):
    with pytest.raises(ContractError, match=said):
        Spec.of(echo, *args, **kwargs)
