"""The simulated device. It cannot be unloaded, so each `check_*` runs in a process of its own."""

import copy
import importlib
import io
import pickle
import threading
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.sim import needs_the_device
from tests.testing.forks import in_forks

pytestmark = needs_the_device

DEVICES = ("sim:0", "sim:1")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def train(device, optimizer_type, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(9, 4),
        nn.Conv2d(2, 3, 3),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(12, 8),
        nn.BatchNorm1d(8),
        nn.GELU(),
        nn.Dropout(0.15),
        nn.LayerNorm(8),
        nn.Tanh(),
        nn.Linear(8, 3),
    ).to(device)
    kind = torch.device(device).type
    optimizer = optimizer_type(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(kind, init_scale=2.0**17, enabled=dtype == torch.float16)
    torch.manual_seed(1)  # initialising the weights advanced only the CPU's stream
    for _ in range(4):
        tokens = torch.randint(9, (6, 2, 4), device=device)
        with torch.autocast(kind, dtype, enabled=dtype is not None):
            logits = model(tokens)
            loss = functional.cross_entropy(logits, tokens[:, 0, 0] % 3)
            loss = loss + functional.mse_loss(logits, torch.zeros_like(logits))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return logits, loss, model.state_dict(), optimizer.state_dict()["state"], scaler.state_dict()


def check_training_equals_the_cpus():
    for device, optimizer_type, dtype in [
        ("sim:0", torch.optim.Adam, None),
        ("sim:1", torch.optim.AdamW, torch.bfloat16),
        ("sim:1", torch.optim.SGD, torch.float16),
    ]:
        assert_same(train(device, optimizer_type, dtype), train("cpu", optimizer_type, dtype))


def check_placement():
    first, second = (torch.ones(2, 2, device=device) for device in DEVICES)
    for other in (torch.ones(2, 2), second):
        for op in (torch.add, torch.matmul, functional.mse_loss, lambda *pair: torch.cat(pair)):
            with pytest.raises(RuntimeError, match="same device"):
                op(first, other)
    assert (second * torch.tensor(2.0))[torch.tensor([0])].device == second.device

    with pytest.raises(RuntimeError, match="indices"):
        torch.ones(2)[torch.zeros(1, dtype=torch.int64, device="sim")]


def check_a_missing_index_means_the_current_device():
    def made():
        host = torch.ones(1, requires_grad=True)
        moved = [host.to("sim"), host.to("sim", torch.half), host.to("sim:0").to("sim"), host.sim()]
        moved += [torch.ones(1, device="sim"), torch.tensor([1], device="sim")]
        moved += [nn.Linear(1, 1).to("sim").weight]
        moved[0].sum().backward()
        assert host.grad.is_cpu
        assert host.to("sim:0").device.index == 0
        return {each.device.index for each in moved}

    assert made() == {0}
    with torch.sim.device(1):
        assert made() == {1}
    with torch.accelerator.device_index(1):
        assert made() == {1} == {torch.accelerator.current_device_index()}
    assert made() == {0}
    torch.accelerator.set_device_index(1)
    with torch.inference_mode():
        assert torch.ones(1).to("sim").device.index == 1
    with pytest.raises(RuntimeError, match="has 2 devices"):
        torch.ones(1).to("sim:2")


def check_tied_weights_stay_tied_and_an_earlier_optimizer_trains():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = weight = model[0].weight
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), weight.detach().clone()
    model.to("sim:1")(torch.tensor([0, 1], device="sim:1")).sum().backward()
    optimizer.step()
    assert model.cpu()[0].weight is model[1].weight is weight
    assert weight.grad.is_cpu
    assert not torch.equal(weight, before)


def check_an_error_in_a_backward_pass_is_raised():
    def fail(*ignored):
        raise KeyError("mine") from OSError()

    class Failing(torch.autograd.Function):
        forward, backward = staticmethod(lambda context, x: x * 2), staticmethod(fail)

    def hooked(x):
        x.register_hook(fail)
        return x

    def recomputed(x, is_reentrant):
        steps = iter([torch.sin, fail])
        return checkpoint(lambda x: next(steps)(x), x, use_reentrant=is_reentrant)

    ways = [hooked, Failing.apply, *(partial(recomputed, is_reentrant=x) for x in (False, True))]
    for device in DEVICES * 20:  # Python compiles a function anew once it has run often.
        leaf = torch.ones(2, device=device, requires_grad=True)
        for way in ways:
            with pytest.raises(KeyError, match="mine") as caught:
                way(leaf * 2).sum().backward()
            assert isinstance(caught.value.__cause__, OSError)
        with pytest.raises(KeyError, match="mine"):
            torch.autograd.grad(hooked(leaf * 2).sum(), leaf)
        assert torch.autograd.grad(checkpoint(torch.neg, leaf, use_reentrant=False).sum(), leaf)


