import collections
import dataclasses
import datetime
import enum
import functools
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Final,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    Optional,
    TypeVar,
)

import attrs
import pydantic
import pytest
import tomlkit
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from typing_extensions import TypeAliasType, TypedDict, Unpack

from torchbay import REQUIRED, MisconfigurationException, Registry, Spec, UnknownNameError

if TYPE_CHECKING:
    from fractions import Fraction

T = TypeVar("T")
Port = NewType("Port", int)
Sizes = TypeAliasType("Sizes", list[int])


class Mode(enum.Enum):
    FAST = "fast"
    EXACT = "exact"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Colour(str, enum.Enum):
    RED = "red"


@attrs.frozen
class Warmup:
    steps: int = attrs.field(validator=attrs.validators.ge(0))
    _start: float = 0.0


@dataclasses.dataclass
class Schedule:
    warmup: "Warmup | None" = None
    milestones: list[int] = dataclasses.field(default_factory=list)
    then: "Schedule | None" = None


@attrs.frozen
class Decay:
    steps: int = attrs.field(converter=int)


@attrs.frozen
class Box(Generic[T]):
    items: list[T]


class Point(NamedTuple):
    x: int
    y: int = 0


class Limits(TypedDict):
    low: int


class Model(pydantic.BaseModel):
    size: int = pydantic.Field(alias="Size")


def load(factory, given, **registered):
    registry = Registry(object)
    registry.register("x", factory, **registered)
    return registry.from_config({"name": "x", "init_params": given})


def convert(hint, value):
    def factory(value): ...

    factory.__annotations__ = {"value": hint}
    return load(factory, {"value": value}, value=REQUIRED).init_params["value"]


