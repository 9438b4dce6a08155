"""Checks of what a backend's device computes, against the CPU."""

import copy
import functools
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchbay.engine.precision import DTYPES, require_autocast
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.launch.processes import ProcessInUseError
from torchbay.strategies.choice import choose_strategy
from torchbay.testing.subject import NotApplicableError, Subject, expect
from torchbay.trainer.trainer import Trainer

_WORDS, _WIDTH, _SAMPLES = 12, 16, 22
_HALF_TOLERANCE = 0.05
_sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)


class _Net(nn.Module):
    def __init__(self, *, is_tied: bool = False) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.embedding = nn.Embedding(_WORDS, _WIDTH)
            self.body = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH), nn.Tanh())
            self.head = nn.Linear(_WIDTH, _WORDS)
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, words: Tensor) -> Tensor:
        logits: Tensor = self.head(self.body(self.embedding(words)))
        return logits


def placement(subject: Subject) -> str:
    def job(worker: Worker) -> str:
        words = _batch()[0]
        (moved,) = next(iter(worker.prepare_loader([(words,)])))
        for tensor in (moved, *worker.prepare(_Net()).parameters()):
            is_there = tensor.device.type == worker.device.type and (
                tensor.is_cpu or worker.device.index in (None, tensor.device.index)
            )
            expect(is_there, f"a tensor sent to {worker.device} is on {tensor.device}")
        expect(torch.equal(moved.cpu(), words), "a batch came back from the device changed")
        return f"the model and the batches are on {worker.device}"

    return subject.run(job)


def forward(subject: Subject) -> str:
    words = _batch()[0]
    found = subject.run(lambda worker: worker.prepare(_Net())(worker.to_device(words)).cpu())
    return _compare({"the output": found}, {"the output": _Net()(words)}, subject.tolerance)


def backward(subject: Subject) -> str:
    def job(worker: Worker) -> dict[str, Tensor]:
        model = worker.prepare(_Net())
        worker.backward(_loss(model, worker.to_device(_batch())))
        return _gradients(model)

    reference = _Net()
    torch.autograd.backward(_loss(reference, _batch()))
    return _compare(subject.run(job), _gradients(reference), subject.tolerance)


def optimizer(subject: Subject) -> str:
    found = subject.run(lambda worker: worker.state_dict(_trained(worker, _Net())))
    for name, before in _Net().state_dict().items():
        expect(not torch.equal(found[name], before), f"three steps left {name} unchanged")
    return _compare(found, _trained_on_host(_Net(), [_batch()] * 3), subject.tolerance)


def tied_weights(subject: Subject) -> str:
    def job(worker: Worker) -> dict[str, Tensor]:
        model = _trained(worker, _Net(is_tied=True))
        expect(model.head.weight is model.embedding.weight, "two tied weights have parted")
        return worker.state_dict(model)

    reference = _trained_on_host(_Net(is_tied=True), [_batch()] * 3)
    return _compare(subject.run(job), reference, subject.tolerance)


def precision(name: str, subject: Subject) -> str:
    backend = subject.backend()
    if hook := backend.hooks.supported_precisions:
        if name not in hook():
            raise NotApplicableError("the backend does not claim it")
    else:
        try:
            require_autocast(subject.run(lambda worker: worker.device.type), name)
        except MisconfigurationException as error:
            raise NotApplicableError("torch cannot autocast to it on this device") from error

    def job(worker: Worker) -> dict[str, Tensor]:
        model = worker.prepare(_Net())
        with worker.autocast():
            dtype = model(worker.to_device(_batch()[0])).dtype
        expect(dtype == DTYPES[name], f"under autocast a linear layer gave {dtype}")
        return worker.state_dict(_trained(worker, model))

    found = subject.run(job, name)
    start, wanted = _Net().state_dict(), _trained_on_host(_Net(), [_batch()] * 3)
    # The changes, because the weights themselves would be near enough with no training at all.
    changes = [{key: each[key] - start[key] for key in start} for each in (found, wanted)]
    return _compare(changes[0], changes[1], max(subject.tolerance, _HALF_TOLERANCE))


