"""Three common kinds of model, which train under the comparison."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchbay.engine.precision import FULL
from torchbay.engine.worker import Worker
from torchbay.testing.checks.operators import rounded_tolerance
from torchbay.testing.checks.outcomes import Fault, FaultsError
from torchbay.testing.checks.subject import Subject, one_thread
from torchbay.testing.comparison.differences import measure

_CLASSES, _WORDS, _WIDTH, _BATCH, _LENGTH = 5, 20, 16, 6, 5
#: Loss scaling may leave out the first two or three, while it looks for its scale.
_STEPS = 5
#: Errors add up over the layers and the steps.
_LOSS_TOLERANCES = 10

# With the default epsilon, Adam would turn the rounding noise in a zero gradient into a full step.
_adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4)


def _cnn() -> tuple[nn.Module, Tensor]:
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, stride=2, groups=2), nn.GroupNorm(2, 8), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, _CLASSES)),
    )
    return model, torch.randn(_BATCH, 3, 12, 12)


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(_WORDS, _WIDTH), nn.Embedding(_LENGTH, _WIDTH)
        self.layer = nn.TransformerEncoderLayer(_WIDTH, 2, 32, 0, "gelu", batch_first=True)
        self.head = nn.Linear(_WIDTH, _CLASSES)

    def forward(self, words: Tensor) -> Tensor:
        places = torch.arange(_LENGTH, device=words.device)
        is_later = places > places.unsqueeze(1)
        hidden = self.layer(self.words(words) + self.places(places), is_later)
        logits: Tensor = self.head(hidden.mean(1))
        return logits


class _Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_WORDS, _WIDTH, padding_idx=0)
        self.lstm = nn.LSTM(_WIDTH, _WIDTH, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * _WIDTH, _CLASSES)

    def forward(self, words: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.words(words))[0][:, -1])
        return logits


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "cnn": _cnn,
    "transformer": lambda: (_Transformer(), torch.randint(_WORDS, (_BATCH, _LENGTH))),
    "lstm": lambda: (_Lstm(), torch.randint(_WORDS, (_BATCH, _LENGTH))),
}


@one_thread()
def check(name: str, subject: Subject) -> str:
    # On the host there are no kernels to compare, and the losses are judged in float32 alone.
    precisions = [FULL] if subject.device_type() == "cpu" else subject.precisions()
    for precision in precisions:
        losses: list[float] = []
        comparison = subject.compare(functools.partial(_train, name, losses), precision)
        if problem := _problem(name, losses, precision, subject):
            suspects = tuple(sorted(comparison.unchecked))
            ran = f"; it ran {', '.join(suspects)}, which the CPU cannot repeat" * bool(suspects)
            detail = f"no kernel differs, but in {precision} {problem}{ran}"
            raise FaultsError([Fault(None, detail, causes=suspects)])
    return f"{_STEPS} steps match in {', '.join(precisions)}"


def _problem(name: str, losses: list[float], precision: str, subject: Subject) -> str | None:
    if not losses[-1] < losses[0]:
        return f"the loss did not fall: {losses}"
    if precision != FULL:
        return None
    ours, wanted = torch.tensor(losses), torch.tensor(_train_on_host(name))
    gap = measure(ours, wanted, _LOSS_TOLERANCES * subject.tolerance)
    is_wrong = gap and gap.error > rounded_tolerance(subject)
    return f"the list of losses {gap.detail}" if gap and is_wrong else None


def _build(name: str) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, inputs = MODELS[name]()
        return model, (inputs, torch.randint(_CLASSES, (_BATCH,)))


def _train(name: str, losses: list[float], worker: Worker) -> None:
    model, batch = _build(name)
    model, optimizer = worker.prepare(model, _adamw)
    inputs, targets = worker.to_device(batch)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        with worker.autocast():
            loss = nn.functional.cross_entropy(model(inputs).float(), targets)
        worker.backward(loss)
        worker.step(optimizer, max_norm=1)
        losses.append(loss.item())


def _train_on_host(name: str) -> list[float]:
    model, (inputs, targets) = _build(name)
    optimizer, losses = _adamw(model.parameters()), []
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    return losses
