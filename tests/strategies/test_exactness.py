"""Three ranks at batch 4 against one at batch 12.

One torchrun job runs every case, because there each further fit starts no process.
"""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from tests.support.processes import torchrun
from tests.support.training import (
    Tied,
    adam,
    assert_same,
    decay,
    fit,
    forward,
    loader,
    net,
    plain_loop,
    samples,
    seeded,
    sgd,
    step,
)
from torchbay import Engine, Trainer

RANKS, BATCH = 3, 4
STRATEGIES = ["ddp", "fsdp"]
#: Samples, the model, and options for the fit.
CASES = {
    "ragged last batch": (35, net, {}),
    "ranks with nothing in the last step": (26, net, {}),
    "fewer samples than ranks": (2, net, {}),
    "accumulation": (38, net, {"accumulate_grad_batches": 3}),
    "clipping and a scheduler": (35, net, {"gradient_clip_val": 0.1, "scheduler": decay}),
    "tied weights": (35, lambda: seeded(Tied), {}),
    "synced batch norm": (29, lambda: net(nn.BatchNorm1d(8)), {"sync_batchnorm": True}),
}
PRECISIONS = ["bf16-mixed", "16-mixed"]
MIXED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}


def case(name, batch, **more):
    count, model, options = CASES[name]
    train = loader(count, batch, shuffle=True)
    return fit(model(), train, loader(7, batch), max_epochs=2, **options, **more)


def noisy(folder, batch=BATCH, dropout=0.5, **options):
    model, train = net(nn.Dropout(dropout)), loader(35, batch, shuffle=True)
    recipe = {"optimizer": adam, "scheduler": decay, "max_epochs": 3, "resume": bool(folder)}
    return fit(model, train, loader(7, batch), checkpoint_dir=folder, **recipe, **options)


class Stream(IterableDataset):
    def __init__(self, parts):
        self.parts = parts

    def __iter__(self):
        return (samples(16)[index] for index in self.parts[torch.distributed.get_rank()])


class Branching(nn.Module):
    """`rare` is used by one rank only, `never` by none, and `shared` twice in a reentrant way.

    `sparse` has a sparse gradient, and `empty` has no elements.
    """

    def __init__(self):
        super().__init__()
        self.shared, self.rare, self.never, self.thawed = (nn.Linear(2, 2) for _ in range(4))
        self.thawed.requires_grad_(False)
        self.sparse, self.empty = nn.Embedding(3, 2, sparse=True), nn.Parameter(torch.ones(0, 2))

    def forward(self, x, rank):
        for _ in range(2):
            x = checkpoint(self.shared, x.requires_grad_(), use_reentrant=True)
        x = x + self.sparse(torch.tensor(rank)) + self.empty.sum(0)
        return self.thawed(self.rare(x) if rank == 1 else x).square().mean()


def branching(worker, ranks):
    model, optimizer = worker.prepare(seeded(Branching), sgd)
    for turn in range(3):
        optimizer.zero_grad()
        model.thawed.requires_grad_(turn > 0)
        loss = sum(model(torch.ones(1, 2) + rank, rank) for rank in ranks or [worker.rank])
        (loss / len(ranks or [0]) / 10).backward()  # Neither worker.backward nor worker.step.
        optimizer.step()
    return model.state_dict(), model.never.weight.grad


def local_share(worker):
    return sum(each.to_local().numel() for each in worker.prepare(net()).parameters())


class StopsOnRank1:
    def on_step_end(self, event):
        self.step = event.step
        if event.worker.rank == 1 and event.step == 2:
            event.request_stop()