ACCEPTED = [
    (int, [2, "2", " 2 ", 2.0, "2.0", "+2"], 2),
    (int, ["1e3", "1_000", 1e3], 1000),
    (int, ["9007199254740993"], 9007199254740993),
    (float, ["1e-3", 0.001, ".001"], 0.001),
    (float, [1, "1"], 1.0),
    (float, ["inf", float("inf")], float("inf")),
    (Decimal, ["0.1", 0.1], Decimal("0.1")),
    (bool, ["False", "false", "no", "OFF", "0", 0, False], False),
    (bool, ["True", "yes", "1", 1], True),
    (str, [" 007"], " 007"),
    (Port, ["80"], 80),
    (Final[int], ["2"], 2),
    (Annotated[int, "a note"], ["2"], 2),
    (Literal[16, 32], ["16", 16], 16),
    (Literal[1, "1"], ["1"], "1"),
    (Literal[Mode.FAST], ["fast", Mode.FAST], Mode.FAST),
    (Mode, ["fast", "FAST", Mode.FAST], Mode.FAST),
    (Level, [2, "2", "HIGH"], Level.HIGH),
    (Colour, ["red", "RED"], Colour.RED),
    (Path, ["a/b", Path("a/b")], Path("a/b")),
    (Path, ["~/a"], Path.home() / "a"),
    (Path, ["~no such user"], Path("~no such user")),
    (PurePosixPath, ["~/a"], PurePosixPath("~/a")),
    (float | list[float], ["[0,5]", "0, 5", "0.0,5"], [0.0, 5.0]),
    (int | list[int], ["0,1"], [0, 1]),
    (list[float], ["0.1,0.05"], [0.1, 0.05]),
    (list[str], ["1,007"], ["1", "007"]),
    (datetime.date, ["2020-01-02", datetime.date(2020, 1, 2)], datetime.date(2020, 1, 2)),
    (int | None, [None, "None", "null"], None),
    (Optional[Path], ["none"], None),  # noqa: UP045 - the older spelling is another class
    (str | None, ["none"], "none"),
    (Literal["none", "mean"] | None, ["none"], "none"),
    (float | int, ["2", 2], 2),
    (int | float, ["2.5"], 2.5),
    (bool | int, ["1"], 1),
    (int | str, ["2"], "2"),
    (bool | str, ["False", "false", False], False),
    (bool | str, ["no"], "no"),
    (int | Literal["auto"], ["2"], 2),
    (list[int] | int, ["2"], 2),
    (list[int] | int, ["2,", [2]], [2]),
    (list[int], [["1", 2], "1,2", "[1, 2]", "(1, 2)", (1, 2)], [1, 2]),
    (Sizes, ["1,2"], [1, 2]),
    (list[int], ["", "[]"], []),
    (Sequence[str], ["abc", '["abc"]', "[abc]"], ["abc"]),
    (Iterable[bool], [["no"]], [False]),
    (list, ["[1]"], [1]),
    (tuple[float, float], [["0.9", 1], "0.9, 1"], (0.9, 1.0)),
    (tuple[int, ...], [["1"]], (1,)),
    (frozenset[int], [["1"]], frozenset({1})),
    (collections.deque[int], [["1"]], collections.deque([1])),
    (Mapping[int, bool], [{"1": "no"}, '{"1": false}'], {1: False}),
    (dict[str, Any], [{"a": "1"}], {"a": "1"}),
    (Limits, [{"low": "1"}], {"low": 1}),
    (Point, [["1"], {"x": "1"}, "1,0", '{"x": 1}', Point(1)], Point(1)),
    (Warmup, [{"steps": "1", "start": 2}, '{"steps": 1, "start": 2}'], Warmup(1, 2.0)),
    (Schedule, [{"then": {"warmup": {"steps": "3"}}}], Schedule(then=Schedule(Warmup(3)))),
    (Warmup | Decay, [{"steps": 1, "start": 1}, Warmup(1, 1.0)], Warmup(1, 1.0)),
    (Box[int], [{"items": ["1"]}], Box([1])),
    (Model, [{"Size": "1"}], Model(Size=1)),
    (Callable[[], int], [int], int),
    (range, [range(2)], range(2)),
    (Any, ["2"], "2"),
    (object, ["2"], "2"),
]
REFUSED = [
    (int, [2.5, "2.5", True, "", "two", None, [2], "nan", "1.0000000000000000001"], "whole number"),
    (int, ["1e999999999"], "at most 1000 digits"),
    (float, [True, "fast", None], "must be a number"),
    (float, ["0,5"], "no comma"),
    (float | list[float], ["0,5", "0,001", "-1,5e3"], "no comma"),
    (list[float], ["0,001"], "no comma"),
    (tuple[float, float], ["0,001"], "no comma"),
    (int | list[int], ["1,000"], "no comma"),
    (Literal["off", "on"], [False, True], "put it in quotes"),
    (Literal["no", "maybe"] | None, [False], "put it in quotes"),
    (float, ["1e999", 10**400], "too large"),
    (bool, ["maybe", 2, "", None, 1.0], "true or false"),
    (str, [1.1, False, None, ["a"]], "in quotes"),
    (Path, ["", 3], "must be a path"),
    (Literal["min", "max"], ["mni", "MIN"], "one of 'min', 'max'. Did you mean 'min'?"),
    (Literal[1], [True], "one of 1"),
    (Level, [3], "one of 'LOW', 'HIGH'"),
    (int | None, ["x"], "must be a whole number"),
    (int | Literal["auto"], ["atuo"], "fits none of int, Literal['auto']"),
    (list[int], [3, {"1": 2}, None, "[1, [2"], "must be a list"),
    (list[int], ["1,,2"], "value[1]: '' must be a whole number"),
    (tuple[int, int], [[1], [1, 2, 3]], "must have 2 item(s)"),
    (tuple[int, int], [[1, "x"]], "value[1]: 'x'"),
    (dict[str, int], [[("a", 1)], "a=1"], "must be a mapping"),
    (dict[int, int], [{"1": 1, 1: 2}], "two keys"),
    (Limits, [{}], "value.low: this is required"),
    (Limits, [{"low": 1, "high": 2}], "has no key 'high'"),
    (Warmup, [{"steps": -1}], "value: ValueError: 'steps' must be >= 0"),
    (Warmup, [{"step": 1}], "Did you mean 'steps'?"),
    (Decay, [{"steps": 2.5}], "value.steps: 2.5 must be a whole number"),
    (Warmup | Decay, [{"steps": 1}], "fits each of"),
    (Callable[[], int], ["os:getpid"], "a config cannot make one"),
    (type[int], ["builtins.int"], "a config cannot make one"),
    (range, ["2"], "a config cannot make one"),
]


@pytest.mark.parametrize(("hint", "values", "wanted"), ACCEPTED, ids=repr)
def test_a_value_becomes_the_annotated_type(hint, values, wanted):
    # By repr, because 2 == 2.0 and 1 == True.
    assert [repr(convert(hint, value)) for value in values] == [repr(wanted)] * len(values)


@pytest.mark.parametrize(("hint", "values", "said"), REFUSED, ids=lambda each: repr(each)[:40])
def test_a_wrong_value_is_refused_with_the_rule(hint, values, said):
    for value in values:
        with pytest.raises(MisconfigurationException) as caught:
            convert(hint, value)
        assert said in str(caught.value)


