import sys
import types

import pytest

import torchbay
from tests.support.backends import Host
from torchbay import MisconfigurationException, call_register_accelerators

BUILT_IN = ["cpu", "cuda", "mps", "xpu", "gpu", "tpu", "xla", "hpu", "ipu", "sim"]


@pytest.fixture
def registry():
    with torchbay.registry.isolated():
        yield torchbay.registry


class Sized(Host):
    def __init__(self, a=0):
        self.a = a


def test_lightnings_spellings(registry):
    assert torchbay.AcceleratorRegistry is registry
    assert registry.register(name="sota", accelerator=Sized, description="new", a=1) is Sized
    keys = ("description", "init_params", "accelerator_name", "accelerator")
    assert [registry["sota"][key] for key in keys] == ["new", {"a": 1}, "sota", Sized]
    assert registry.available_accelerators() == [*BUILT_IN, "sota"]
    assert str(registry) == f"Registered Accelerators: {', '.join(BUILT_IN)}, sota"


def test_auto_is_reserved(registry):
    with pytest.raises(MisconfigurationException, match="auto_priority"):
        registry.register("auto", Host)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_conforms_without_a_base_class_and_explains_its_absence(registry, name):
    backend = registry.get(name)
    assert type(backend).__bases__ == (object,)
    assert backend.is_available() or backend.unavailable_reason()


def test_cpu_stats_are_real(registry):
    cpu = registry.get("cpu")
    before = cpu.get_device_stats("cpu")
    ballast = b"x" * 2**26
    assert (
        cpu.get_device_stats("cpu")["allocated_bytes"]
        > before["allocated_bytes"] + len(ballast) / 2
    )
    assert 0 < before["free_bytes"] <= before["total_bytes"]


def module_of(monkeypatch, *names):
    module = types.ModuleType("chips")
    for number, name in enumerate(names):
        hook = classmethod(lambda cls, registry, name=name: registry.register(name, cls))
        members = {"register_accelerators": hook, "__module__": "chips"}
        setattr(module, f"Chip{number}", type(f"Chip{number}", (Host,), members))
    monkeypatch.setitem(sys.modules, "chips", module)
    return module


@pytest.mark.parametrize("by_name", [True, False])
def test_call_register_accelerators(registry, monkeypatch, by_name):
    module = module_of(monkeypatch, "one", "two")
    call_register_accelerators("chips" if by_name else module)
    assert list(registry)[-2:] == ["one", "two"]


def test_call_register_accelerators_is_all_or_nothing(registry, monkeypatch):
    with pytest.raises(MisconfigurationException, match="belongs to"):
        call_register_accelerators(module_of(monkeypatch, "one", "cpu"))
    assert list(registry) == BUILT_IN


def test_another_packages_class_runs_only_if_it_is_exported(registry, monkeypatch):
    facade = types.ModuleType("facade")
    facade.Chip0 = module_of(monkeypatch, "one").Chip0
    with pytest.warns(UserWarning, match="only imports Chip0.*__all__"):
        call_register_accelerators(facade)
    assert "one" not in registry
    facade.__all__ = ["Chip0"]
    call_register_accelerators(facade)
    assert "one" in registry


def test_registering_nothing_is_warned_of(registry, monkeypatch):
    module = module_of(monkeypatch)
    with pytest.warns(UserWarning, match="'chips': none of its classes"):
        call_register_accelerators(module)
    module = module_of(monkeypatch, "one")
    module.Chip0.register_accelerators = classmethod(lambda cls, registry: None)
    with pytest.warns(UserWarning, match="Chip0 added no name"):
        call_register_accelerators(module)
