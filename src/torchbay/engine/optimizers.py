"""Building an optimizer that will train the model."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

from torch import nn
from torch.optim import Optimizer

from torchbay.errors import ContractError

O = TypeVar("O", bound=Optimizer)  # noqa: E741 - it reads well beside its bound

OptimizerFactory: TypeAlias = Callable[[Iterator[nn.Parameter]], O]

_EXAMPLE = "lambda params: torch.optim.SGD(params, lr=0.1)"


def require_factory(factory: object) -> None:
    if not callable(factory):
        shown = f"<{type(factory).__name__}>" if isinstance(factory, Optimizer) else repr(factory)
        raise ContractError(
            f"optimizer={shown}: this must be a factory, because moving a model can replace its "
            f"parameters. Pass a class such as torch.optim.Adam, or {_EXAMPLE}."
        )


def build_optimizer(
    factory: OptimizerFactory[O],
    model: nn.Module,
    prepared: Iterable[nn.Module],
    *,
    is_shared: bool,
) -> O:
    optimizer = factory(model.parameters())
    built: object = optimizer
    if not isinstance(built, Optimizer):
        raise ContractError(
            f"The optimizer factory returned {built!r}, but it must return an optimizer. "
            f"Write it as in {_EXAMPLE}."
        )
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    foreign = trained - {id(each) for owner in prepared for each in owner.parameters()}
    # On several ranks nothing would average the gradient of a parameter outside the model.
    if foreign and (is_shared or foreign == trained):
        raise ContractError(
            f"The optimizer holds {len(foreign)} parameter(s) that are not the prepared model's. "
            f"Build it from the factory's argument, as in {_EXAMPLE}, and prepare any other "
            "model that it trains first."
        )
    return optimizer