def test_every_wrong_value_is_reported_at_once_with_its_path():
    registry = Registry(object)
    registry.register("x", Schedule)
    params = {"warmup": {"start": "soon"}, "milestones": [1, 2.5, "x"], "than": None, 4: 4}
    with pytest.raises(MisconfigurationException) as caught:
        registry.from_config({"name": "x", "init_params": params, "lr": 1})
    assert [line.split(": ")[0] for line in str(caught.value).split("\n  - ")[1:]] == [
        "'lr' is not a key of a config. An init param goes under 'init_params'.",
        "init_params.warmup.start",
        "init_params.warmup.steps",
        "init_params.milestones[1]",
        "init_params.milestones[2]",
        "init_params",
        "init_params",
    ]


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("config.toml", "Parse the file first"),
        ({}, "name: None"),
        ({"nmae": "x"}, "Did you mean 'name'"),
        ({"name": "x", "init-params": {}}, "Did you mean 'init_params'"),
        ({"name": "x", "init_params": [1]}, "must be a mapping"),
    ],
)
def test_a_config_of_the_wrong_shape_is_refused(config, said):
    registry = Registry(object)
    registry.register("x", Schedule)
    with pytest.raises(MisconfigurationException, match=said):
        registry.from_config(config)


def test_a_config_names_only_what_is_registered():
    with pytest.raises(UnknownNameError):
        Registry(object).from_config({"name": "tabnanny:check"})
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize("given", [None, {}])
def test_without_init_params_it_is_the_registered_spec(given):
    assert load(Warmup, given, steps=3) == Spec.of(Warmup, steps=3)


def test_a_real_optimizer_is_configured_and_gets_its_parameters_later():
    import torch

    given = yaml.safe_load("{lr: 1e-3, betas: [0.8, 0.9], amsgrad: 'False', fused: null}")
    spec = load(torch.optim.Adam, given, params=REQUIRED)
    optimizer = spec.replace(params=torch.nn.Linear(1, 1).parameters()).build()
    wanted = {"lr": 0.001, "betas": (0.8, 0.9), "amsgrad": False, "fused": None}
    assert optimizer.defaults.items() >= wanted.items()


def test_without_an_annotation_text_follows_the_registered_value_or_the_default():
    def factory(a, b, scale=1, on=True, betas=(0.1, 0.2), label="", other=None): ...

    given = {"a": "2", "b": "two", "scale": "0.5", "on": "False", "betas": "1,2", "label": "7"}
    spec = load(factory, given | {"other": [1]}, a=1, b=REQUIRED)
    wanted = {"a": 2, "b": "two", "scale": 0.5, "on": False, "betas": (1.0, 2.0), "label": "7"}
    assert spec.init_params == wanted | {"other": [1]}


def test_only_the_annotations_of_given_values_are_evaluated():
    def factory(size: "int" = 1, share: "Fraction | None" = None): ...

    assert load(functools.partial(factory), {"size": "2"}).init_params == {"size": 2}
    with pytest.raises(MisconfigurationException, match=r"share: .*'Fraction'.*TYPE_CHECKING"):
        load(factory, {"share": "1/2"})


def test_names_that_only_type_checkers_see_do_not_spoil_the_rest():
    import torch

    scheduler = torch.optim.lr_scheduler.MultiStepLR  # Its module imports Iterable in that way.
    spec = load(scheduler, {"milestones": "1,2"}, optimizer=REQUIRED, milestones=REQUIRED)
    assert spec.init_params["milestones"] == [1, 2]
    assert convert("float | np.ndarray[int] | Tensor", "0.5") == 0.5
    assert convert("Tensor", torch.int8) is torch.int8


def test_a_keyword_that_is_passed_on_follows_the_base_class():
    class Parent:
        def __init__(self, shuffle: bool = True): ...

    class Child(Parent):
        def __init__(self, **kwargs: Any): ...

    spec = load(Child, {"shuffle": "False", "other": "a"})
    assert spec.init_params == {"shuffle": False, "other": "a"}


def test_a_keyword_that_a_class_method_passes_on_follows_its_class():
    class Net:
        def __init__(self, width: int, causal: bool = True): ...

        @classmethod
        def small(cls, **kwargs):
            return cls(8, **kwargs)

    for factory in (Net.small, functools.partial(Net.small)):
        assert load(factory, {"causal": "false"}).init_params == {"causal": False}


