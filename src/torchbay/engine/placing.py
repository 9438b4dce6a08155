"""Bringing a model onto a worker's device: whole or in parts, from the host or from meta."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs
import torch
from torch import Tensor, nn

from torchbay.distributed.dtensors import is_sharded
from torchbay.distributed.groups import Group, is_dense
from torchbay.distributed.serialization import pack, unpack
from torchbay.engine.checking import require_no_renormalizing
from torchbay.engine.meta_models import materialize, meta_names
from torchbay.engine.models import keeping_parameters, move_model, named_tensors
from torchbay.engine.whole_weights import WholeWeights
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.strategies.protocols import SupportsPrepareInParts

M = TypeVar("M", bound=nn.Module)


@attrs.frozen
class Placer:
    _device: torch.device
    _group: Group

    def place(
        self,
        model: M,
        sharder: SupportsPrepareInParts | None,
        initialize: Callable[[M], object] | None,
    ) -> list[str]:
        """Give every rank the same weights. Return the names of the tensors that were on meta."""
        names = meta_names(model)
        if initialize is not None:
            _require_use(initialize, model, names)
        if self._group.size > 1:
            require_no_renormalizing(model)
        if sharder:
            sharder.prepare_in_parts(model, self._place_part)
        if names:
            materialize(model, self._device)
        if initialize:
            with torch.no_grad(), WholeWeights(self._group):
                initialize(model)
        if names or not sharder:
            self._place_part(model)  # `initialize` may have made buffers on the host.
        return names

    def _place_part(self, part: nn.Module) -> None:
        if meta_names(part):
            # Only what has values, such as the pretrained parts of a model with a new head.
            with keeping_parameters(part):
                part._apply(lambda each: each if each.is_meta else each.to(self._device))  # type: ignore[no-untyped-call]  # noqa: SLF001
        else:
            move_model(part, self._device)
        whole = [t for t in named_tensors(part).values() if not (t.is_meta or is_sharded(t))]
        start_equal(part, whole, self._group, self._device)


def _require_use(initialize: object, model: nn.Module, names: list[str]) -> None:
    if not callable(initialize):
        raise ContractError(
            f"initialize is a {type(initialize).__name__}, but it must be a function of the model."
        )
    if not names:
        raise MisconfigurationException(
            f"`initialize` is for a model on the meta device, but the {type(model).__name__} "
            "already has its weights. Build it inside `with torch.device('meta'):`, or leave it "
            "out."
        )


@torch.no_grad()
def start_equal(
    model: nn.Module, tensors: Sequence[Tensor], group: Group, device: torch.device
) -> None:
    """Overwrite those tensors of the model with rank 0's."""
    if group.size == 1:
        return
    name = type(model).__name__
    if any(map(nn.parameter.is_lazy, tensors)):
        raise MisconfigurationException(
            f"The {name} has lazy parameters, which cannot be copied to other ranks. Call it once "
            "on a batch first."
        )
    names = {each: name for name, each in named_tensors(model).items()}
    layout = repr([(names.get(t), t.shape, t.dtype, t.requires_grad, is_dense(t)) for t in tensors])
    for rank, theirs in enumerate(group.gather(layout.encode())):
        if theirs != layout.encode():
            raise MisconfigurationException(
                f"The {name} of rank {group.rank} differs from that of rank {rank} in its "
                "tensors' names, order, shapes or types. Build the same model on every rank, and "
                "sort any set that you build it from."
            )
    group.broadcast_tensors([each for each in tensors if is_dense(each)])
    if others := [each for each in tensors if not is_dense(each)]:
        own = pack(f"A buffer of the {name}", [] if group.rank else [t.cpu() for t in others])
        for tensor, value in zip(others, unpack(group.broadcast(own, 0)), strict=True):
            if tensor.layout == torch.strided:
                tensor.data = value.to(device)
            elif group.rank:
                torch.utils.swap_tensors(tensor, value.to(device))  # type: ignore[no-untyped-call]
