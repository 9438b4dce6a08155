"""Gaudi, the IPU and TPU detection, against doubles."""

import os
import sys

import pytest
import torch

from tests.support.sdks import install_double
from torchbay import Engine, MisconfigurationException, registry, resolve
from torchbay.integrations.xla import backend as xla
from torchbay.integrations.xla import chips as tpu_chips

HPU = torch.device("hpu", 0)


@pytest.fixture
def gaudi(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    sdk = install_double(monkeypatch, "habana_frameworks").torch
    sdk.hpu.is_available.return_value = True
    sdk.hpu.device_count.return_value = 8
    sdk.hpu.get_device_name.return_value = "GAUDI2"
    return sdk


def test_each_process_claims_its_own_card(gaudi):
    os.environ.update(HABANA_VISIBLE_MODULES="4,5,6,7", LOCAL_RANK="1")
    gaudi.hpu.device_count.return_value = 4
    placement = resolve("auto", [0, 3])
    assert (placement.name, placement.parallel_devices) == ("hpu", [HPU, HPU])
    placement.accelerator.setup_environment(HPU)
    assert os.environ["HLS_MODULE_ID"] == "7"


def test_cards_that_cannot_be_told_apart_are_refused(gaudi):
    gaudi.hpu.device_count.return_value = 4
    with pytest.raises(MisconfigurationException, match="HABANA_VISIBLE_MODULES"):
        resolve("hpu", [2])


def test_gaudis_hooks_reach_the_sdk(gaudi):
    gaudi.hpu.memory_stats.return_value = {"InUse": 1, "MaxInUse": 2, "Limit": 3}
    backend = registry.get("hpu")
    backend.mark_step()
    backend.synchronize(HPU)
    assert backend.distributed_backend() == "hccl"
    assert list(backend.get_device_stats(HPU).values()) == [1, 2, 3]
    gaudi.core.mark_step.assert_called_once_with()
    gaudi.hpu.synchronize.assert_called_once_with()
    gaudi.distributed.hccl.initialize_distributed_hpu.assert_called_once_with()


def test_the_first_gaudi_has_no_float16(gaudi):
    Engine(accelerator="hpu", precision=16)
    gaudi.hpu.get_device_name.return_value = "GAUDI"
    with pytest.raises(MisconfigurationException, match="not supported"):
        Engine(accelerator="hpu", precision=16)


def test_gaudi_is_asked_for_its_name_only_once_the_worker_has_its_card(gaudi):
    gaudi.hpu.is_initialized.return_value = False
    gaudi.hpu.get_device_name.return_value = "GAUDI"
    engine = Engine(accelerator="hpu", devices=1, precision=16)
    gaudi.hpu.get_device_name.assert_not_called()
    with pytest.raises(MisconfigurationException, match="first-generation Gaudi has no float16"):
        engine.spawn(pytest.fail)


def test_an_sdk_that_fails_to_import_gives_its_reason(tmp_path, monkeypatch):
    (tmp_path / "poptorch.py").write_text("assert False, 'built for torch 2.0.1'")
    monkeypatch.syspath_prepend(tmp_path)
    assert "built for torch 2.0.1" in registry.get("ipu").unavailable_reason()


def test_ipus_are_selected_but_a_run_is_refused(monkeypatch):
    install_double(monkeypatch, "poptorch").ipuHardwareIsAvailable.side_effect = lambda n=1: n <= 4
    assert resolve("ipu").parallel_devices == [torch.device("ipu", index) for index in range(4)]
    assert resolve().name != "ipu"
    with pytest.raises(MisconfigurationException, match="must be a power of two"):
        resolve("ipu", 3)
    with pytest.raises(MisconfigurationException, match=r"needs torch 2\.0"):
        Engine(accelerator="ipu", devices=1)


@pytest.mark.parametrize(("model", "devices"), [("0x0027", 4), ("0x005e", 2), ("0x0042", 0)])
def test_tpus_are_counted_on_the_bus_without_torch_xla(tmp_path, monkeypatch, model, devices):
    for slot, vendor in enumerate(["0x1ae0", "0x1ae0", "0x8086"]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "vendor").write_text(f"{vendor}\n")
        (tmp_path / str(slot) / "device").write_text(f"{model}\n")
    monkeypatch.setattr(tpu_chips, "PCI_DEVICES", tmp_path)
    monkeypatch.setitem(sys.modules, "torch_xla", None)  # Any import of it now fails.
    assert tpu_chips.count_tpu_devices() == devices
    reason = registry.get("tpu").unavailable_reason()
    assert ("PJRT_DEVICE='CPU'" if devices else "no TPU chip") in reason


def test_chips_that_are_passed_over_are_named(monkeypatch):
    monkeypatch.setattr(tpu_chips, "devices_per_chip", lambda: [1] * 4)
    monkeypatch.setattr(xla, "is_installed", lambda package: package == "torch_xla")
    monkeypatch.setitem(sys.modules, "torch_xla", None)  # Any import of it now fails.
    assert resolve().name == "cpu"  # PJRT_DEVICE asks for that.
    monkeypatch.delenv("PJRT_DEVICE")
    with pytest.warns(UserWarning, match="'tpu' hardware: libtpu is not installed.*`tpu` extra"):
        assert resolve().name == "cpu"
    with pytest.raises(MisconfigurationException, match="libtpu"):
        resolve("xla")