def check_any_thread_can_go_backward_on_the_second_device():
    leaf = torch.ones(2, device="sim:1", requires_grad=True)
    thread = threading.Thread(target=(leaf * 3).sum().backward)
    thread.start()
    thread.join()
    assert leaf.grad.tolist() == [3, 3]
    assert torch.autograd.is_multithreading_enabled()


def check_pinned_memory_and_copies_that_do_not_block():
    host = torch.arange(4.0)
    pinned = host.pin_memory()
    assert (host.is_pinned(), pinned.is_pinned(), pinned[1:].is_pinned()) == (False, True, True)
    assert pinned.pin_memory() is pinned
    assert_same(pinned.to("sim", non_blocking=True).to("cpu", non_blocking=True), host)
    for workers in (0, 1):
        (batch,) = DataLoader(host, 4, pin_memory=True, num_workers=workers)
        assert batch.is_pinned()
        assert_same(batch, host)


def check_torch_accelerator_counts_each_devices_memory():
    assert torch.accelerator.current_accelerator(check_available=True).type == "sim"
    assert torch.accelerator.device_count() == 2
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    whole = torch.ones(1000, device="sim:1")
    part = (whole + 1)[:10]
    assert [torch.accelerator.memory_allocated(each) for each in DEVICES] == [0, 8000]
    del whole
    assert (torch.sim.memory_allocated(1), torch.accelerator.max_memory_allocated(1)) == (
        4000,
        8000,
    )
    del part
    torch.accelerator.reset_peak_memory_stats(1)
    assert torch.sim.max_memory_allocated(1) == 0


def check_storages_and_compiling():
    storage = torch.UntypedStorage(8, device="sim:1")
    assert (str(storage.device), storage.nbytes()) == ("sim:1", 8)
    assert torch.UntypedStorage([1, 2]).tolist() == [1, 2]
    leaf = torch.ones(2, device="sim", requires_grad=True)
    torch.compile(lambda x: (x * 2).sum(), backend="aot_eager", fullgraph=True)(leaf).backward()
    assert leaf.grad.tolist() == [2, 2]


def check_random_streams():
    torch.manual_seed(3)
    host_state, device_state = torch.get_rng_state(), torch.sim.get_rng_state("sim:1")
    drawn = [torch.rand(4, device=device) for device in DEVICES]
    functional.dropout(drawn[1])
    assert_same(torch.get_rng_state(), host_state)
    assert_same(drawn, [torch.rand(4)] * 2)
    torch.sim.set_rng_state(device_state, "sim:1")
    assert_same(torch.rand(4, device="sim:1"), drawn[1])


def check_the_tests_layer_counts_reads_and_replaces_parameters():
    from tests.support.sim import reads

    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.to("sim:0").weight is not weight
    before = reads()
    model = nn.Linear(2, 2).to("sim:1")
    loss = model(torch.ones(3, 2).to("sim:1")).mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.Adam(model.parameters()).step()
    assert reads() == before
    for count, read in enumerate([torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, bool]):
        read(loss.detach())
        assert reads() == before + count + 1


def check_copies():
    tensor = torch.arange(6.0, device="sim:1")[2:]
    assert repr(tensor) == "tensor([2., 3., 4., 5.], device='sim:1')"
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for twin in (torch.load(file), copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))):
        assert twin.device == tensor.device
        assert_same(twin.add_(1), tensor + 1)


CHECKS = {name: check for name, check in globals().copy().items() if name.startswith("check_")}


def with_the_device(check):
    importlib.import_module("torchbay.sim")
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*use of fork")
    check()


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    cases = {name: partial(with_the_device, check) for name, check in CHECKS.items()}
    return in_forks(cases, tmp_path_factory.mktemp("sim"))


@pytest.mark.parametrize("name", CHECKS)
def test_the_device(outcome, name):
    outcome(name)
