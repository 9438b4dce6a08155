"""A registry takes the keywords that a pydantic class itself takes, whatever its signature says."""

import contextlib

import pydantic
import pytest
from pydantic import AliasChoices, ConfigDict, Field

from torchbay import ContractError, Registry, Spec

FIELDS = [
    {},
    {"alias": "Size"},
    {"alias": "max-size"},
    {"validation_alias": "Size"},
    {"serialization_alias": "Size"},
    {"alias": "Size", "validation_alias": "n"},
    {"validation_alias": AliasChoices("n", "Size")},
]
CONFIGS = [
    {},
    {"populate_by_name": True},
    {"validate_by_name": True},
    {"validate_by_name": True, "validate_by_alias": False},
    {"alias_generator": str.title},
]


def model(field, config):
    return pydantic.create_model("Model", __config__=ConfigDict(**config), size=(int, field))


def dataclass(field, config):
    cls = type("Data", (), {"__annotations__": {"size": int}, "size": field})
    return pydantic.dataclasses.dataclass(cls, config=ConfigDict(**config))


@pytest.mark.parametrize("make", [model, dataclass])
@pytest.mark.parametrize("default", [{}, {"default": 0}])
def test_a_keyword_is_accepted_exactly_if_it_sets_the_field(make, default):
    for field in FIELDS:
        for config in CONFIGS:
            cls = make(Field(**default, **field), config)
            for keyword in ("size", "Size", "max-size", "n"):
                works = accepted = False
                with contextlib.suppress(pydantic.ValidationError):
                    works = cls(**{keyword: 7}).size == 7
                with contextlib.suppress(ContractError):
                    accepted = Spec.of(cls, **{keyword: 7}) is not None
                assert accepted == works, (field, config, keyword)


def test_an_override_replaces_the_value_under_the_other_name():
    cls = model(Field(alias="Size"), {"populate_by_name": True})
    registry = Registry(pydantic.BaseModel)
    registry.register("x", cls, Size=1)
    assert registry.create("x", size=2).size == 2
    assert registry.from_config({"name": "x", "init_params": {"size": "3"}}).build().size == 3
    with pytest.raises(ContractError, match="'Size' is given again as 'size'"):
        registry.create("x", size=2, Size=3)


def test_extras_and_an_init_of_the_models_own():
    class Open(pydantic.BaseModel, extra="allow"):
        size: int

        def __init__(self, half, **data):
            super().__init__(size=2 * half, **data)

    built = Spec.of(Open, 2, colour="red").build()
    assert (built.size, built.colour) == (4, "red")