def checkpoint(subject: Subject) -> str:
    def job(path: Path, should_load: bool, worker: Worker) -> dict[str, Tensor]:
        model, sgd = worker.prepare(_Net(), _sgd)
        if should_load:
            worker.load(path, {"model": model, "optimizer": sgd})
        else:
            _step(worker, model, sgd)
            torch.rand(4, device=worker.device).cpu()
            worker.save(path, {"model": model, "optimizer": sgd})
        draw = torch.rand(4, device=worker.device).cpu()
        _step(worker, model, sgd)
        return {**worker.state_dict(model), "the next random draw": draw}

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.pt")
        unbroken = subject.run(functools.partial(job, path, False))
        resumed = subject.run(functools.partial(job, path, True))
    return _compare(resumed, unbroken, subject.tolerance, "the unbroken run")


def gradient_sync(subject: Subject) -> str:
    backend = subject.backend()
    count = backend.auto_count()
    # Some hardware runs on one device or on all, and the host makes as many as it is asked for.
    for wanted in dict.fromkeys([2, max(2, count)]):
        try:
            backend.devices(wanted)
            strategy = choose_strategy("auto", backend, wanted).name
            break
        except MisconfigurationException as error:
            refusal = error
    else:
        raise NotApplicableError(f"it needs two devices. {refusal}")

    model, samples = _Net(), TensorDataset(*_batch())
    trainer = Trainer(accelerator=backend.accelerator, devices=wanted, progress=False, timeout=120)
    try:
        trainer.fit(model, DataLoader(samples, batch_size=4), step=_loss, optimizer=_sgd)
    except ProcessInUseError as error:
        raise NotApplicableError(f"it has to run before the other checks. {error}") from error
    reference = _trained_on_host(_Net(), DataLoader(samples, batch_size=4 * wanted))
    detail = _compare(model.state_dict(), reference, subject.tolerance)
    return f"{strategy} on {wanted} devices: {detail}"


def _batch() -> tuple[Tensor, Tensor]:
    words = torch.arange(_SAMPLES) % _WORDS
    return words, (words * 5 + 1) % _WORDS


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]).float(), batch[1])


def _step(worker: Worker, model: nn.Module, sgd: torch.optim.Optimizer) -> None:
    sgd.zero_grad()
    with worker.autocast():
        loss = _loss(model, worker.to_device(_batch()))
    worker.backward(loss)
    worker.step(sgd)


def _trained(worker: Worker, model: _Net) -> _Net:
    model, sgd = worker.prepare(model, _sgd)
    for _ in range(3):
        _step(worker, model, sgd)
    return model


def _trained_on_host(
    model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]
) -> dict[str, Tensor]:
    sgd = _sgd(model.parameters())
    for batch in batches:
        sgd.zero_grad()
        torch.autograd.backward(_loss(model, batch))
        sgd.step()
    return copy.deepcopy(model.state_dict())


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    found = {name: each.grad for name, each in model.named_parameters()}
    return {
        f"the gradient of {name}": each.cpu() for name, each in found.items() if each is not None
    }


def _compare(
    found: Mapping[str, Tensor],
    wanted: Mapping[str, Tensor],
    tolerance: float,
    reference: str = "the CPU",
) -> str:
    worst = 0.0
    for name, expected in wanted.items():
        expect(name in found, f"{name} is missing")
        gap = (found[name].detach() - expected.detach()).abs().max() / expected.detach().abs().max()
        expect(
            gap <= tolerance,
            f"{name} differs from that of {reference} by {float(gap):.2g} of its largest value, "
            f"and the tolerance is {tolerance:g}",
        )
        worst = max(worst, float(gap))
    return f"within {worst:.1g} of {reference}"