@pytest.mark.parametrize("text", ["false", "True", "2", "1e-3", "-.5"])
def test_text_that_may_be_another_type_is_refused_if_nothing_tells(text):
    def factory(plain=None, **kwargs: Any): ...

    for name in ("plain", "extra"):
        with pytest.raises(MisconfigurationException, match=f"{name}: .*no type to tell"):
            load(factory, {name: text})
        assert load(factory, {name: text}, **{name: ""}).init_params == {name: text}


def test_an_inherited_field_is_evaluated_in_its_own_module():
    child = dataclasses.make_dataclass("Child", [("size", int, 1)], bases=(Schedule,))
    child.__module__ = "json"
    assert load(child, {"warmup": {"steps": "1"}}).build().warmup == Warmup(1)


def test_keywords_follow_the_annotation_of_kwargs():
    def counts(**counts: int): ...
    def limited(**limits: Unpack[Limits]): ...

    assert load(counts, {"a": "1"}).init_params == {"a": 1}
    assert load(limited, {"low": "1"}).init_params == {"low": 1}


class Tags(list): ...


@pytest.mark.parametrize(
    ("value", "hints"),
    [
        (collections.Counter(a=3), [collections.Counter[str], dict[str, float], Mapping]),
        (collections.defaultdict(list, a=[1]), [collections.defaultdict, dict[str, list[int]]]),
        (collections.UserDict(a=1), [collections.UserDict, Mapping[str, int] | None]),
        (collections.deque([1], maxlen=2), [collections.deque[int], Sequence[int]]),
        (Tags(["a"]), [Tags, list[str]]),
        (Point(1, 2), [tuple[int, int], tuple[int, ...]]),
    ],
)
def test_a_container_of_the_programs_keeps_its_class(value, hints):
    for hint in (*hints, Any):
        found = convert(hint, value)
        assert (type(found), repr(found)) == (type(value), repr(value)), hint
    assert type(convert(list[Any], [value])[0]) is type(value)


def test_a_container_whose_items_need_converting_is_converted():
    assert convert(dict[str, int], collections.OrderedDict(a="1")) == {"a": 1}
    assert convert(Sequence[int], OmegaConf.create(["1"])) == [1]
    assert repr(convert(list[bool], Tags([1]))) == "[True]"


def test_a_parsers_containers_become_plain_ones():
    def factory(value): ...

    config = {"value": {"a": [1]}}
    for parsed in (OmegaConf.create(config), tomlkit.parse(tomlkit.dumps(config))):
        found = load(factory, parsed, value=None).init_params["value"]
        assert (type(found), type(found["a"])) == (dict, list)


class Sized(pydantic.BaseModel, extra="allow"):
    size: int = pydantic.Field(0, alias="Size")
    other: int = 0


@dataclasses.dataclass
class Cosine(Schedule):
    floor: float = 0.0


@pytest.mark.parametrize(
    ("hint", "present", "given", "wanted"),
    [
        (Warmup, Warmup(1, 0.5), {"steps": "2"}, Warmup(2, 0.5)),
        (Warmup | None, Warmup(1, 0.5), '{"start": 1}', Warmup(1, 1.0)),
        (Point, Point(1, 2), {"x": 3}, Point(3, 2)),
        (Sized, Sized(Size=1, more=2), {"other": 3}, Sized(Size=1, other=3, more=2)),
        (
            Schedule,
            Cosine(Warmup(1, 0.5), [7], floor=0.1),
            {"warmup": {"steps": 2}},
            Cosine(Warmup(2, 0.5), [7], floor=0.1),
        ),
        (Point | Warmup, Point(1, 2), {"steps": 3}, Warmup(3)),
    ],
)
def test_a_mapping_changes_only_the_fields_that_it_names(hint, present, given, wanted):
    before = repr(present)
    field = dataclasses.field(default_factory=lambda: present)

    def function(value=present): ...

    function.__annotations__ = {"value": hint}
    for factory, registered in [
        (dataclasses.make_dataclass("Registered", [("value", hint)]), {"value": present}),
        (dataclasses.make_dataclass("Made", [("value", hint, field)]), {}),
        (attrs.make_class("Made", {"value": attrs.field(type=hint, factory=lambda: present)}), {}),
        (function, {}),
    ]:
        assert load(factory, {"value": given}, **registered).init_params == {"value": wanted}
    assert repr(present) == before


