"""The GPU backends against doubles of torch's device modules."""

import contextlib
import types

import pytest
import torch

from torchbay import Engine, MisconfigurationException, registry, resolve
from torchbay.accelerators import cuda


@pytest.fixture
def gpus(monkeypatch):
    def have(**counts):
        for kind in ("cuda", "mps", "xpu"):
            count = counts.get(kind, 0)
            monkeypatch.setattr(getattr(torch, kind), "device_count", lambda count=count: count)

    return have


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_indices_in_every_spelling(gpus, kind):
    gpus(**{kind: 2})
    one, both = [torch.device(kind, 1)], [torch.device(kind, 0), torch.device(kind, 1)]
    assert resolve(f"{kind}:1").parallel_devices == resolve(one[0]).parallel_devices == one
    assert resolve(devices=f"{kind}:1").parallel_devices == one
    assert resolve("GPU", f"{kind}:0,{kind}:1").parallel_devices == both
    assert resolve().parallel_devices == both


def test_gpu_is_the_first_that_is_there(gpus):
    gpus(mps=1, xpu=2)
    assert resolve("gpu").parallel_devices == [torch.device("mps", 0)]
    gpus()
    with pytest.raises(MisconfigurationException, match="'gpu' is not available"):
        resolve("gpu")


def test_too_many_shows_the_numbers_and_the_unparsed_variable(gpus, monkeypatch):
    gpus(cuda=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8f6e,MIG-41b3")
    assert len(resolve("cuda").parallel_devices) == 2
    said = r"3 devices were asked for, but 2 were found \(CUDA_VISIBLE_DEVICES='GPU-8f6e,MIG-41b3'"
    with pytest.raises(MisconfigurationException, match=said):
        resolve("cuda", 3)


def test_planning_a_run_starts_no_runtime(gpus, monkeypatch):
    gpus(cuda=2)
    for starter in ("is_available", "_lazy_init", "is_bf16_supported"):
        monkeypatch.setattr(torch.cuda, starter, pytest.fail)
    assert Engine(accelerator="cuda", precision="bf16").num_devices == 2


def test_a_precision_that_every_card_lacks_is_refused(gpus, monkeypatch):
    gpus(cuda=2)
    monkeypatch.setattr(cuda, "capabilities", lambda: [75, 75])
    with pytest.raises(MisconfigurationException, match="Use one of: 32-true, 16-mixed"):
        Engine(accelerator="cuda", precision="bf16")


@pytest.mark.parametrize(("index", "said"), [(1, "32-true, 16-mixed"), (2, r"cuda:2 .* 7\.0")])
def test_among_unlike_cards_the_chosen_one_decides(gpus, monkeypatch, index, said):
    gpus(cuda=3)
    cards = [(8, 0), (7, 5), (7, 0)]
    monkeypatch.setattr(cuda, "capabilities", lambda: [70, 75, 80])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: cards[device.index])
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    engine = Engine(accelerator="cuda", devices=[index], precision="bf16")
    with pytest.raises(MisconfigurationException, match=said):
        engine.spawn(pytest.fail)


def test_auto_passes_over_a_card_that_is_older_than_torchs_kernels(gpus, monkeypatch):
    gpus(cuda=1)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cuda, "driver_version", lambda: 13000)
    monkeypatch.setattr(cuda, "capabilities", lambda: [70])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100"])
    with pytest.warns(UserWarning, match=r"capability 7\.0, but this torch needs 7\.5"):
        assert resolve().name == "cpu"
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50", "sm_70"])
    assert resolve().name == "cuda"


def test_mps_has_no_strategy_but_single(gpus):
    gpus(mps=1)
    with pytest.raises(MisconfigurationException, match="'ddp' cannot run"):
        Engine(accelerator="mps", strategy="ddp")


def test_stats_have_the_same_names_on_each(monkeypatch):
    for reader, value in {
        "memory_allocated": 1,
        "max_memory_allocated": 2,
        "memory_reserved": 3,
    }.items():
        for module in (torch.cuda, torch.xpu):
            monkeypatch.setattr(module, reader, lambda device, value=value: value)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (4, 5))
    card = type("Card", (), {"total_memory": 5})
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: card)
    readers = ("current_allocated_memory", "driver_allocated_memory", "recommended_max_memory")
    for reader, value in zip(readers, (1, 3, 5), strict=True):
        monkeypatch.setattr(torch.mps, reader, lambda value=value: value)
    for kind in ("cuda", "xpu", "mps"):
        stats = registry.get(kind).get_device_stats(torch.device(kind, 0))
        assert (
            stats.items() >= {"allocated_bytes": 1, "reserved_bytes": 3, "total_bytes": 5}.items()
        )


@pytest.mark.parametrize("has_fp64", [True, False])
def test_an_xpu_without_float64_cannot_scale_losses(gpus, monkeypatch, has_fp64):
    gpus(xpu=2)
    cards = [types.SimpleNamespace(has_fp64=each) for each in (not has_fp64, has_fp64)]
    monkeypatch.setattr(torch.xpu, "get_device_properties", cards.__getitem__)
    Engine(accelerator="xpu:1", precision="bf16")
    refusal = pytest.raises(MisconfigurationException, match="float64, which this GPU lacks")
    with contextlib.nullcontext() if has_fp64 else refusal:
        Engine(accelerator="xpu:1", precision=16)


def test_a_driver_that_is_too_old_is_named(gpus, monkeypatch):
    gpus(cuda=1)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(cuda, "driver_version", lambda: 12020)
    assert resolve().name == "cuda"
    monkeypatch.setattr(cuda, "driver_version", lambda: 11040)
    said = r"supports CUDA 11\.4, which is too old .* 12\.8"
    with pytest.raises(MisconfigurationException, match=said):
        resolve("cuda")
    with pytest.warns(UserWarning, match=said):
        assert resolve().name == "cpu"
