"""FSDP's options, meta models and untidy programs, on four ranks in one launch."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.strategies.harness import (
    alone,
    batches,
    launch,
    messages,
    mlp,
    program,
    refusal,
    run_all,
    train,
)
from tests.support.training import assert_same, sgd
from torchbay import Engine, MisconfigurationException
from torchbay.distributed.dtensors import full_tensor
from torchbay.strategies import FSDP

RANKS = 4
SAME_AS_ONE, OTHERS = {}, {}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.never = (nn.Linear(4, 4) for _ in range(3))
        self.norm = nn.LayerNorm(4)

    def forward(self, x, side):
        return self.norm(x + (self.left if side else self.right)(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(7, 4, padding_idx=5)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 7)
        self.head.weight = self.words.weight
        self.register_buffer("table", torch.arange(4.0), persistent=False)
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, x, side=0):
        x = x + self.words(torch.tensor(1)) * self.table
        x = checkpoint(self.blocks[0], x, side, use_reentrant=False)
        return self.head(self.blocks[1](x, not side))

    def generate(self, x):
        return self.head(self.blocks[0](x, 0))

    def initialize(self):
        for module in self.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        row = self.blocks[0].left.weight.data[3]
        nn.init.orthogonal_(self.blocks[1].left.weight)
        nn.init.trunc_normal_(self.blocks[1].right.weight)
        row.fill_(2)  # Through a view that was held while other weights came and went.
        self.blocks[0].right.bias.data = torch.arange(4.0)
        self.words.weight[5].zero_()
        self.table = torch.arange(4.0)
        self.count.zero_()


def on_meta():
    with torch.device("meta"):
        return Net()


def by_rank(worker, model, batch):
    """Each rank takes its own branch, and one process takes them all in turn."""
    ranks = [worker.rank] if worker.world_size > 1 else range(RANKS)
    parts = zip(ranks, batch.chunk(len(ranks)), strict=True)
    return sum(model(part, rank == 1).square().mean() for rank, part in parts) / len(ranks)


def decaying(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1)


NESTED = FSDP(wrap=lambda module: isinstance(module, Block | nn.LayerNorm))


class PackingLSTM(nn.LSTM):
    """As with cuDNN, each weight becomes a view of one new buffer."""

    @torch.no_grad()
    def flatten_parameters(self):
        weights = list(self.parameters())
        if all(type(each) is nn.Parameter for each in weights):
            packed = nn.utils.parameters_to_vector(weights).split([w.numel() for w in weights])
            for weight, part in zip(weights, packed, strict=True):
                weight.set_(part.view(weight.shape))


@program(SAME_AS_ONE, "fsdp")
def recurrent_weights_that_would_be_packed(worker):
    model, optimizer = worker.prepare(PackingLSTM(4, 4), sgd)
    return train(worker, model, optimizer, lambda batch: model(batch[None])[0].square().mean())


@program(SAME_AS_ONE, "fsdp", FSDP(wrap={Block}, replicas=2), FSDP(wrap=()), NESTED)
def branches_inside_blocks(worker):
    model, optimizer = worker.prepare(Net(), decaying)
    return train(worker, model, optimizer, functools.partial(by_rank, worker, model))


def mask_first(parameter):
    parameter.grad[0] = 0


@program(SAME_AS_ONE, "fsdp")
def gradient_hooks(worker):
    model = Net()
    model.blocks[0].right.weight.register_hook(lambda gradient: gradient.tril())
    model.head.bias.register_post_accumulate_grad_hook(mask_first)
    model, optimizer = worker.prepare(model, sgd)
    model.blocks[1].left.weight.register_hook(lambda gradient: gradient * 3)
    return train(worker, model, optimizer)


@program(SAME_AS_ONE, "fsdp", FSDP(replicas=2), "ddp")
def from_meta(worker):
    model, optimizer = worker.prepare(on_meta(), sgd, initialize=Net.initialize)
    assert model.head.weight is model.words.weight
    return train(worker, model, optimizer)


@program(SAME_AS_ONE, "fsdp", "ddp")
def a_meta_head_on_a_real_body(worker):
    model = mlp().append(nn.Linear(4, 4, device="meta"))
    model, optimizer = worker.prepare(model, sgd, initialize=lambda m: m[-1].reset_parameters())
    return train(worker, model, optimizer)


@program(SAME_AS_ONE, "fsdp")
def from_meta_and_a_checkpoint(worker):
    with torch.random.fork_rng():
        source = worker.prepare(Net())
    model, optimizer = worker.prepare(
        on_meta(), sgd, initialize=lambda m: setattr(m, "table", torch.arange(4.0))
    )
    assert "have no values" in refusal(lambda: model(torch.ones(1, 4)))
    model.load_state_dict(source.state_dict())
    return train(worker, model, optimizer)


@program(SAME_AS_ONE, "fsdp")
def parameters_used_after_a_forward_pass(worker):
    model, teacher = worker.prepare(Net()), worker.prepare(Net().requires_grad_(False))
    model(torch.ones(1, 4))
    optimizer, best = decaying(model.parameters()), copy.deepcopy(worker.state_dict(model))
    for batch in batches(worker):
        loss = (model(batch) - teacher(batch)).square().mean()
        model.zero_grad()
        worker.backward(loss + 0.1 * full_tensor(model.blocks[0].never.weight.square().sum()))
        worker.step(optimizer)
        with torch.no_grad():
            model(batch)
            model.head.bias.clamp_(-0.1, 0.1)
            for average, parameter in zip(teacher.parameters(), model.parameters(), strict=True):
                average.lerp_(parameter, 0.5)
    model.load_state_dict(best)
    return worker.state_dict(nn.ModuleList([model, teacher]))


@program(OTHERS, "fsdp")
def what_torch_would_get_wrong(worker):
    model, optimizer = worker.prepare(nn.Sequential(mlp()), sgd)
    model.forward = lambda x: checkpoint(model[0], x.requires_grad_(), use_reentrant=True)
    loss = model(torch.ones(4)).sum() + model(torch.zeros(4)).sum()
    lost = refusal(lambda: (worker.backward(loss), worker.step(optimizer)))
    other = worker.prepare(mlp()).to(worker.device)
    other(torch.ones(4))
    other[0].bias.data = other[0].bias.data.clamp(0)
    return lost, refusal(lambda: other(torch.ones(4)))


@program(SAME_AS_ONE, "fsdp")
def a_change_in_place_between_blocks(worker):
    model, optimizer = worker.prepare(nn.Sequential(mlp(), nn.ReLU(inplace=True), mlp()), sgd)
    return train(worker, model, optimizer, lambda batch: model(batch[None]).square().mean())


@program(SAME_AS_ONE, "fsdp")
def generate(worker):
    with torch.no_grad():
        return {"output": worker.prepare(Net()).generate(torch.ones(1, 4))}


@program(OTHERS, "fsdp", FSDP(replicas=2))
def shares(worker):
    model, held = Net(), []
    sizes = {id(each): each.numel() for each in model.parameters()}
    for block in model.blocks:  # Each block is moved, and sharded, before the next.
        block.to = lambda device: held.append([type(b).__name__ for b in model.blocks])
    worker.prepare(model)
    return sum(each.to_local().numel() for each in model.parameters()) / sum(sizes.values()), held


@program(OTHERS, "fsdp")
def refusals(worker):
    experts = worker.prepare(nn.Sequential(mlp(), mlp()))
    experts.forward = lambda x: experts[worker.rank % 2](x)
    return {
        "experts": refusal(lambda: experts(torch.ones(4))),
        "buffer": refusal(lambda: worker.prepare(on_meta())),
        "real": refusal(lambda: worker.prepare(Net(), initialize=Net.initialize)),
        "twice": refusal(lambda: worker.prepare(nn.Sequential(worker.prepare(mlp())))),
    }


@program(OTHERS, FSDP(wrap={nn.Conv1d}))
def a_wrap_that_matches_nothing(worker):
    return messages(lambda: worker.prepare(Net()))[1]


def mixed(worker):
    model, gathered = nn.Sequential(nn.BatchNorm1d(4), Net()), []
    model, optimizer = worker.prepare(model, sgd, sync_batchnorm=True)
    model[1].blocks[0].right.register_forward_pre_hook(lambda m, _: gathered.append(m.weight.dtype))
    for batch in batches(worker):
        with worker.autocast():
            loss = model(batch).float().square().mean()
        worker.backward(loss)
        worker.step(optimizer)
        optimizer.zero_grad()
    with torch.no_grad():
        outside = model.eval()(torch.ones(1, 4))
    return worker.state_dict(model), gathered[0], outside.dtype


def weight_average(worker):
    for parameter in worker.prepare(Net()).parameters():
        torch.zeros(parameter.shape).lerp_(parameter, 0.1)


def rank(folder):
    def explained(job):
        return refusal(lambda: Engine(accelerator="cpu", strategy="fsdp").spawn(job))

    precisions = {low: (mixed, FSDP(low_precision_gathers=low)) for low in (True, False)}
    return {
        **run_all(SAME_AS_ONE | OTHERS),
        **run_all(precisions, precision="bf16-mixed"),
        "average": explained(weight_average),
        "copy": explained(lambda worker: copy.deepcopy(worker.prepare(Net()))),
    }


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return launch(f"{__name__}:rank", tmp_path_factory.mktemp("fsdp"), RANKS)


@pytest.mark.slow
class TestOnFourRanks:
    @pytest.mark.parametrize("name", SAME_AS_ONE)
    def test_the_weights_are_those_of_one_process(self, seen, name):
        for found in seen[name]:
            assert_same(found, alone(SAME_AS_ONE[name][0]), 1e-5)

    def test_each_rank_holds_its_share_and_blocks_are_placed_one_at_a_time(self, seen):
        for name, copies in (("shares-0", 1), ("shares-1", 2)):
            assert sum(share for share, _ in seen[name]) == pytest.approx(copies)
            assert seen[name][0][1] == [["Block", "Block"], ["FSDPBlock", "Block"]]

    def test_what_cannot_be_right_is_refused_with_the_remedy(self, seen):
        for said in seen["refusals-0"]:
            assert "different blocks" in said["experts"]
            assert "['table']" in said["buffer"]
            assert "already has its weights" in said["real"]
            assert "sharded already" in said["twice"]
        lost, assigned = seen["what_torch_would_get_wrong-0"][0]
        assert "use_reentrant=False" in lost
        assert "data of Linear.bias" in assigned
        assert "matches no part" in seen["a_wrap_that_matches_nothing-0"][0]
        assert all("worker.state_dict(model)" in seen[name][0] for name in ("average", "copy"))

    def test_mixed_precision_gathers_in_16_bits_and_keeps_float32_weights(self, seen):
        wanted = alone(mixed)[0]
        for is_low, dtype in ((True, torch.bfloat16), (False, torch.float32)):
            weights, gathered, outside = seen[is_low][0]
            assert (gathered, outside) == (dtype, torch.float32)
            assert_same(weights, wanted, 3e-2)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"wrap": Block}, "set of module classes"),
        ({"wrap": "Block"}, "'Block'"),
        ({"replicas": 0}, "=0"),
    ],
)
def test_bad_settings_are_refused_at_once(options, said):
    with pytest.raises(MisconfigurationException, match=said):
        FSDP(**options)


def test_replicas_must_divide_the_devices():
    with pytest.raises(MisconfigurationException, match="does not divide the 4 devices"):
        Engine(accelerator="cpu", devices=4, strategy=FSDP(replicas=3)).spawn(print)


def test_on_one_device_a_meta_model_is_initialized_or_refused():
    def job(worker):
        model = worker.prepare(nn.Sequential(nn.BatchNorm1d(4, device="meta")))
        bypassing = refusal(lambda: worker.backward(model[0].weight.sum()))
        return bypassing, worker.prepare(on_meta(), initialize=Net.initialize).state_dict()

    said, weights = alone(job)
    assert "5 tensor(s)" in said
    assert all(each.isfinite().all() for each in weights.values())
