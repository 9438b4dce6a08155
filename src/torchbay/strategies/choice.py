"""Which strategy a run gets."""

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from torchbay.accelerators.device_modules import function
from torchbay.core.contract import Contract
from torchbay.core.messages import did_you_mean, listed, short_repr, warn
from torchbay.core.spec import Spec
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.selection.backend import Backend
from torchbay.strategies.protocols import Strategy, StrategyContext, StrategyRuntime
from torchbay.strategies.single import SingleRuntime
from torchbay.strategies.table import BUILT_IN, IMPLIED_BY, registry

#: What a user may pass as ``strategy``.
StrategyArgument: TypeAlias = str | Spec[Strategy] | Strategy

_SINGLE = "single"


@attrs.frozen
class Choice:
    #: The registered name; for an instance that is not built in, its class's name.
    name: str
    strategy: Strategy


def supported_strategies(backend: Backend, kind: str | None = None) -> Sequence[str]:
    """What the backend claims, or else what any device of that kind can run."""
    if hook := backend.hooks.supported_strategies:
        return backend.ask("supported_strategies", hook)
    return [_SINGLE, "ddp", *(["fsdp"] if kind is None or has_streams(kind) else [])]


def has_streams(kind: str) -> bool:
    return function(kind, "Stream") is not None


def choose_strategy(wanted: object, backend: Backend, devices: int) -> Choice:
    """The strategy for that many devices. The backend can refuse only the built-in ones."""
    choice = None if _is_auto(wanted) else _given(wanted)
    supported = supported_strategies(backend)
    possible = [name for name in supported if devices == 1 or name != _SINGLE]
    implied = [name for name, claim in IMPLIED_BY.items() if claim in possible]
    if choice and _built_in_name(choice.strategy) in (None, *possible, *implied):
        return choice
    if not possible:
        raise MisconfigurationException(
            f"The backend {backend.name!r} has no strategy for {devices} devices: it supports "
            f"{list(supported)}. Pass devices=1."
        )
    if choice:
        raise MisconfigurationException(
            f"strategy={choice.name!r} cannot run on {devices} device(s) of the backend "
            f"{backend.name!r}. Use 'auto' or one of: {', '.join(possible)}."
        )
    return _named(_SINGLE if _SINGLE in possible else possible[0])


def _is_auto(wanted: object) -> bool:
    return isinstance(wanted, str) and wanted.strip().lower() == "auto"


def _given(wanted: object) -> Choice:
    if isinstance(wanted, str):
        return _named(wanted)
    strategy = wanted.build() if isinstance(wanted, Spec) else wanted
    kind = strategy if isinstance(strategy, type) else type(strategy)
    if not hasattr(strategy, "start"):
        raise MisconfigurationException(
            f"strategy={short_repr(strategy)} is not a strategy. Pass 'auto', a Spec, an instance "
            f"with a start method, or one of: {', '.join(registry)}."
        )
    contract = Contract(Strategy)
    problems = contract.problems(strategy, is_class=False)
    if problems or not isinstance(strategy, Strategy):
        raise ContractError(listed(f"strategy={short_repr(strategy)} is not a Strategy", problems))
    for message in contract.misspelt_hooks(kind):
        warn(message)
    return Choice(_built_in_name(strategy) or kind.__name__, strategy)


def _named(wanted: str) -> Choice:
    relaxed = wanted.strip().lower()
    names = [wanted] if wanted in registry else [n for n in registry if n.lower() == relaxed]
    if len(names) != 1:
        raise MisconfigurationException(
            f"strategy={short_repr(wanted)} is not a strategy.{did_you_mean(wanted, registry)} "
            f"Use 'auto' or one of: {', '.join(registry)}."
        )
    return Choice(names[0], registry.get(names[0]))


def _built_in_name(strategy: Strategy) -> str | None:
    """By the class, so that a built-in strategy is known under any name and with any params."""
    paths = {f"{each.__module__}:{each.__name__}" for each in type(strategy).__mro__}
    return next((name for name, (path, _) in BUILT_IN.items() if path in paths), None)


def start_runtime(strategy: Strategy, context: StrategyContext) -> StrategyRuntime:
    runtime, contract = strategy.start(context), Contract(StrategyRuntime)
    if type(runtime) is SingleRuntime:  # Checking it would slow the start of every small run.
        return runtime
    if problems := contract.problems(runtime, is_class=False):
        headline = f"{type(strategy).__name__}.start did not return a StrategyRuntime"
        raise ContractError(listed(headline, problems))
    for message in contract.misspelt_hooks(type(runtime)):
        warn(message)
    return runtime
