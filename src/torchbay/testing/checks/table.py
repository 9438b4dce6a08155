"""The list of checks, in the order in which they run."""

import functools
from collections.abc import Callable, Iterable, Iterator

import attrs

from torchbay.testing.checks import (
    abilities,
    behaviour,
    collectives,
    contract,
    device_module,
    distributed,
    models,
    operators,
    opinfo,
    random_operators,
    runtime,
)
from torchbay.testing.checks.behaviour import diagnosed
from torchbay.testing.checks.outcomes import COARSE, REMEDIES
from torchbay.testing.checks.subject import Subject
from torchbay.testing.samples import operator_table

GROUPS = ("contract", "runtime", "operators", "models", "distributed")
#: Nothing can be judged unless the first three pass, and no value without the other two.
GATES = ("protocol", "availability", "device_count", "placement", "strided_copies")

_CLAIM = "Fix autocast for this type, or leave it out of supported_precisions()."
_RANDOM_STATE = "Define get_rng_state and set_rng_state, and cover all of the generator's state."


@attrs.frozen
class Check:
    name: str
    run: Callable[[Subject], str]
    remedy: str
    group: str = ""
    #: Then it runs in the caller's process, whose registry a child does not have.
    needs_registry: bool = False
    #: A check whose failure, if it is run, would be this one's too.
    follows: str | None = None

    @property
    def gates(self) -> tuple[str, ...]:
        """The checks that have to pass first."""
        if self.name in GATES:
            return GATES[: GATES.index(self.name)]
        return GATES[:3] if self.group == "contract" or self.needs_registry else GATES


def _each(
    names: Iterable[str],
    run: Callable[[str, Subject], str],
    remedy: str,
    follows: str | None = None,
) -> Iterator[Check]:
    return (Check(name, functools.partial(run, name), remedy, follows=follows) for name in names)


_BY_GROUP = {
    "contract": [
        Check(
            "protocol", contract.protocol, "Match the names and signatures in torchbay.protocols."
        ),
        Check(
            "availability",
            contract.availability,
            "Make is_available() return a bool, and never raise.",
        ),
        Check(
            "device_count",
            contract.device_count,
            "Return one distinct torch device for each that is asked for.",
        ),
        Check(
            "claims", contract.claims, "Claim only the precisions and strategies that Engine takes."
        ),
        Check(
            "parsing",
            contract.parsing,
            "Accept both a count and a list of indices, and raise for devices that do not exist.",
        ),
        Check(
            "device_module",
            device_module.check,
            "Give the module these functions, with the meaning that they have in torch.cuda.",
        ),
        Check("stats", contract.stats, "Return a mapping from names to finite numbers."),
        Check(
            "hook_order",
            contract.hook_order,
            "Let a Trainer take a step. It calls setup_environment, setup, mark_step, synchronize "
            "and teardown in that order.",
        ),
        Check(
            "pickling",
            contract.pickling,
            "Workers get a pickled copy, so open handles in setup_environment and close them in "
            "teardown.",
        ),
        Check(
            "teardown",
            contract.teardown,
            "Make teardown work after a failure too, and leave the backend ready for another run.",
        ),
    ],
    "runtime": [
        Check(
            "placement",
            runtime.placement,
            "Return a device that can hold tensors and copy them back.",
        ),
        Check("strided_copies", runtime.strided_copies, "Make copy_ follow strides and offsets."),
        Check(
            "copies",
            runtime.copies,
            "Copy values exactly, or raise for a type that is unsupported.",
        ),
        Check(
            "conjugates",
            runtime.conjugates,
            "Make copy_ honour is_conj() and is_neg() of both tensors.",
        ),
        Check("casts", runtime.casts, "Round floats to the nearest, and integers toward zero."),
        Check(
            "random_sequence",
            runtime.random_sequence,
            "Advance the generator on each draw, and seed it in manual_seed.",
        ),
        Check("random_state", runtime.random_state, _RANDOM_STATE),
        Check(
            "memory", runtime.memory, "Free a tensor's memory when its last reference is dropped."
        ),
        Check(
            "auto",
            contract.auto,
            "Return a higher number from auto_priority().",
            needs_registry=True,
        ),
        *_each(
            abilities.ABILITIES,
            abilities.check,
            "Fix the feature, or make it raise an error and do not claim it.",
        ),
    ],
    "operators": [
        *_each(operator_table(), operators.check, REMEDIES["wrong"]),
        *_each(random_operators.DISTRIBUTIONS, random_operators.check, "Fix the random kernel."),
    ],
    "models": [
        Check(
            "forward",
            diagnosed(behaviour.forward),
            f"Fix embedding, linear, layer_norm or tanh. {COARSE}",
        ),
        Check("backward", diagnosed(behaviour.backward), f"Fix the backward kernels. {COARSE}"),
        Check(
            "optimizer",
            diagnosed(behaviour.optimizer),
            "Make in-place updates reach the parameters. A lazy device needs mark_step().",
        ),
        Check(
            "tied_weights",
            diagnosed(behaviour.tied_weights),
            "Keep a shared parameter as one tensor, and add up the gradients of its uses.",
        ),
        *(
            Check(name, diagnosed(functools.partial(behaviour.precision, name), name), _CLAIM)
            for name in ("bf16-mixed", "16-mixed")
        ),
        Check(
            "checkpoint",
            diagnosed(behaviour.checkpoint),
            f"Make copies to and from the host exact. {_RANDOM_STATE}",
            follows="random_state",
        ),
        *_each(models.MODELS, models.check, f"Fix the fused kernels that it uses. {COARSE}"),
    ],
    "distributed": [
        Check(
            "process_group",
            collectives.process_group,
            "Make distributed_backend() name a distributed backend that works on this device, or "
            "claim only the strategy single.",
        ),
        Check(
            "distinct_cards",
            collectives.distinct_cards,
            "Select each rank's own device in setup_environment.",
            follows="process_group",
        ),
        *_each(
            collectives.COLLECTIVES,
            collectives.check,
            "Fix it in the process group that distributed_backend() names.",
            follows="process_group",
        ),
        Check(
            "strategies",
            diagnosed(distributed.strategies),
            "Fix the strategy's collectives, or leave it out of supported_strategies().",
            follows="process_group",
        ),
        Check(
            "gradient_sync",
            diagnosed(distributed.gradient_sync),
            "Make distributed_backend() name a distributed backend whose all_reduce works on "
            "this device.",
            follows="process_group",
        ),
    ],
}
CHECKS = {
    check.name: attrs.evolve(check, group=group) for group in GROUPS for check in _BY_GROUP[group]
}


def check_named(name: str) -> Check:
    if name.startswith(opinfo.PREFIX):
        return Check(name, functools.partial(opinfo.check, name), REMEDIES["wrong"], "operators")
    return CHECKS[name]