def test_a_field_that_cannot_be_kept_is_asked_for():
    @attrs.frozen
    class Doubled:
        size: int = attrs.field(converter=lambda size: 2 * size)
        other: int = 0

    @dataclasses.dataclass
    class Forgetful:
        size: dataclasses.InitVar[int] = 1
        other: int = 0

    for present in (Doubled(2), Forgetful(2)):
        holder = dataclasses.make_dataclass("Holder", [("value", type(present))])
        with pytest.raises(MisconfigurationException, match=r"value\.size: .*give it too"):
            load(holder, {"value": {"other": 1}}, value=present)


@dataclasses.dataclass
class Left:
    side: Literal["left"]
    inner: "Left | Right | None" = None
    made: ClassVar[list] = []

    def __post_init__(self):
        self.made.append(self)


@dataclasses.dataclass
class Right:
    side: Literal["right"]
    inner: "Left | Right | None" = None


def test_each_level_of_nested_unions_is_converted_once(monkeypatch):
    monkeypatch.setattr(Left, "made", [])
    value = None
    for _ in range(12):
        value = {"side": "left", "inner": value}
    assert isinstance(convert(Left | Right, value), Left)
    assert len(Left.made) == 12


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated late since 3.14")
def test_an_annotation_that_is_not_defined_spoils_no_other():
    @dataclasses.dataclass
    class Lazy:
        folder: Path = Path()
        share: Fraction | None = None

    assert load(Lazy, {"folder": "a"}).build().folder == Path("a")


def test_absurd_configs_get_a_short_error():
    cyclic, doubling = [], [0] * 1000
    cyclic.append(cyclic)
    for _ in range(20):
        doubling = [doubling, doubling]
    for value in (cyclic, doubling, "[" * 100_000, "x" * 1_000_000, ["x"] * 1000):
        with pytest.raises(MisconfigurationException) as caught:
            convert(list[int], value)
        assert len(str(caught.value)) < 5000


@attrs.frozen
class Job:
    count: int
    rate: float
    shuffle: bool
    label: str
    reduce: Literal["none", "mean"]
    mode: Mode
    folder: Path
    limit: int | None
    betas: tuple[float, float]
    weights: dict[str, float]
    schedule: Schedule


def as_data(value):
    if attrs.has(type(value)):
        fields = attrs.fields(type(value))
        return {each.alias: as_data(getattr(value, each.name)) for each in fields}
    if isinstance(value, Schedule):
        return {key: as_data(each) for key, each in vars(value).items() if each is not None}
    if isinstance(value, Mode | Path):
        return value.value if isinstance(value, Mode) else str(value)
    return list(value) if isinstance(value, tuple) else value


def through_toml(config):
    # TOML has no null.
    params = {key: "null" if each is None else each for key, each in config["init_params"].items()}
    return tomlkit.parse(tomlkit.dumps(config | {"init_params": params}))


def through_a_command_line(config):
    params = {
        key: json.dumps(each) if isinstance(each, dict | list) else str(each)
        for key, each in config["init_params"].items()
    }
    return config | {"init_params": params}


floats = st.floats(allow_nan=False)
integers = st.integers(-(2**63), 2**63 - 1)
words = st.text("ab01 ,.:#é-[", max_size=6) | st.sampled_from(["no", "null", "1e3", "False"])
jobs = st.builds(
    Job,
    count=integers,
    rate=floats,
    label=words,
    folder=words.filter(bool).map(Path),
    limit=st.none() | integers,
    betas=st.tuples(floats, floats),
    weights=st.dictionaries(st.sampled_from(["a", "b c", "1"]), floats),
    schedule=st.builds(
        Schedule,
        warmup=st.none() | st.builds(Warmup, steps=st.integers(0, 9), start=floats),
        milestones=st.lists(integers, max_size=3),
    ),
)


@settings(max_examples=40)
@given(jobs)
def test_a_config_round_trips_through_text(job):
    registry = Registry(Job)
    registry.register("job", Job, **dict.fromkeys(attrs.fields_dict(Job), REQUIRED))
    config = {"name": "job", "init_params": as_data(job)}
    for parsed in (
        json.loads(json.dumps(config)),
        yaml.safe_load(yaml.safe_dump(config)),
        OmegaConf.create(OmegaConf.to_yaml(config)),
        through_toml(config),
        through_a_command_line(config),
    ):
        built = registry.from_config(parsed).build()
        assert built == job
        assert list(map(type, attrs.astuple(built))) == list(map(type, attrs.astuple(job)))
