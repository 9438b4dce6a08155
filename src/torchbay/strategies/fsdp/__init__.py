"""The settings of the ``fsdp`` strategy."""

from collections.abc import Collection

import attrs
from torch import nn

from torchbay.core.messages import short_repr
from torchbay.core.options import flag, whole_number
from torchbay.errors import MisconfigurationException
from torchbay.strategies.choice import has_streams
from torchbay.strategies.fsdp.units import Wrap
from torchbay.strategies.protocols import StrategyContext, StrategyRuntime, StrategyTarget
from torchbay.strategies.single import SingleRuntime

_HINTS = {
    "mixed torch.Tensor and DTensor": (
        "a sharded parameter was used outside the model's forward, as by a checkpoint that lacks "
        "use_reentrant=False"
    ),
    "for storage of size 0": "a weight was needed after FSDP had freed it",
    "no attribute '_local_tensor'": "a sharded parameter cannot be replaced, only changed in place",
    "FSDP does not support deepcopy": "a sharded model cannot be copied",
}


@attrs.frozen(kw_only=True)
class FSDP:
    """Shards the parameters, gradients and optimizer state across devices, with torch's FSDP2.

    On one device it shards nothing.
    """

    #: The blocks, which are all-gathered one at a time: a set of classes, or a predicate. The
    #: default is the members of a ``ModuleList``, ``ModuleDict`` or ``Sequential`` with submodules,
    #: which are not divided further.
    wrap: Wrap | None = attrs.field(default=None, hash=False)
    #: How many copies of the model the devices hold together. Above 1 this is HSDP: neighbouring
    #: ranks share one copy, and only gradients are sent between the copies. It must divide the
    #: number of devices, and the number of machines is a good choice.
    replicas: int = 1
    #: Under mixed precision, whether weights are gathered in the 16-bit type. Gradients are
    #: averaged in float32 either way.
    low_precision_gathers: bool = True

    def __attrs_post_init__(self) -> None:
        whole_number("replicas", self.replicas)
        flag("low_precision_gathers", self.low_precision_gathers)
        wrap: object = self.wrap
        if isinstance(wrap, Collection):
            is_valid = all(isinstance(each, type) and issubclass(each, nn.Module) for each in wrap)
        else:
            is_valid = wrap is None or (callable(wrap) and not isinstance(wrap, type | nn.Module))
        if not is_valid:
            raise MisconfigurationException(
                f"wrap={short_repr(wrap)}: this must be a set of module classes, or a function "
                "that takes a module and returns a bool. Write, for example, wrap={Block}."
            )

    def check_target(self, target: StrategyTarget) -> None:
        kind = target.devices[0].type
        if target.world_size > 1 and not has_streams(kind):
            raise MisconfigurationException(
                f"strategy='fsdp' needs streams, but torch has no Stream class for {kind} "
                "devices. Use strategy='ddp'."
            )
        if target.world_size > 1 and target.world_size % self.replicas:
            raise MisconfigurationException(
                f"replicas={self.replicas} does not divide the {target.world_size} devices. "
                "Pass a number that does, such as the number of machines."
            )

    def shards_model(self, target: StrategyTarget) -> bool:
        return target.world_size > 1

    def start(self, context: StrategyContext) -> StrategyRuntime:
        if context.collectives.world_size == 1:
            return SingleRuntime()
        # Here, because it takes a second to import, which the launching process can do without.
        from torchbay.strategies.fsdp.runtime import FSDPRuntime

        return FSDPRuntime(context, self.wrap, self.replicas, self.low_precision_gathers)

    def explain_error(self, error: Exception) -> str | None:
        if "in-place operations that require placement changes" in str(error):
            return (
                "Under strategy='fsdp', parameters are DTensors, which some optimizers, such as "
                "Adafactor and Rprop, cannot update. Use another optimizer, or strategy='ddp'."
            )
        cause = next((cause for sign, cause in _HINTS.items() if sign in str(error)), None)
        return cause and (
            f"Under strategy='fsdp', {cause}. Call the model itself or its generate method, or "
            "register another method with torch.distributed.fsdp.register_fsdp_forward_method. To "
            "copy or average the weights, call worker.state_dict(model) on every rank. A gradient "
            "penalty needs strategy='ddp'."
        )
