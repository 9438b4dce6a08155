"""Programs that are less tidy than a tutorial. One launch of two ranks runs them all."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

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
from torchbay.distributed.dtensors import full_tensor
from torchbay.engine.stepping import _clip
from torchbay.strategies import DDP

pytestmark = pytest.mark.slow

RANKS = 2
PLAIN = DDP(find_unused_parameters=False, bucket_cap_mb=1e-4)
SAME_AS_ONE, OTHERS = {}, {}


@program(SAME_AS_ONE, "ddp", PLAIN)
def clipping_after_a_direct_backward(worker):
    model = worker.prepare(nn.ModuleList([mlp(), mlp()]))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches(worker):
        model[0](batch).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@program(SAME_AS_ONE, "ddp", PLAIN)
def layers_added_and_replaced(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    train(worker, model, optimizer)
    model[0] = nn.Linear(4, 4)
    worker.prepare(model)
    optimizer.add_param_group({"params": model[0].parameters()})
    train(worker, model, optimizer)
    torch.manual_seed(worker.rank)
    model.extend([nn.BatchNorm1d(4), nn.Linear(4, 2)])
    _, optimizer = worker.prepare(model, sgd, sync_batchnorm=True)
    return train(worker, model, optimizer)


def mask_first_row(parameter):
    parameter.grad[0] = 0


@program(SAME_AS_ONE, "ddp", PLAIN)
def gradient_hooks(worker):
    model, optimizer = worker.prepare(nn.ModuleList([mlp(), mlp()]), sgd)
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient * 2)
        parameter.register_post_accumulate_grad_hook(mask_first_row)
    return train(worker, model, optimizer, lambda batch: model[0](batch).square().mean())


@program(SAME_AS_ONE, "ddp", PLAIN)
def a_round_trip_through_another_type_on_one_rank(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    train(worker, model, optimizer)
    if worker.is_main:
        model.double().float()
    return train(worker, model, optimizer)


@program(SAME_AS_ONE)
def a_gan(worker):
    generator, first = worker.prepare(mlp(nn.BatchNorm1d(4)), sgd, sync_batchnorm=True)
    critic, second = worker.prepare(mlp(), sgd)
    for batch in batches(worker):
        fake = generator(batch)
        second.zero_grad()
        worker.backward((critic(fake.detach()) - critic(batch)).mean())
        worker.step(second)
        critic.requires_grad_(False)
        first.zero_grad()
        worker.backward(-critic(fake).mean())
        worker.step(first)
        critic.requires_grad_(True)
    return nn.ModuleList([generator, critic]).state_dict()


@program(SAME_AS_ONE, "ddp", "fsdp")
def one_optimizer_over_two_models(worker):
    first = worker.prepare(mlp())
    second, optimizer = worker.prepare(mlp(), lambda own: sgd([*own, *first.parameters()]))
    both = nn.Sequential(first, second)
    return train(worker, both, optimizer)


@program(SAME_AS_ONE, "ddp", PLAIN, "fsdp")
def a_contrastive_loss(worker):
    model, optimizer = worker.prepare(mlp(), sgd)

    def loss(batch):
        sides = worker.all_gather({"left": model(batch), "right": [model(batch.flip(1)).double()]})
        left = torch.cat([each["left"] for each in sides])
        right = torch.cat([each["right"][0] for each in sides]).float()
        return nn.functional.cross_entropy(left @ right.T, torch.arange(len(left)))

    return train(worker, model, optimizer, loss)


@program(SAME_AS_ONE)
def gathering_from_a_rank_with_no_gradient(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    rows = torch.arange(12.0).view(3, 4) / 12

    def loss(batch):
        parts = [model(rows[:2]), rows[2:]]
        gathered = worker.all_gather(parts[worker.rank]) if worker.world_size > 1 else parts
        return torch.cat(gathered).sum(0).square().mean()

    return train(worker, model, optimizer, loss)


@program(SAME_AS_ONE, DDP(bucket_cap_mb=1e-4), PLAIN)
def a_collective_in_a_hook_beside_a_branch(worker):
    model, optimizer = worker.prepare(nn.ModuleList([mlp(), mlp(), mlp()]), sgd)

    def loss(batch):
        hidden = model[0](batch)
        hidden.register_hook(lambda own: own * worker.all_reduce(torch.ones(16)).mean())
        heads = [worker.rank] if worker.world_size > 1 else [0, 1]
        parts = zip(heads, hidden.chunk(len(heads)), strict=True)
        return sum(model[1 + head](part).square().mean() for head, part in parts) / len(heads)

    return train(worker, model, optimizer, loss)


@program(SAME_AS_ONE, "ddp", PLAIN)
def sparse_adam(worker):
    model = worker.prepare(nn.Embedding(9, 4, sparse=True))
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
    # Row 1 comes back with a gradient of zero, and still moves by its momentum.
    for step, words in enumerate(torch.tensor([[0, 1, 2, 3], [4, 5, 0, 1], [6, 6, 7, 2]])):
        for own in words.chunk(worker.world_size)[worker.rank].chunk(2):
            mask = (own != 1) | (step == 0)
            worker.backward((model(own).square().sum(1) * mask).mean())
        worker.step(optimizer)
        optimizer.zero_grad(set_to_none=step == 0)
    return model.state_dict()


@program(SAME_AS_ONE)
def gradients_assigned_by_hand(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    for batch in batches(worker):
        gradients = torch.autograd.grad(model(batch).square().mean(), [*model.parameters()])
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.copy_(gradient)
        worker.step(optimizer)
    return model.state_dict()


@program(SAME_AS_ONE)
def a_compiled_step(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    step = torch.compile(optimizer.step, backend="eager")
    for batch in batches(worker, 2):
        worker.backward(model(batch).square().mean())
        messages(step)
    return model.state_dict()


@program(SAME_AS_ONE)
def a_whole_compiled_iteration(worker):
    model, optimizer = worker.prepare(mlp(), sgd)

    @torch.compile(backend="eager")
    def iteration(batch):
        with worker.autocast():
            loss = model(batch).square().mean()
        worker.backward(loss)
        worker.step(optimizer)
        optimizer.zero_grad()

    messages(lambda: [iteration(batch) for batch in batches(worker)])
    return model.state_dict()


@program(SAME_AS_ONE)
def a_buffer_of_one_strided_element(worker):
    model = mlp()
    model.register_buffer("corner", torch.full((1, 3), worker.rank, dtype=torch.float64)[:, 0])
    return worker.prepare(model).state_dict()


@program(SAME_AS_ONE)
def a_batch_size_that_grows_with_the_epoch(worker):
    class Growing(DataLoader):
        def set_epoch(self, epoch):
            self.batch_sampler.batch_size = 2 * (1 + epoch) // worker.world_size

    rows = torch.arange(32.0).view(8, 4).sin()
    sampler = DistributedSampler(rows, worker.world_size, worker.rank, shuffle=False)
    model, optimizer = worker.prepare(mlp(), sgd)
    loader = worker.prepare_loader(Growing(rows, 8, sampler=sampler))
    for _ in range(2):
        for batch in loader:
            worker.backward(model(batch).square().mean(), weight=loader.weight)
            worker.step(optimizer)
            optimizer.zero_grad()
    return model.state_dict()


@program(SAME_AS_ONE)
def pruning_after_prepare(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    torch.manual_seed(worker.rank)
    prune.random_unstructured(model[0], "weight", 0.5)
    return train(worker, worker.prepare(model), optimizer)


@program(OTHERS)
def other_causes_of_drift(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    prune.random_unstructured(model[0], "weight", 0.5)
    pruned = refusal(lambda: train(worker, model, optimizer))
    model, optimizer = worker.prepare(mlp(), sgd)
    optimizer.param_groups[0]["lr"] /= 1 + worker.rank  # As a plateau of one rank's loss would.

    def second_order():
        model(torch.ones(4)).sum().backward(create_graph=True)

    return (
        refusal(lambda: worker.prepare(nn.Sequential(nn.Embedding(3, 2, max_norm=1)))),
        pruned,
        refusal(lambda: train(worker, model, optimizer)),
        messages(lambda: refusal(second_order))[0],
    )


@program(OTHERS)
def a_weight_that_is_not_finite_on_one_rank(worker):
    said = []
    for rank, value in enumerate([torch.nan, torch.inf]):
        model, optimizer = worker.prepare(mlp(), sgd)
        if worker.rank == rank:
            model[0].bias.data[0] = value
        said.append(refusal(functools.partial(worker.step, optimizer)))
    return said


@program(SAME_AS_ONE)
def lbfgs_with_a_line_search(worker):
    model = worker.prepare(nn.Linear(4, 1).double())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    (batch,) = batches(worker, 1)

    def closure():
        optimizer.zero_grad()
        loss = (model(batch.double()) - 1).pow(4).mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    return model.state_dict()


@program(SAME_AS_ONE)
def a_step_straight_after_no_sync(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    for batch in batches(worker):
        with worker.no_sync(model):
            worker.backward(model(batch).square().mean())
        optimizer.zero_grad()
        with worker.no_sync(model):
            worker.backward(model[0](batch).square().mean())
        optimizer.step()
    return model.state_dict()


@program(SAME_AS_ONE, "ddp", PLAIN)
def a_backward_pass_that_fails_on_every_rank(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    hidden = model[0](torch.ones(1, 4))
    hidden.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        worker.backward(model[2](hidden).sum())
    optimizer.zero_grad()
    return train(worker, model, optimizer)


@program(SAME_AS_ONE)
def a_gradient_penalty_through_synced_batch_norm(worker):
    model, optimizer = worker.prepare(mlp(nn.BatchNorm1d(4)), sgd, sync_batchnorm=True)

    def loss(batch):
        scores = model(batch.requires_grad_())
        (slope,) = torch.autograd.grad(scores.square().sum(), batch, create_graph=True)
        return slope.square().mean()

    return train(worker, model, optimizer, loss)


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("table", torch.arange(2.0))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("late", None)
        self.register_buffer("scale", torch.rand(4))
        self.register_buffer("expanded", torch.rand(1).expand(4))
        self.register_buffer("sparse", torch.rand(4).diag().to_sparse())
        self.register_buffer("csr", torch.rand(4).diag().to_sparse_csr())
        self.register_buffer("strided", torch.rand(4, 4).T[::2])
        for dtype in (torch.bool, torch.int16, torch.uint16, torch.complex64, torch.float8_e5m2):
            self.register_buffer(str(dtype)[6:] + "s", (torch.rand(3) * 2).floor().to(dtype))

    def forward(self, x, length):
        if length > len(self.table):
            self.table = torch.arange(float(length))
        self.cache, self.late = torch.tensor([float(length)]), x.mean().detach()
        return self.layer(x * self.scale) * self.table[length - 1]


@program(OTHERS, "ddp", "fsdp")
def buffers(worker):
    torch.manual_seed(worker.rank)
    model, optimizer = worker.prepare(messages(Buffered)[0], sgd)
    train(worker, model, optimizer, lambda batch: model(batch, 3 + 4 * worker.rank).mean())
    return {name: each.to_dense().tolist() for name, each in model.named_buffers()}


@program(OTHERS)
def late_layers(worker):
    model, optimizer = worker.prepare(mlp().requires_grad_(False), sgd)
    model.append(nn.Linear(4, 4))
    optimizer.add_param_group({"params": model[-1].parameters()})
    model(batches(worker)[0]).mean().backward()
    return refusal(optimizer.step), refusal(lambda: worker.prepare(model))


@program(OTHERS)
def a_parameter_outside_every_model(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    if worker.is_main:  # An optimizer of one rank's own makes no collective.
        (noise := torch.ones(1, requires_grad=True)).backward()
        sgd([noise]).step()
    optimizer.add_param_group({"params": [scale := nn.Parameter(torch.ones(3, 1, 1))]})
    return refusal(lambda: train(worker, model, optimizer, lambda x: (model(x) * scale).mean()))


@program(SAME_AS_ONE)
def groups_in_another_order_on_each_rank(worker):
    model, optimizer = worker.prepare(mlp(), lambda each: sgd(each[:: -1 if worker.rank else 1]))
    assert optimizer.param_groups[0]["params"][0] is model[0].weight
    return train(worker, model, optimizer)


@program(OTHERS)
def batches_out_of_turn(worker):
    def one_ahead():
        model = worker.prepare(nn.BatchNorm1d(4), sync_batchnorm=True)
        records = list(worker.prepare_loader([torch.eye(4)] * 3).weighted())
        loss = model(records[-1].batch).mean()
        if not records[-1].samples:
            worker.backward(loss, weight=records[-1].weight)

    def two_at_once():
        short, long = (iter(worker.prepare_loader([torch.eye(4)] * n)) for n in (1, 2))
        next(short), next(long)
        norm(torch.eye(4))

    norm = worker.prepare(nn.BatchNorm1d(4), sync_batchnorm=True)
    return refusal(one_ahead), refusal(two_at_once)


@program(SAME_AS_ONE)
def clipping_plain_and_sharded_gradients(worker):
    model = mlp()
    for at, each in enumerate(model.parameters()):
        each.grad = torch.full_like(each, at + 1.0)
    if worker.world_size > 1:
        mesh, weight = init_device_mesh("cpu", (worker.world_size,)), model[0].weight
        model[0].weight = nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(0)]))
        model[0].weight.grad = distribute_tensor(weight.grad, mesh, [Shard(0)])
    norm = _clip(list(model.parameters()), 0.5)
    return {"norm": norm, **{name: full_tensor(p.grad) for name, p in model.named_parameters()}}


class Editing(nn.Linear):
    def forward(self, x):
        self.edit(self.weight)
        return super().forward(x)


@program(OTHERS, "fsdp")
def edits_in_forward(worker):
    said = []
    for edit in (lambda w: w.data.mul_(2), torch.no_grad()(lambda w: w.clamp_(-9, 9))):
        (model := Editing(4, 4)).edit = edit
        said.append(refusal(functools.partial(worker.prepare(model), torch.ones(4))))
    return said


@program(SAME_AS_ONE, "fsdp")
def a_gradient_that_is_assigned_after_a_step_without_one(worker):
    (model := mlp()).spare = nn.Parameter(torch.ones(4))
    model, optimizer = worker.prepare(model, sgd)
    train(worker, model, optimizer, steps=1)
    model.spare.grad = torch.ones_like(model.spare)
    worker.step(optimizer)
    return worker.state_dict(model)


@program(OTHERS)
def refusals(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    if worker.is_main:
        unequal = refusal(model(torch.ones(4)).sum().backward)
    else:
        unequal = refusal(optimizer.step)
    pair = [worker.all_gather(torch.ones(1, requires_grad=True)) for _ in range(2)]
    crossed = refusal(sum(pair[worker.rank]).backward)
    norms = worker.prepare(nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4)), sync_batchnorm=True)
    layers = refusal(lambda: norms[worker.rank](torch.ones(2, 4)))
    model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    return unequal, crossed, layers, refusal(lambda: worker.backward(model(torch.ones(4)).sum()))


@program(OTHERS, PLAIN)
def reentrant_on_the_plain_path(worker):
    model, hidden = worker.prepare(mlp()), torch.ones(4, requires_grad=True)
    for _ in range(2):
        hidden = checkpoint(model, hidden, use_reentrant=True)
    return refusal(lambda: worker.backward(hidden.sum()))


@program(OTHERS, "fsdp")
def a_layer_added_under_fsdp(worker):
    model = worker.prepare(mlp())
    return refusal(lambda: worker.prepare(model.append(nn.Linear(4, 4))))


@program(SAME_AS_ONE)
def a_filler_that_is_not_finite_beside_synced_batch_norm(worker):
    model, optimizer = worker.prepare(mlp(nn.BatchNorm1d(4)), sgd, sync_batchnorm=True)
    for each in worker.prepare_loader([torch.arange(12.0).view(3, 4).sin()]).weighted():
        worker.backward(model(each.batch).square().sum() / each.samples, weight=each.weight)
        worker.step(optimizer)
    return model.state_dict()


@program(SAME_AS_ONE, "ddp", "fsdp")
def a_batch_without_labels_beside_synced_batch_norm(worker):
    model, optimizer = worker.prepare(mlp(nn.BatchNorm1d(4)), sgd, sync_batchnorm=True)
    mask = (torch.arange(12) < 6).chunk(worker.world_size)[worker.rank]
    for batch in batches(worker):
        loss = (model(batch).square().sum(1) * mask).sum() / mask.sum()
        worker.backward(loss, weight=worker.world_size * int(mask.sum()) / 6)
        worker.step(optimizer)
        optimizer.zero_grad()
    return worker.state_dict(model)


@program(SAME_AS_ONE)
def a_parameter_that_the_graph_reaches_with_no_gradient(worker):
    model, optimizer = worker.prepare(nn.Linear(4, 4), lambda p: torch.optim.SGD(p, 0.1, 0, 0, 0.5))

    def loss(batch, cut):
        parts = [model.weight.sum(0), model.bias.clone()]
        parts[cut].grad_fn.register_prehook(lambda gradients: (None,))
        return (batch * parts[0] + parts[1]).square().mean()

    for cut in range(2):  # One of them is the last to arrive.
        train(worker, model, optimizer, functools.partial(loss, cut=cut))
    return model.state_dict()


@program(SAME_AS_ONE)
def a_layer_removed_after_prepare(worker):
    model, optimizer = worker.prepare(mlp(), sgd)
    train(worker, model, optimizer)
    del model[0]
    return train(worker, model, optimizer)


@program(OTHERS)
def a_filler_leaves_no_trace(worker):
    model = worker.prepare(nn.ModuleList([mlp(), mlp()]))
    loader = worker.prepare_loader([torch.ones(1, 4)] * (2 - worker.rank), shard=False)
    for batch in loader:
        model.zero_grad()
        loss = model[worker.rank](batch).mean()
        worker.backward(loss / loader.samples, weight=loader.weight)
    gradients = [each[0].weight.grad for each in model]
    for batch in loader:  # Each rank's own tensor has the hook, so this needs no collective.
        own = worker.all_gather(model[0](batch))[worker.rank]
        said = refusal(functools.partial(torch.autograd.grad, own.sum(), own))
    return gradients, said


EVENTS = []


def noting_hook(group, bucket):
    EVENTS.append("bucket")
    return default_hooks.allreduce_hook(group, bucket)


@program(OTHERS, DDP(bucket_cap_mb=0.5, comm_hook=noting_hook))
def overlap(worker):
    model = worker.prepare(nn.ModuleList(nn.Linear(512, 512) for _ in range(4)))
    seen = {}
    for name in ("plain", "checkpointed"):
        EVENTS.clear()
        model.zero_grad()
        hidden = model[0](torch.ones(512) + worker.rank)
        hidden.register_hook(lambda _: EVENTS.append("first layer"))
        block = nn.Sequential(model[1], model[2])  # The last layer is unused.
        hidden = block(hidden) if name == "plain" else checkpoint(block, hidden, use_reentrant=True)
        worker.backward(hidden.mean())
        seen[name] = list(EVENTS), copy.deepcopy([each.grad for each in model.parameters()])
    return seen


@program(OTHERS, DDP(find_unused_parameters=False, bucket_cap_mb=1), "ddp")
def compiled_model(worker):
    torch.compiler.reset()
    model = worker.prepare(nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))))
    compiled = torch.compile(model, backend="eager")
    worker.backward(compiled(torch.ones(512) + worker.rank).mean())
    return model[0].weight.grad


@program(
    OTHERS,
    "ddp",
    DDP(comm_hook=default_hooks.fp16_compress_hook),
    DDP(comm_hook=powerSGD_hook.powerSGD_hook, comm_state=powerSGD_hook.PowerSGDState),
)
def hooked(worker):
    model, optimizer = worker.prepare(nn.ModuleList([mlp(), mlp()]), torch.optim.AdamW)
    return train(worker, model, optimizer, lambda batch: model[0](batch).square().mean())


@program(OTHERS)
def bytes_kept_by_synced_batch_norm(worker):
    norm, kept = worker.prepare(nn.BatchNorm2d(8), sync_batchnorm=True), {}
    batch = torch.randn(4, 8, 16, 16, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.setdefault(t.untyped_storage(), t), lambda t: t
    ):
        result = norm(batch)
    return sum(each.nbytes() for each in kept) / batch.nbytes, result.dtype


def rank(folder):
    warnings.simplefilter("error")
    return run_all(SAME_AS_ONE | OTHERS)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return launch(f"{__name__}:rank", tmp_path_factory.mktemp("ddp"), RANKS)


@pytest.mark.parametrize("name", SAME_AS_ONE)
def test_the_weights_are_those_of_one_process(seen, name):
    assert_same(seen[name][0], alone(SAME_AS_ONE[name][0]), 1e-5)
    assert_same(*seen[name])


@pytest.mark.parametrize("name", ["buffers-0", "buffers-1"])
def test_buffers_of_any_kind_follow_rank_0_and_caches_stay_each_ranks_own(seen, name):
    first, second = seen[name]
    assert [(len(each["table"]), each["cache"]) for each in (first, second)] == [(3, [3]), (7, [7])]
    assert {key for key in first if first[key] != second[key]} == {"table", "cache"}


def test_a_layer_that_was_not_prepared_is_refused(seen):
    for at_step, too_late in seen["late_layers-0"]:
        assert "gained 3.weight, 3.bias after prepare" in at_step
        assert "have gradients already" in too_late


def test_batch_norm_does_not_guess_whether_a_batch_is_a_filler(seen):
    (_, on_rank_0), (ahead, several) = seen["batches_out_of_turn-0"]
    assert on_rank_0 == several
    assert "Use each batch before you read the next" in ahead
    assert "Several loaders" in several


def test_fsdp_refuses_a_forward_pass_that_edits_a_weight(seen):
    assert all("Editing.weight in place" in e for e in seen["edits_in_forward-0"][0])


def test_a_parameter_that_nothing_averages_is_named(seen):
    assert all("shape (3, 1, 1)" in each for each in seen["a_parameter_outside_every_model-0"])


def test_other_causes_of_drift_are_named(seen):
    renormalized, pruned, drifted, second_order = seen["other_causes_of_drift-0"][0]
    assert "'0' has a max_norm" in renormalized
    assert "gained 0.weight_mask after prepare" in pruned
    assert "After 1 step(s), ['0.weight', '0.bias', '2.weight']" in drifted
    assert "create_graph=True" in second_order
    assert all("['0.bias']" in e for e in seen["a_weight_that_is_not_finite_on_one_rank-0"][0])


def test_what_cannot_be_right_is_refused_on_every_rank(seen):
    for unequal, crossed, layers, early in seen["refusals-0"]:
        assert "more backward passes" in unequal
        assert "backpropagates through all_gather number" in crossed
        assert "different batch norm layers" in layers
        assert "inside the backward pass" in early
    assert all("use_reentrant=False" in each for each in seen["reentrant_on_the_plain_path-0"])
    assert all("3.weight" in each for each in seen["a_layer_added_under_fsdp-0"])


def test_a_repeated_batch_gives_no_gradient_even_if_its_loss_is_not_finite(seen):
    for (used, unused), _ in seen["a_filler_leaves_no_trace-0"]:
        assert used.isfinite().all()
        assert unused is None
    assert ["repeats a batch" in said for _, said in seen["a_filler_leaves_no_trace-0"]] == [0, 1]


def test_buckets_travel_during_the_pass_or_after_it_with_the_same_bits(seen):
    plain, checkpointed = seen["overlap-0"][0].values()
    assert plain[0].index("first layer") >= 2
    assert checkpointed[0].index("first layer") == 0
    assert len(plain[0]) == len(checkpointed[0]) > 4
    torch.testing.assert_close(plain[1], checkpointed[1], rtol=0, atol=0)


def test_a_compiled_model_gets_the_same_gradients_with_or_without_the_search(seen):
    torch.testing.assert_close(seen["compiled_model-0"][1], seen["compiled_model-1"][0])


def test_torchs_communication_hooks_run_and_leave_unused_parameters_alone(seen):
    exact, halved, low_rank = (seen[f"hooked-{at}"][0] for at in range(3))
    assert_same(halved, exact, 1e-4)
    assert_same(low_rank, exact, 1e-6)
    assert not torch.equal(halved["0.0.weight"], exact["0.0.weight"])
    assert torch.equal(halved["1.0.weight"], exact["1.0.weight"])


def test_synced_batch_norm_keeps_little_more_than_its_input(seen):
    share, dtype = seen["bytes_kept_by_synced_batch_norm-0"][0]
    assert (share, dtype) == (pytest.approx(1, abs=0.02), torch.bfloat16)