def rank(folder):
    seen = {"share": Engine(accelerator="cpu", strategy="fsdp").spawn(local_share)[0]}
    seen["branching"] = Engine(accelerator="cpu").spawn(branching, None)[0]
    stopper = StopsOnRank1()
    fit(net(), loader(99, 2), callbacks=[stopper])
    seen["stopped at"] = stopper.step
    uneven = DataLoader(Stream([range(10), range(10, 16), []]), 2)
    seen["stream"] = fit(net(), uneven, shard=False)[0]
    seen["list"] = fit(net(), list(loader(26, BATCH)))[0]
    for strategy, other in zip(STRATEGIES, STRATEGIES[::-1], strict=True):
        own = seen[strategy] = {name: case(name, BATCH, strategy=strategy) for name in CASES}
        for precision in PRECISIONS:
            own[precision] = case(
                "ragged last batch", BATCH, strategy=strategy, precision=precision, **MIXED
            )
        trainer = Trainer(accelerator="cpu", strategy=strategy)
        own["evaluate"] = trainer.evaluate(net(), loader(7, 2), step=step)
        own["predict"] = trainer.predict(net(), loader(7, 2, shuffle=True), step=forward)
        own["unbroken"] = noisy(None, strategy=strategy)
        noisy(folder / strategy, strategy=strategy, max_steps=4)
        own["resumed"] = noisy(folder / strategy, strategy=strategy)
        noisy(folder / f"{strategy}-crossed", dropout=0, strategy=strategy, max_steps=4)
        own["crossed"] = noisy(folder / f"{strategy}-crossed", dropout=0, strategy=other)
        noisy(folder / f"{strategy}-half", dropout=0, strategy=strategy, max_steps=4)
        own["from one"] = noisy(folder / f"{strategy}-one", dropout=0, strategy=strategy)
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exactness")


@pytest.fixture(scope="module")
def by_rank(folder):
    for strategy in STRATEGIES:
        noisy(folder / f"{strategy}-one", RANKS * BATCH, dropout=0, max_steps=4)
    return torchrun(f"{__name__}:rank", folder, nodes=1, per_node=RANKS)


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    return request.param


def assert_same_fit(found, wanted, tolerance=1e-5):
    assert_same(found[0], wanted[0], tolerance)
    assert found[1] == [pytest.approx(row, abs=tolerance, rel=0) for row in wanted[1]]


@pytest.mark.parametrize("name", CASES)
def test_weights_and_history_are_those_of_one_process(by_rank, strategy, name):
    for seen in by_rank:
        assert_same_fit(seen[strategy][name], case(name, RANKS * BATCH))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_mixed_precision_with_accumulation_and_clipping(by_rank, strategy, precision):
    wanted, _ = case("ragged last batch", RANKS * BATCH, **MIXED)
    assert_same(by_rank[0][strategy][precision][0], wanted, 2e-3)


def test_every_sample_counts_once_in_evaluate_and_predict(by_rank, strategy):
    everything = samples(7).tensors
    wanted = {name: value.item() for name, value in step(net(), everything).items()}
    for seen in by_rank:
        assert seen[strategy]["evaluate"] == pytest.approx(wanted)
        torch.testing.assert_close(seen[strategy]["predict"], net()(everything[0]))


def test_resume_is_bit_for_bit(by_rank, strategy):
    assert_same_fit(by_rank[0][strategy]["resumed"], by_rank[0][strategy]["unbroken"], 0)


def test_a_checkpoint_opens_under_another_strategy_and_count(by_rank, strategy, folder):
    wanted = noisy(None, RANKS * BATCH, dropout=0)
    assert_same_fit(by_rank[0][strategy]["crossed"], wanted)
    assert_same_fit(by_rank[0][strategy]["from one"], wanted)
    assert_same_fit(noisy(folder / f"{strategy}-half", RANKS * BATCH, dropout=0), wanted)


def test_fsdp_really_shards(by_rank):
    total = sum(each.numel() for each in net().parameters())
    shares = [seen["share"] for seen in by_rank]
    assert sum(shares) == total
    assert max(shares) < total / 2


def test_unused_shared_and_thawed_parameters(by_rank):
    wanted, _ = Engine(accelerator="cpu").spawn(branching, range(RANKS))[0]
    for found, unused_gradient in (seen["branching"] for seen in by_rank):
        assert_same(found, wanted, 1e-5)
        assert unused_gradient is None


def test_uneven_streams_and_lists_of_batches(by_rank):
    steps = [[0, 1, 10, 11], [2, 3, 12, 13], [4, 5, 14, 15], [6, 7], [8, 9]]
    assert_same(by_rank[0]["stream"], plain_loop(net(), [samples(16)[at] for at in steps]), 1e-5)
    assert_same(by_rank[0]["list"], plain_loop(net(), loader(26, RANKS * BATCH)), 1e-5)


def test_one_ranks_request_stops_all(by_rank):
    assert [seen["stopped at"] for seen in by_rank] == [2] * RANKS
