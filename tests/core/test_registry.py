import abc
import pickle
import threading
from typing import Generic, Protocol, TypeVar

import attrs
import pytest

from torchbay import ContractError, MisconfigurationException, Registry, Spec, UnknownNameError


class Codec(Protocol):
    def encode(self, text: str, /) -> bytes: ...


class Plain:
    def __init__(self, level=0, seen=()):
        self.level, self.seen = level, seen

    def encode(self, text):
        return text.encode()


class Other(Plain):
    pass


@pytest.fixture
def codecs():
    return Registry(Codec)


def test_both_forms_return_the_class_itself(codecs):
    assert codecs.register("a", description="first", level=1)(Plain) is Plain
    assert codecs.register("b", Other) is Other
    entry = codecs["a"]
    assert (entry.name, entry.description, entry.origin) == ("a", "first", f"{__name__}.Plain")
    assert entry.spec == Spec.of(Plain, level=1)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        entry.name = "c"


def test_get_builds_anew_and_returns_any_default(codecs):
    codecs.register("a", Plain, level=2)
    assert codecs.get("a") is not codecs.get("a")
    assert codecs.get("a", None).level == 2
    assert [codecs.get("b", default) for default in (None, 0, "")] == [None, 0, ""]


@pytest.mark.parametrize("act", [Registry.get, Registry.remove, Registry.__getitem__])
def test_an_unknown_name_gets_the_names_and_a_suggestion(codecs, act):
    codecs.register("plain", Plain)
    with pytest.raises(UnknownNameError, match=r"'plian'\. Did you mean 'plain'\?.*: plain\."):
        act(codecs, "plian")
    with pytest.raises(KeyError):
        act(codecs, ["unhashable"])


def test_of_two_decorators_made_for_one_name_the_second_raises(codecs):
    first, second = codecs.register("a"), codecs.register("a")
    first(Plain)
    with pytest.raises(MisconfigurationException, match=r"Other .* belongs to .*Plain"):
        second(Other)
    assert type(codecs.get("a")) is Plain


@pytest.mark.parametrize("name", [None, "", "a b", "a:0", " a", "a\n", 3, Plain])
def test_bad_names_are_refused_at_once(codecs, name):
    with pytest.raises(MisconfigurationException, match="name"):
        codecs.register(name)


@pytest.mark.parametrize("factory", [42, dict, None, Plain()])
def test_bad_factories_are_refused_at_once(codecs, factory):
    with pytest.raises(ContractError):
        codecs.register("a", factory)
    assert not list(codecs)


def test_every_problem_is_reported_at_once(codecs):
    class Broken:
        def __init__(self, needed): ...
        def encode(self): ...

    with pytest.raises(ContractError) as caught:
        codecs.register("a", Broken, neded=1)
    assert all(part in str(caught.value) for part in ("encode()", "'neded'", "'needed'"))


def test_an_annotation_that_cannot_be_evaluated_does_no_harm(codecs):
    class Lazy:
        def __init__(self, level: "1 / 0"): ...
        def encode(self, text: "1 / 0"): ...

    codecs.register("a", Lazy, level=1)
    assert isinstance(codecs.get("a"), Lazy)


def test_no_instance_changes_a_later_one(codecs):
    given = [[1]]
    codecs.register("a", Plain, seen=given)
    given.append("caller")
    for _ in range(3):
        seen = codecs.get("a").seen
        assert seen == [[1]]
        seen[0].append("instance")


def test_a_product_of_a_function_is_checked_when_it_is_built(codecs):
    codecs.register("a", lambda: 42)
    for _ in range(2):
        with pytest.raises(ContractError, match="it built 42"):
            codecs.get("a")


def test_a_key_error_of_the_factory_is_not_taken_for_an_unknown_name(codecs):
    stock = {"only": Plain()}
    codecs.register("a", lambda: stock.pop("only"))
    codecs.get("a")
    with pytest.raises(KeyError, match="only"):
        codecs.get("a", None)


def test_reserved_init_params_go_through_a_spec(codecs):
    class Described(Plain):
        def __init__(self, name, description):
            self.values = name, description

    codecs.add("a", Spec.of(Described, "n", description="d"))
    assert codecs.get("a").values == ("n", "d")
    with pytest.raises(ContractError, match=r"Spec\.of"):
        codecs.add("b", Plain)


def test_attrs_above_register_gets_told_to_swap(codecs):
    with pytest.raises(ContractError, match="swap"):

        @attrs.frozen
        @codecs.register("a", level=1)
        class Late:
            level: int

            def encode(self, text): ...

    @codecs.register("a", level=1)
    @attrs.frozen
    class Early:
        level: int

        def encode(self, text): ...

    assert codecs.get("a") == Early(1)


UPSIDE_DOWN = Registry(Codec)


@attrs.frozen
@UPSIDE_DOWN.register("a")
class Replaced:
    level: int = 1

    def encode(self, text): ...


def test_a_class_that_slots_have_replaced_is_not_built():
    with pytest.raises(ContractError, match="swap"):
        UPSIDE_DOWN.get("a")


def test_a_base_class_can_be_the_interface():
    class Base(abc.ABC):
        @abc.abstractmethod
        def run(self): ...

    class Done(Base):
        def run(self): ...

    bases = Registry(Base)
    bases.register("done", Done)
    with pytest.raises(ContractError, match="does not subclass"):
        bases.register("plain", Plain)
    with pytest.raises(ContractError, match="stub"):
        bases.register("base", Base)
    assert list(bases) == ["done"]


def test_isolated_undoes_changes_after_an_error(codecs):
    codecs.register("a", Plain)

    def change():
        with codecs.isolated():
            codecs.register("a", Other, override=True)
            assert type(codecs.get("a")) is Other
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        change()
    assert type(codecs.get("a")) is Plain


def test_a_registry_pickles(codecs):
    codecs.register("a", Plain, level=3)
    assert pickle.loads(pickle.dumps(codecs)).get("a").level == 3


def test_one_thread_wins_each_name(codecs):
    gate, wins = threading.Barrier(6), []

    def race(level):
        gate.wait()
        for name in map(str, range(100)):
            try:
                codecs.register(name, Plain, level=level)
            except MisconfigurationException:
                list(codecs)
            else:
                wins.append((name, level))

    threads = [threading.Thread(target=race, args=(level,)) for level in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(wins) == sorted((name, codecs.get(name).level) for name in codecs)
    assert len(wins) == 100


def test_type_arguments_are_allowed_on_the_interface_and_on_a_factory():
    item = TypeVar("item")

    class Reader(Protocol[item]):
        def read(self, default: item, /) -> item: ...

    class Echo(Generic[item]):
        def __init__(self, level=0): ...
        def read(self, default): ...

    readers = Registry(Reader[str])
    readers.register("echo", Echo[str], level=1)
    assert isinstance(readers.get("echo"), Echo)
    with pytest.raises(ContractError, match=r"read.* is missing"):
        readers.register("plain", Plain)
    with pytest.raises(ContractError, match="no init param 'levle'"):
        readers.register("typo", Echo[str], levle=1)
    with pytest.raises(ContractError, match="must be a Protocol or a base class"):
        Registry(Plain | Other)


def test_a_cell_that_runs_twice_is_told_so(codecs):
    def cell():
        @codecs.register("a")
        class Again(Plain): ...

    cell()
    with pytest.raises(MisconfigurationException, match=r"class was defined again.*override=True"):
        cell()
    with pytest.raises(MisconfigurationException, match="it is already registered under that name"):
        codecs.register("a", codecs["a"].spec.factory)
