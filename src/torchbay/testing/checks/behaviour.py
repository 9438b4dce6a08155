"""Checks of whole runs with one small model, against the CPU."""

import copy
import functools
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import attrs
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchbay.engine.precision import DTYPES, FULL, IdleAutocastError
from torchbay.engine.worker import Worker
from torchbay.launch.processes import ProcessInUseError
from torchbay.testing.checks.outcomes import (
    CheckFailedError,
    Fault,
    FaultsError,
    NotApplicableError,
    expect,
)
from torchbay.testing.checks.runtime import state_keeper
from torchbay.testing.checks.subject import Subject
from torchbay.testing.comparison.differences import ROUNDED_TOLERANCES
from torchbay.trainer.trainer import Trainer

_WORDS, _WIDTH, _SAMPLES = 12, 16, 22
_HALF_TOLERANCE = 0.05
_sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)


class Net(nn.Module):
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


def diagnosed(check: Callable[[Subject], str], precision: str = FULL) -> Callable[[Subject], str]:
    """The check of a run with `Net`, which on failure asks whether a kernel is the cause."""

    def run(subject: Subject) -> str:
        try:
            return check(subject)
        except (NotApplicableError, FaultsError, ProcessInUseError):
            raise
        except Exception as error:
            try:
                rounding = compare_kernels(subject, precision)
            except FaultsError:
                raise
            except Exception:  # noqa: BLE001 - the first error says more than its repeat
                raise error from None
            if rounding is None or not isinstance(error, CheckFailedError):
                raise
        tolerance = max(subject.tolerance, ROUNDED_TOLERANCES[rounding])
        return f"{check(attrs.evolve(subject, tolerance=tolerance))}, with products in {rounding}"

    return run


def compare_kernels(subject: Subject, precision: str = FULL) -> str | None:
    """Raise if a kernel that trains `Net` is wrong. Return the format of rounded products."""
    comparison = subject.compare(lambda worker: _trained(worker, Net()), precision)
    return max(comparison.rounded.values(), key=ROUNDED_TOLERANCES.__getitem__, default=None)


def forward(subject: Subject) -> str:
    words = _batch()[0]
    found = subject.run(lambda worker: worker.prepare(Net())(worker.to_device(words)).cpu())
    return _compare({"the output": found}, {"the output": Net()(words)}, subject.tolerance)


def backward(subject: Subject) -> str:
    def job(worker: Worker) -> dict[str, Tensor]:
        model = worker.prepare(Net())
        worker.backward(_loss(model, worker.to_device(_batch())))
        return _gradients(model)

    found, reference = subject.run(job), Net()
    torch.autograd.backward(_loss(reference, _batch()))
    return _compare(found, _gradients(reference), subject.tolerance)


def optimizer(subject: Subject) -> str:
    found = subject.run(lambda worker: worker.state_dict(_trained(worker, Net())))
    for name, before in Net().state_dict().items():
        expect(not torch.equal(found[name], before), f"three steps left {name} unchanged")
    return _compare(found, _trained_on_host(Net(), [_batch()] * 3), subject.tolerance)


def tied_weights(subject: Subject) -> str:
    def job(worker: Worker) -> dict[str, Tensor]:
        model = _trained(worker, Net(is_tied=True))
        expect(model.head.weight is model.embedding.weight, "two weights are no longer tied")
        return worker.state_dict(model)

    found = subject.run(job)
    return _compare(found, _trained_on_host(Net(is_tied=True), [_batch()] * 3), subject.tolerance)


def precision(name: str, subject: Subject) -> str:
    if reason := subject.why_not(name):
        raise NotApplicableError(reason)

    def job(worker: Worker) -> dict[str, Tensor]:
        model = worker.prepare(Net())
        with worker.autocast():
            dtype = model(worker.to_device(_batch()[0])).dtype
        if dtype != DTYPES[name]:
            raise _unlowered(dtype)
        return worker.state_dict(_trained(worker, model))

    try:
        found = subject.run(job, name)
    except IdleAutocastError as refusal:
        raise _unlowered(torch.float32) from refusal
    start, wanted = Net().state_dict(), _trained_on_host(Net(), [_batch()] * 3)
    # The changes, because the weights themselves would be near enough with no training at all.
    changes = [{key: each[key] - start[key] for key in start} for each in (found, wanted)]
    return _compare(changes[0], changes[1], max(subject.tolerance, _HALF_TOLERANCE))


def _unlowered(dtype: torch.dtype) -> FaultsError:
    detail = f"under autocast a linear layer gave {dtype}"
    return FaultsError([Fault(None, detail, causes=(detail,))])


def checkpoint(subject: Subject) -> str:
    def job(path: Path, should_load: bool, worker: Worker) -> dict[str, Tensor]:
        model, sgd = worker.prepare(Net(), _sgd)
        if should_load:
            worker.load(path, {"model": model, "optimizer": sgd})
        else:
            _step(worker, model, sgd)
            torch.rand(4, device=worker.device).cpu()
            worker.save(path, {"model": model, "optimizer": sgd})
        draw = torch.rand(4, device=worker.device).cpu()
        _step(worker, model, sgd)
        can_restore = state_keeper(subject.backend(), worker.device)
        return {
            **worker.state_dict(model),
            **({"the next random draw": draw} if can_restore else {}),
        }

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.pt")
        # Not tracked: a lazy device can crash when its state is saved under a dispatch mode.
        unbroken = subject.run(functools.partial(job, path, False), is_tracked=False)
        resumed = subject.run(functools.partial(job, path, True), is_tracked=False)
    return _compare(resumed, unbroken, subject.tolerance, "the uninterrupted run")


def fit(subject: Subject, strategy: str, devices: int) -> str:
    """Train with that strategy, and expect the weights of one device with the joined batches."""
    samples = TensorDataset(*_batch())
    joined = DataLoader(samples, batch_size=4 * devices)

    def weights(
        strategy: str, devices: int, loader: Iterable[tuple[Tensor, ...]]
    ) -> dict[str, Tensor]:
        model, accelerator = Net(), subject.backend().accelerator
        trainer = Trainer(
            accelerator=accelerator, devices=devices, strategy=strategy, shard=True, progress=False
        )
        trainer.fit(model, loader, step=_loss, optimizer=_sgd)
        return model.state_dict()

    found = weights(strategy, devices, DataLoader(samples, batch_size=4))
    try:
        return _compare(found, _trained_on_host(Net(), joined), subject.tolerance)
    except CheckFailedError:
        if devices == 1:
            raise
    # Kernels that are wrong on one device too are not the strategy's fault.
    return _compare(found, weights("auto", 1, joined), subject.tolerance, "one device")


def _batch() -> tuple[Tensor, Tensor]:
    words = torch.arange(_SAMPLES) % _WORDS
    return words, (words * 5 + 1) % _WORDS


def _loss(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]).float(), batch[1])


def _step(worker: Worker, model: nn.Module, sgd: torch.optim.Optimizer) -> None:
    sgd.zero_grad()
    with worker.autocast():
        loss = _loss(model, worker.to_device(_batch()))
    worker.backward(loss)
    worker.step(sgd)


def _trained(worker: Worker, model: Net) -> Net:
    model, sgd = worker.prepare(model, _sgd)
    for _ in range(3):
        _step(worker, model, sgd)
    return model


def _trained_on_host(model: nn.Module, batches: Iterable[tuple[Tensor, ...]]) -> dict[str, Tensor]:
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
