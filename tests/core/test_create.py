"""Init params that come late, or replace the registered ones."""

import copy
import pickle

import pytest

from tests.core.test_registry import Codec, Plain
from torchbay import REQUIRED, ContractError, Registry, Spec, UnknownNameError


@pytest.fixture
def optimizers():
    import torch

    registry = Registry(torch.optim.Optimizer)
    registry.register("sgd", torch.optim.SGD, params=REQUIRED, lr=0.1, momentum=0.9)
    return registry


def weights():
    import torch

    return torch.nn.Linear(1, 1).parameters()


def test_an_optimizer_gets_its_parameters_late_and_no_override_stays(optimizers):
    made = [optimizers.create("sgd", params=weights(), **more) for more in ({"lr": 0.2}, {})]
    assert [(each.defaults["lr"], each.defaults["momentum"]) for each in made] == [
        (0.2, 0.9),
        (0.1, 0.9),
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda registry: registry.get("sgd"),
        lambda registry: registry.get("sgd", None),
        lambda registry: registry.create("sgd", lr=1.0),
        lambda registry: registry.create("sgd", params=REQUIRED),
        lambda registry: registry["sgd"].spec.build(),
        lambda registry: pickle.loads(pickle.dumps(registry)).get("sgd"),
        lambda registry: copy.deepcopy(registry["sgd"].spec).build(),
    ],
)
def test_the_marker_never_reaches_the_factory(optimizers, build):
    optimizers.create("sgd", params=weights())
    with pytest.raises(ContractError, match=r"REQUIRED init param.*'params'.*params=\.\.\."):
        build(optimizers)


def test_the_marker_cannot_hide_in_a_container():
    with pytest.raises(ContractError, match="whole init param"):
        Spec.of(Plain, seen={"a": [REQUIRED]})


def test_overrides_are_checked_like_a_registration(optimizers):
    with pytest.raises(ContractError, match=r"(?s)'momentun'.*Did you mean 'momentum'.*'other'"):
        optimizers.create("sgd", params=weights(), momentun=0, other=1)
    with pytest.raises(ContractError, match="Did you mean 'momentum'"):
        optimizers["sgd"].spec.replace(momentun=0)
    with pytest.raises(ContractError, match="no init param 'parms'"):
        optimizers.register("typo", optimizers["sgd"].spec.factory, parms=REQUIRED)
    with pytest.raises(UnknownNameError, match="Did you mean 'sgd'"):
        optimizers.create("sdg")


def test_any_name_can_be_overridden_also_of_a_positional_only_parameter():
    def factory(first, /, name="", self="", description=""):
        return first, name, self, description

    registry = Registry(tuple)
    registry.register("x", factory, first=REQUIRED)
    overrides = {"first": 1, "name": "n", "self": "s", "description": "d"}
    assert registry.create("x", **overrides) == (1, "n", "s", "d")
    assert registry["x"].spec.replace(**overrides).build() == (1, "n", "s", "d")


def test_create_passes_overrides_as_they_are_and_copies_what_is_registered():
    registry, mine = Registry(Codec), []
    registry.register("x", Plain, level=[])
    for _ in range(2):
        made = registry.create("x", seen=mine)
        assert made.seen is mine
        assert made.level == []
        made.level.append(1)


def test_a_product_that_an_override_changes_is_checked():
    registry = Registry(Codec)
    registry.register("x", lambda good=True: Plain() if good else 42)
    registry.get("x")
    with pytest.raises(ContractError, match="it built 42"):
        registry.create("x", good=False)


def test_replace_leaves_the_original_alone():
    spec = Spec.of(Plain, level=1)
    assert spec.replace(seen=[2]) == Spec.of(Plain, level=1, seen=[2])
    assert spec.replace(level=REQUIRED).replace(level=3).build().level == 3
    assert spec == Spec.of(Plain, level=1)
