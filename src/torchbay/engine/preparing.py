"""Bringing models onto a worker's device, whole or in parts, with rank 0's weights."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from torchbay.distributed.batch_norm import SyncedBatchNorm
from torchbay.distributed.dtensors import is_sharded
from torchbay.distributed.fillers import Fillers
from torchbay.distributed.groups import Group, is_dense
from torchbay.distributed.serialization import pack, unpack
from torchbay.engine.checking import Inventory, require_no_renormalizing
from torchbay.engine.meta_models import UnsetTensors, materialize, meta_names, require_use
from torchbay.engine.models import keeping_parameters, move_model, named_tensors
from torchbay.engine.whole_weights import WholeWeights
from torchbay.errors import MisconfigurationException
from torchbay.strategies.protocols import StrategyRuntime, SupportsPrepareInParts

M = TypeVar("M", bound=nn.Module)


class PreparedModels:
    def __init__(
        self,
        runtime: StrategyRuntime,
        device: torch.device,
        group: Group,
        fillers: Fillers,
        cleanups: contextlib.ExitStack,
    ) -> None:
        self._runtime, self._device, self._group, self._cleanups = runtime, device, group, cleanups
        self._batch_norm = SyncedBatchNorm(group, fillers, cleanups)
        self._synced: set[nn.Module] = set()
        self.inventories: dict[nn.Module, Inventory] = {}
        #: The models from the meta device that have not been used yet.
        self.unset: list[UnsetTensors] = []

    def prepare(
        self, model: M, *, sync_batchnorm: bool, initialize: Callable[[M], object] | None
    ) -> None:
        inventory = self.inventories.get(model)
        if inventory is None or inventory.new_tensors(model):
            if inventory is None:
                self._place(model, initialize)
            else:
                move_model(model, self._device)
                self._start_equal(model, [*inventory.new_tensors(model)])
            self._runtime.prepare(model)
            self.inventories[model] = Inventory(model)
        if (sync_batchnorm or model in self._synced) and self._group.size > 1:
            self._synced.add(model)
            self._batch_norm.add(model)

    def _place(self, model: M, initialize: Callable[[M], object] | None) -> None:
        on_meta = meta_names(model)
        if initialize is not None:
            require_use(initialize, model, on_meta)
        if self._group.size > 1:
            require_no_renormalizing(model)
        runtime: object = self._runtime
        if isinstance(runtime, SupportsPrepareInParts):
            runtime.prepare_in_parts(model, self._place_part)
        elif not on_meta:
            self._place_part(model)
        if on_meta:
            materialize(model, self._device)
            if initialize:
                with torch.no_grad(), WholeWeights(self._group):
                    initialize(model)
            self._place_part(model)  # `initialize` may have made buffers on the host.
            self.unset.append(UnsetTensors(model, on_meta, self._cleanups))

    def _place_part(self, part: nn.Module) -> None:
        if meta_names(part):
            # Only what has values, such as the pretrained parts of a model with a new head.
            with keeping_parameters(part):
                part._apply(lambda each: each if each.is_meta else each.to(self._device))  # type: ignore[no-untyped-call]  # noqa: SLF001
        else:
            move_model(part, self._device)
        whole = [t for t in named_tensors(part).values() if not (t.is_meta or is_sharded(t))]
        self._start_equal(part, whole)

    @torch.no_grad()
    def _start_equal(self, model: nn.Module, tensors: Sequence[Tensor]) -> None:
        """Overwrite those tensors of the model with rank 0's."""
        group, name = self._group, type(model).__name__
        if group.size == 1:
            return
        if any(map(nn.parameter.is_lazy, tensors)):
            raise MisconfigurationException(
                f"The {name} has lazy parameters, which cannot be copied to other ranks. Call it "
                "once on a batch first."
            )
        names = {each: name for name, each in named_tensors(model).items()}
        layout = [(names.get(t), t.shape, t.dtype, t.requires_grad, is_dense(t)) for t in tensors]
        for rank, theirs in enumerate(by_rank := group.gather(repr(layout).encode())):
            if theirs != by_rank[group.rank]:
                raise MisconfigurationException(
                    f"The {name} of rank {group.rank} differs from that of rank {rank} in its "
                    "tensors' names, order, shapes or types. Build the same model on every rank, "
                    "and sort any set that you build it from."
                )
        group.broadcast_tensors([each for each in tensors if is_dense(each)])
        if others := [each for each in tensors if not is_dense(each)]:
            own = pack(f"A buffer of the {name}", [] if group.rank else [t.cpu() for t in others])
            for tensor, value in zip(others, unpack(group.broadcast(own, 0)), strict=True):
                if tensor.layout == torch.strided:
                    tensor.data = value.to(self._device)
                elif group.rank:
                    torch.utils.swap_tensors(tensor, value.to(self._device))  # type: ignore[no-untyped-call]
