"""Engine and Worker on one device."""

import os
import random

import numpy as np
import pytest
import torch

from tests.support.backends import Host, Recording
from tests.support.training import assert_same, loader, net, plain_loop, sgd, step
from torchbay import ContractError, Engine, MisconfigurationException


def run(function, *args, accelerator="cpu", **options):
    (result,) = Engine(accelerator=accelerator, **options).spawn(function, *args)
    return result


def train(worker, max_norm=None):
    model, optimizer = worker.prepare(net(), sgd)
    for batch in worker.prepare_loader(loader(22, 4)):
        optimizer.zero_grad()
        with worker.autocast():
            loss = step(model, batch)["loss"]
        worker.backward(loss)
        worker.step(optimizer, max_norm=max_norm)
    return worker.state_dict(model)


@pytest.mark.parametrize("clip", [None, 0.1])
def test_a_worker_loop_is_a_plain_loop(clip):
    assert_same(run(train, clip), plain_loop(net(), loader(22, 4), clip=clip))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), (16, torch.float16)])
def test_mixed_precision_casts_and_clips_unscaled_gradients(precision, dtype):
    def output_type(worker):
        with worker.autocast():
            return net()(torch.ones(1, 6)).dtype

    assert run(output_type, precision=precision) == dtype
    assert_same(run(train, 0.1, precision=precision), run(train, 0.1), 1e-2)


def test_an_overflow_skips_the_step_and_two_optimizers_share_one_backward():
    def job(worker):
        (first, one), (second, other) = worker.prepare(net(), sgd), worker.prepare(net(), sgd)
        batch = next(iter(loader(4, 4)))
        worker.backward(step(first, batch)["loss"] * torch.inf + step(second, batch)["loss"])
        worker.step(one)
        worker.step(other)
        return first.state_dict(), second.state_dict()

    skipped, stepped = run(job, precision="16-mixed")
    assert_same(skipped, net().state_dict())
    assert_same(stepped, plain_loop(net(), loader(4, 4)), 1e-6)


def test_one_device_runs_here_and_its_collectives_are_trivial():
    def job(worker):
        ones = torch.ones(2)
        with worker.main_first():
            worker.barrier()
        assert worker.all_reduce(ones) is not ones
        assert (worker.all_gather("a"), worker.broadcast("b")) == (["a"], "b")
        assert worker.sync_metrics({"m": ones[0]}, weight=3) == {"m": 1.0}
        return os.getpid(), worker.rank, worker.world_size, worker.distributed_backend

    assert run(job, devices=[0], strategy="ddp") == (os.getpid(), 0, 1, None)


def test_the_seed_decides_all_draws_and_the_callers_state_is_kept():
    def draw(worker=None):
        return random.random(), np.random.rand(), torch.rand(1).item()

    before = random.getstate(), torch.get_rng_state().tolist()
    assert run(draw) == run(draw)
    assert not set(run(draw)) & set(run(draw, seed=1))
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_teardown_runs_once_after_a_failure_which_stays_itself():
    backend = Recording()
    with pytest.raises(ZeroDivisionError):
        run(lambda worker: 1 / 0, accelerator=backend)
    assert backend.names == ["setup_environment", "teardown"]


