"""The registry against a plain dict."""

import contextlib

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.core.test_registry import Codec, Other, Plain
from torchbay import (
    REQUIRED,
    ContractError,
    MisconfigurationException,
    Registry,
    Spec,
    UnknownNameError,
)

names = st.sampled_from(["a", "b", "A", "c"])
forms = st.sampled_from(["decorator", "direct", "add"])
levels = st.integers(0, 3)


def put(registry, form, name, factory, options, params):
    if form == "decorator":
        registry.register(name, **options, **params)(factory)
    elif form == "direct":
        registry.register(name, factory, **options, **params)
    elif form == "lazy":
        registry.add_lazy(name, f"{factory.__module__}:{factory.__name__}", **options)
    else:
        registry.add(name, Spec.of(factory, **params), **options)


def assert_matches(registry, model):
    assert list(registry) == list(registry.keys()) == list(model)
    assert len(registry) == len(model)
    assert list(registry.values()) == [registry[name] for name in model]
    assert list(registry.items()) == [(name, registry[name]) for name in model]
    for name, (factory, level, description) in model.items():
        if level is REQUIRED:
            with pytest.raises(ContractError, match="REQUIRED"):
                registry.get(name)
        else:
            built = registry.get(name)
            assert (type(built), built.level, built.seen) == (factory, level, ())
        assert name in registry
        assert registry[name].description == description
        assert registry[name].spec.init_params.get("level", 0) == level


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.registry, self.model = Registry(Codec), {}
        self.isolations, self.left_behind = [], []

    @rule(
        form=forms | st.just("lazy"),
        name=names,
        factory=st.sampled_from([Plain, Other]),
        level=levels | st.just(REQUIRED),
        description=st.sampled_from(["", "text"]),
        override=st.booleans(),
    )
    def register(self, form, name, factory, level, description, override):
        options = {"description": description, "override": override}
        if name in self.model and not override:
            with pytest.raises(MisconfigurationException):
                put(self.registry, form, name, factory, options, {"level": level})
        else:
            put(self.registry, form, name, factory, options, {"level": level})
            self.model[name] = factory, 0 if form == "lazy" else level, description

    @rule(
        door=st.sampled_from(["create", "replace", "from_config"]),
        name=names,
        overrides=st.dictionaries(st.sampled_from(["level", "nope"]), levels),
    )
    def build_with_overrides(self, door, name, overrides):
        registry, config = self.registry, {"name": name, "init_params": overrides}
        build = {
            "create": lambda: registry.create(name, **overrides),
            "replace": lambda: registry[name].spec.replace(**overrides).build(),
            "from_config": lambda: registry.from_config(config).build(),
        }[door]
        factory, level, _ = self.model.get(name, (None, None, None))
        level = overrides.get("level", level)
        if factory is None:
            error = UnknownNameError
        elif "nope" in overrides:
            error = MisconfigurationException if door == "from_config" else ContractError
        elif level is REQUIRED:
            error = ContractError
        else:
            built = build()
            assert (type(built), built.level) == (factory, level)
            return
        with pytest.raises(error):
            build()

    @rule(form=forms, name=names, bad=st.sampled_from([(dict, {}), (Plain, {"nope": 1}), (4, {})]))
    def register_badly(self, form, name, bad):
        with pytest.raises(ContractError):
            put(self.registry, form, name, bad[0], {"override": True}, bad[1])

    @rule(name=names)
    def remove(self, name):
        is_known = self.model.pop(name, None)
        with contextlib.nullcontext() if is_known else pytest.raises(UnknownNameError):
            self.registry.remove(name)
        assert self.registry.get(name, None) is None
        with pytest.raises(UnknownNameError):
            self.registry.get(name)

    @precondition(lambda self: not self.isolations)
    @rule(go_on_with_copy=st.booleans())
    def copy(self, go_on_with_copy):
        left = self.registry.copy()
        if go_on_with_copy:
            left, self.registry = self.registry, left
        self.left_behind.append((left, dict(self.model)))

    @rule()
    def isolate(self):
        stack = contextlib.ExitStack()
        stack.enter_context(self.registry.isolated())
        self.isolations.append((stack, dict(self.model)))

    @precondition(lambda self: self.isolations)
    @rule()
    def leave_isolation(self):
        stack, self.model = self.isolations.pop()
        stack.close()

    @invariant()
    def agrees(self):
        for registry, model in [(self.registry, self.model), *self.left_behind]:
            assert_matches(registry, model)


TestAgainstADict = Machine.TestCase
TestAgainstADict.settings = settings(max_examples=60, stateful_step_count=30)
