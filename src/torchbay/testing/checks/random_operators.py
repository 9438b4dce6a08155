"""Random operators, judged by their statistics. Runs are seeded, so results are repeatable."""

import math
from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from torchbay.engine.worker import Worker
from torchbay.testing.checks.outcomes import expect
from torchbay.testing.checks.subject import Subject, one_thread
from torchbay.testing.comparison.differences import type_name
from torchbay.testing.comparison.dispatch import is_on

_DRAWS = 50_000
#: A right kernel exceeds these limits less than once in a billion seeds.
_MOST_DISTANCE, _MOST_CORRELATION = 0.017, 0.05


@attrs.frozen
class _Distribution:
    call: str
    #: From a tensor of ones.
    draw: Callable[[Tensor], Tensor]
    #: The share of draws that should be at most each of `points`.
    shares: Callable[[Tensor], Tensor]
    points: list[float]
    low: float = -math.inf
    high: float = math.inf


def _steps(*shares: float) -> Callable[[Tensor], Tensor]:
    return lambda points: torch.tensor(shares)


def _dropout(ones: Tensor) -> Tensor:
    dropped = torch.nn.functional.dropout(ones.requires_grad_(), 0.75)
    (gradient,) = torch.autograd.grad(dropped, ones, torch.ones_like(ones))
    is_same = torch.equal(gradient.cpu(), dropped.detach().cpu())
    expect(is_same, "dropout(ones, 0.75) masks or scales its gradient and result differently")
    return dropped.detach()


def _permutation(ones: Tensor) -> Tensor:
    drawn = torch.randperm(len(ones), device=ones.device)
    order = drawn.cpu()
    is_whole = torch.equal(order.sort().values, torch.arange(len(ones)))
    expect(is_whole, f"randperm({len(ones)}) does not give each number once")
    return (order[: len(ones) // 2] / len(ones)).to(drawn.device)


def _through_a_view(ones: Tensor) -> Tensor:
    whole = (ones.cpu().repeat(2, 1).t().contiguous() * 2).to(ones.device)
    whole[:, 0].uniform_()
    expect((whole.cpu()[:, 1] == 2).all(), "x[:, 0].uniform_() changed x[:, 1]")
    return whole[:, 0]


def _choices(ones: Tensor) -> Tensor:
    weights = torch.tensor([1, 0, 3, 4], dtype=ones.dtype).to(ones.device)
    return torch.multinomial(weights, len(ones), replacement=True)


DISTRIBUTIONS = {
    "uniform": [
        _Distribution("rand_like(x)", torch.rand_like, lambda at: at, [0.1, 0.5, 0.9], 0, 1),
        _Distribution(
            "x.uniform_(-1, 3)", lambda x: x.uniform_(-1, 3), lambda at: (at + 1) / 4, [0, 2], -1, 3
        ),
        _Distribution("x[:, 0].uniform_()", _through_a_view, lambda at: at, [0.1, 0.5, 0.9], 0, 1),
    ],
    "normal": [
        _Distribution("randn_like(x)", torch.randn_like, torch.special.ndtr, [-2, -1, 0, 1, 2]),
        _Distribution(
            "x.normal_(1, 3)",
            lambda x: x.normal_(1, 3),
            lambda at: torch.special.ndtr((at - 1) / 3),
            [-5, -2, 1, 4, 7],
        ),
    ],
    "exponential": [
        _Distribution(
            "x.exponential_(2)",
            lambda x: x.exponential_(2),
            lambda at: 1 - (-2 * at).exp(),
            [0.2, 1],
            0,
        )
    ],
    "bernoulli": [
        _Distribution(
            "x.bernoulli_(0.25)", lambda x: x.bernoulli_(0.25), _steps(0.75, 0.75), [0, 0.99], 0, 1
        ),
        _Distribution(
            "(x / 8).bernoulli()", lambda x: (x / 8).bernoulli(), _steps(0.875), [0], 0, 1
        ),
    ],
    "randint": [
        _Distribution(
            "randint(3, 7, shape)",
            lambda x: torch.randint(3, 7, x.shape, device=x.device),
            lambda at: (at - 2) / 4,
            [3, 4, 5],
            3,
            6,
        )
    ],
    "randperm": [
        _Distribution("randperm(n)[: n // 2] / n", _permutation, lambda at: at, [0.2, 0.5, 0.8])
    ],
    "multinomial": [
        _Distribution(
            "multinomial([1, 0, 3, 4])", _choices, _steps(0.125, 0.125, 0.5), [0, 1, 2], 0, 3
        )
    ],
    "dropout": [
        _Distribution("dropout(ones, 0.75)", _dropout, _steps(0.75, 0.75), [0, 3.95], 0, 4)
    ],
}


@one_thread()
def check(name: str, subject: Subject) -> str:
    dtypes = subject.dtypes()

    def job(worker: Worker) -> None:
        for dtype in dtypes:
            for distribution in DISTRIBUTIONS[name]:
                draws = distribution.draw(torch.ones(_DRAWS, dtype=dtype).to(worker.device))
                place = f"{distribution.call} is on {draws.device}, not on {worker.device}"
                expect(is_on(draws, worker.device), place)
                _judge(distribution, draws.cpu().double(), type_name(dtype))

    # Under the comparison, so that a wrong kernel on the way is not taken for bad statistics.
    subject.compare(job)
    return "its draws have the right range and distribution, and are independent"


def _judge(distribution: _Distribution, draws: Tensor, dtype: str) -> None:
    call, low, high = f"{distribution.call} in {dtype}", distribution.low, distribution.high
    expect(
        low <= draws.min() and draws.max() <= high and draws.isfinite().all(),
        f"{call} drew from {draws.min():g} to {draws.max():g}, "
        f"but only finite values from {low:g} to {high:g} are expected",
    )
    shares = distribution.shares(torch.tensor(distribution.points, dtype=torch.float64))
    for point, share in zip(distribution.points, shares, strict=True):
        found = (draws <= point).double().mean()
        expect(
            abs(found - share) <= _MOST_DISTANCE,
            f"{found:.1%} of the draws of {call} are at most {point:g}, "
            f"but {share:.1%} are expected",
        )
    # At every distance at once, because a kernel may repeat its draws in each block.
    centred = (draws - draws.mean()) / draws.std()
    spectrum = torch.fft.rfft(centred, 2 * len(draws)).abs().square()
    correlations = torch.fft.irfft(spectrum)[1 : len(draws)].abs() / len(draws)
    expect(
        correlations.max() <= _MOST_CORRELATION,
        f"the draws of {call} that lie {int(correlations.argmax()) + 1} apart have a correlation "
        f"of {correlations.max():.2f}",
    )
