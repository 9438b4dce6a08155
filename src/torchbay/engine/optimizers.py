"""Building an optimizer that will train the model."""

from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

from torch import nn
from torch.optim import Optimizer

from torchbay.checkpoint.models import plain_name
from torchbay.distributed.collectives import Collectives
from torchbay.errors import ContractError

O = TypeVar("O", bound=Optimizer)  # noqa: E741 - it reads well beside its bound


class Parameters(list[nn.Parameter]):
    """What an optimizer's factory is given: a list of the prepared model's parameters."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters())
        self._named = [(plain_name(name), each) for name, each in model.named_parameters()]

    def named(self) -> list[tuple[str, nn.Parameter]]:
        """Each parameter with the name that it has in the model, before any wrapping."""
        return list(self._named)


OptimizerFactory: TypeAlias = Callable[[Parameters], O]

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
    ranks: Collectives,
) -> O:
    optimizer = factory(Parameters(model))
    built: object = optimizer
    if not isinstance(built, Optimizer):
        raise ContractError(
            f"The optimizer factory returned {built!r}, but it must return an optimizer. "
            f"Write it as in {_EXAMPLE}."
        )
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    foreign = trained - {id(each) for owner in prepared for each in owner.parameters()}
    # On several ranks nothing would average the gradient of a parameter outside the model.
    if foreign and (ranks.world_size > 1 or foreign == trained):
        raise ContractError(
            f"The optimizer holds {len(foreign)} parameter(s) that are not the prepared model's. "
            f"Build it from the factory's argument, as in {_EXAMPLE}, and prepare any other "
            "model that it trains first."
        )
    if ranks.world_size > 1:
        _order_as_on_rank_0(optimizer, prepared, ranks)
    return optimizer


def _order_as_on_rank_0(
    optimizer: Optimizer, prepared: Iterable[nn.Module], ranks: Collectives
) -> None:
    """Groups that are built from sets come in another order in each process."""
    every = (each for owner in prepared for each in owner.parameters())
    numbers = {each: number for number, each in enumerate(every)}
    own = [[numbers[each] for each in group["params"]] for group in optimizer.param_groups]
    first, *others = ranks.all_gather(own)
    if any([*map(sorted, theirs)] != [*map(sorted, first)] for theirs in others):
        raise ContractError(
            "The optimizer's parameter groups differ between the ranks. Build the same groups on "
            "every rank, and sort any set that you build them from."
        )
    for group, mine, wanted in zip(optimizer.param_groups, own, first, strict=True):
        places = {number: place for place, number in enumerate(mine)}
        for key in {"params", "param_names"} & group.keys() if mine != wanted else ():
            group[key][:] = [group[key][places[number]] for number in wanted]
