"""Windows, imitated: no fcntl, no workers or NCCL, and an open file cannot be moved or removed."""

import csv
import os
import sys

import psutil
import pytest
import torch
import torch.distributed as dist

from torchbay import CSVLogger, KeepCheckpoints, Trainer
from torchbay.distributed.groups import default_backend
from torchbay.testing import check_accelerator


@pytest.fixture
def windows(monkeypatch):
    def only_closed(function):
        def call(*paths, **options):
            held = {each.path for each in psutil.Process().open_files()}
            if any(f"{file}/".startswith(f"{path}/") for file in held for path in paths):
                raise PermissionError(13, "The file is being used by another process", paths[0])
            return function(*paths, **options)

        return call

    import torch._dynamo  # noqa: F401 - it must load under the true name

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "remove"):
            patch.setattr(os, name, only_closed(getattr(os, name)))
        patch.setitem(sys.modules, "fcntl", None)
        patch.setattr(os, "name", "other")  # With "nt", pathlib would want Windows' paths.
        yield


def fit(folder, epochs, **options):
    torch.manual_seed(0)
    model, batches = torch.nn.Linear(2, 1), [torch.randn(4, 2) for _ in range(3)]
    callbacks = [
        CSVLogger(folder / "log.csv"),
        KeepCheckpoints(folder / "best", monitor="train/loss"),
    ]
    Trainer(
        accelerator="cpu", max_epochs=epochs, checkpoint_dir=folder, callbacks=callbacks, **options
    ).fit(
        model,
        batches,
        step=lambda model, batch: model(batch).square().mean(),
        optimizer=torch.optim.Adam,
        resume=True,
    )
    return model.state_dict()


@pytest.mark.parametrize("sharded", [False, True])
def test_one_device_saves_logs_and_resumes(windows, tmp_path, sharded):
    fit(tmp_path / "broken", 2, sharded_checkpoints=sharded)
    resumed = fit(tmp_path / "broken", 4, sharded_checkpoints=sharded)
    torch.testing.assert_close(resumed, fit(tmp_path / "whole", 4), rtol=0, atol=0)
    rows = csv.DictReader((tmp_path / "broken/log.csv").read_text("utf-8").splitlines())
    assert len({row["epoch"] for row in rows}) == 4


def test_the_kit_skips_what_needs_several_processes(windows):
    report = check_accelerator("cpu", only=["all_reduce", "mm"])
    found = {each.name: each.status for each in report.results}
    assert (found["all_reduce"], found["mm"]) == ("skipped", "passed")


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_torch_has_no_nccl(monkeypatch, has_nccl, expected):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    assert default_backend("cuda") == expected
