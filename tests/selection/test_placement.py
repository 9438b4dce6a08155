import pytest
import torch

from tests.support.backends import Host, registry_with
from torchbay import (
    REQUIRED,
    ContractError,
    Engine,
    MisconfigurationException,
    Spec,
    Trainer,
    UnknownNameError,
    resolve,
)

CPU = torch.device("cpu")


class Foo:
    @staticmethod
    def parse_devices(devices):
        return devices

    @staticmethod
    def get_parallel_devices(devices):
        return ["foo"] * devices

    @staticmethod
    def auto_device_count():
        return 3

    @staticmethod
    def is_available():
        return True


def host(**members):
    return type("Chip", (Host,), members)


def fail(self, *args):
    raise OSError("no driver")


def test_devices_stay_as_the_backend_gave_them_until_a_run():
    options = {"accelerator": "foo", "devices": "auto", "registry": registry_with(foo=Foo)}
    trainer = Trainer(**options)
    assert (trainer.parallel_devices, trainer.num_devices) == (["foo"] * 3, 3)
    assert isinstance(trainer.accelerator, Foo)
    with pytest.raises(ContractError, match=r"'foo'.*torch\.device"):
        Engine(**options).spawn(print)


@pytest.mark.parametrize("accelerator", ["cpu", " CPU", "cpu:0", CPU])
def test_spellings_of_a_backend(accelerator):
    placement = resolve(accelerator)
    assert (placement.name, placement.parallel_devices) == ("cpu", [CPU])


@pytest.mark.parametrize(("devices", "count"), [([0], 1), (-1, 1), (3, 3), ("4,7", 2)])
def test_on_the_cpu_each_device_is_a_process(devices, count):
    assert resolve("cpu", devices).parallel_devices == [CPU] * count


def test_an_exact_name_goes_first():
    assert resolve("CPU", registry=registry_with(CPU=Host)).name == "CPU"


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(UnknownNameError, match="Did you mean 'gpu'"):
        resolve("gpus")


@pytest.mark.parametrize(("accelerator", "devices"), [("cpu", "cuda:1"), ("cpu:0", 2)])
def test_contradictions_are_refused(accelerator, devices):
    with pytest.raises(MisconfigurationException, match="contradicts"):
        resolve(accelerator, devices)


def test_absent_hardware_is_never_replaced():
    absent = host(is_available=lambda self: False, unavailable_reason=lambda self: "no card")
    with pytest.raises(MisconfigurationException, match="'chip' is not available: no card"):
        resolve("chip", registry=registry_with(chip=absent))


def test_fewer_devices_than_were_asked_for_is_an_error():
    with pytest.raises(MisconfigurationException, match="asked for 2"):
        resolve(host(get_parallel_devices=lambda self, devices: [CPU])(), 2)


def test_an_error_of_the_backend_is_attributed_and_kept():
    names = registry_with(chip=host(parse_devices=fail))
    with pytest.raises(
        MisconfigurationException, match=r"'chip'.*parse_devices\(\[2\]\)"
    ) as caught:
        resolve("chip", [2], registry=names)
    assert isinstance(caught.value.__cause__, OSError)


def test_a_class_is_not_taken_for_an_instance():
    with pytest.raises(ContractError, match="instance"):
        resolve(Host)


def test_auto_takes_the_highest_available_and_then_the_first():
    names = registry_with(
        silent=Host,
        absent=host(auto_priority=lambda self: 900, is_available=lambda self: False),
        raising=host(auto_priority=lambda self: 800, is_available=fail),
        first=host(auto_priority=lambda self: 700),
        second=host(auto_priority=lambda self: 700),
    )
    with pytest.warns(UserWarning, match="skips 'raising'.*no driver"):
        assert resolve(registry=names).name == "first"


class Sized(Host):
    def __init__(self, cards):
        self.cards = cards

    def auto_device_count(self):
        return self.cards


@pytest.mark.parametrize("door", [resolve, Engine, Trainer])
def test_a_spec_stands_for_a_name(door):
    chosen = door(accelerator=Spec.of(Sized, 3))
    assert (chosen.accelerator.cards, chosen.parallel_devices) == (3, [CPU] * 3)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        (Spec.of(Sized, REQUIRED), "'cards'"),
        (Spec.of(dict), "is_available"),
        (Spec.of(id, 1), "built"),
    ],
)
def test_a_spec_gets_the_checks_of_a_registration(spec, said):
    with pytest.raises(ContractError, match=said):
        resolve(spec)


def test_auto_warns_of_an_incomplete_backend_only_if_it_has_a_priority():
    names = registry_with(first=host(auto_priority=lambda self: 700))
    names.register("late", Sized, cards=REQUIRED)
    assert resolve(registry=names).name == "first"
    eager = type("Eager", (Sized,), {"auto_priority": lambda self: 900})
    names.register("eager", eager, cards=REQUIRED)
    with pytest.warns(UserWarning, match="skips 'eager'.*'cards'"):
        assert resolve(registry=names).name == "first"


@pytest.mark.parametrize("kind", ["npu", "cuda"])
def test_a_plugin_for_torchs_own_device_keeps_its_priority(monkeypatch, kind):
    monkeypatch.setattr("torchbay.accelerators.vendor.vendor_kind", lambda: kind)
    names = registry_with()
    names.register(kind, Host, override=True)
    assert type(resolve(registry=names).accelerator) is Host
    names.register(kind, host(auto_priority=lambda self: None), override=True)
    assert resolve(registry=names).name != kind


def test_auto_warns_when_it_takes_the_cpu_beside_unusable_hardware(monkeypatch):
    monkeypatch.setattr("torchbay.accelerators.cuda.driver_problem", lambda: "old driver")
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torchbay.accelerators.cuda.Cuda.auto_device_count", lambda self: 1)
    names = registry_with()
    for name in set(names) - {"cpu", "cuda"}:
        names.remove(name)
    with pytest.warns(UserWarning, match="picks the CPU.*old driver"):
        assert resolve(registry=names).name == "cpu"
    assert resolve("cpu", registry=names).name == "cpu"