def test_lightnings_name_for_the_first_hook_is_honoured_and_stats_may_be_absent():
    class Chip(Host):
        def setup_device(self, device):
            self.device = device

        def get_device_stats(self, device):
            raise NotImplementedError

    chip = Chip()
    assert run(lambda worker: worker.device_stats(), accelerator=chip) == {}
    assert chip.device == torch.device("cpu")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"precision": "bf16-mixd"}, "Did you mean 'bf16-mixed'"),
        ({"precision": 64}, "precision=64"),
        ({"strategy": "dpp"}, "Did you mean 'ddp'"),
        ({"strategy": "single", "devices": 2}, "cannot run on 2"),
        ({"strategy": "xla_spmd"}, "cannot run"),
        ({"seed": -1}, "seed=-1"),
        ({"seed": 2**64}, f"from 0 to {2**64 - 1}"),
        ({"timeout": 0}, "timeout=0"),
        ({"timeout": "1"}, "timeout='1'"),
        ({"registry": {}}, "must be a Registry"),
    ],
)
def test_bad_options_are_refused_at_once(options, said):
    with pytest.raises(MisconfigurationException, match=said):
        Engine(accelerator="cpu", **options)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"precision": "bf16"}, "needs autocast"),
        ({"devices": 2, "strategy": "fsdp"}, "needs streams"),
    ],
)
def test_what_a_device_cannot_do_is_refused_before_launch(options, said):
    class Meta(Host):
        def get_parallel_devices(self, devices):
            return ["meta"] * len(devices)

    with pytest.raises(MisconfigurationException, match=said):
        run(pytest.fail, accelerator=Meta(), **options)


@pytest.mark.parametrize(
    ("job", "error", "said"),
    [
        (lambda w: w.prepare(net(), sgd(net().parameters())), ContractError, "must be a factory"),
        (lambda w: w.prepare(net(), lambda _: sgd(net().parameters())), ContractError, "not the"),
        (lambda w: w.prepare(net(), list), ContractError, "must return an optimizer"),
        (lambda w: w.prepare(torch.nn.Linear), ContractError, "instance of"),
        (lambda w: w.all_reduce(1.0), ContractError, "takes a tensor"),
        (lambda w: w.all_reduce(torch.ones(1), "avg"), MisconfigurationException, "mean, sum"),
        (lambda w: w.broadcast(1, src=1), MisconfigurationException, "src=1"),
        (lambda w: w.sync_metrics({"m": torch.ones(2)}), ContractError, r"'m' is of shape \(2,\)"),
        (lambda w: w.sync_metrics({}, weight=0), MisconfigurationException, "every rank"),
        (42, ContractError, "must be a function"),
    ],
)
def test_misuse_is_explained(job, error, said):
    with pytest.raises(error, match=said):
        run(job)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_loss_of_weight_zero_gives_no_gradient_on_one_device(precision):
    def job(worker):
        model, optimizer = worker.prepare(torch.nn.Linear(1, 1), lambda p: torch.optim.SGD(p, 1))
        start, moves = model.bias.item(), []
        for window in ([0], [0, 1], [0], [1, 0]):
            optimizer.zero_grad()
            for weight in window:
                worker.backward(model(torch.zeros(weight, 1)).mean() / weight, weight=weight)
            worker.step(optimizer, max_norm=5)
            moves.append(start - model.bias.item())
        return moves

    assert run(job, precision=precision) == pytest.approx([0, 1, 1, 2])


def test_a_loader_subclass_is_told_each_epoch():
    class Curriculum(torch.utils.data.DataLoader):
        def set_epoch(self, epoch):
            self.dataset[:] = [epoch, epoch]

    def job(worker):
        batches = worker.prepare_loader(Curriculum([-1, -1], 2))
        return [batch.tolist() for _ in range(2) for batch in batches]

    assert run(job) == [[0, 0], [1, 1]]


@pytest.mark.parametrize(("batch_size", "is_stream"), [(1, False), (1, True), (None, False)])
def test_what_a_loader_subclass_changes_for_an_epoch_is_used(batch_size, is_stream):
    class Growing(torch.utils.data.DataLoader):
        def set_epoch(self, epoch):
            self.collate_fn = lambda rows: torch.tensor(rows).view(-1) + 10 * epoch
            if self.batch_sampler is not None:
                self.batch_sampler.batch_size = 1 + epoch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([1, 2])

    def job(worker):
        batches = worker.prepare_loader(Growing(Stream() if is_stream else [1, 2], batch_size))
        return [batch.tolist() for _ in range(2) for batch in batches]

    assert run(job) == [[1], [2], *([[11, 12]] if batch_size else [[11], [12]])]
