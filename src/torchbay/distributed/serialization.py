"""How values travel between processes: pickled by value, with their tensors on the host."""

import contextvars
import io
import pickle
from collections.abc import Sequence
from typing import Any

import attrs
import cloudpickle
import torch

from torchbay.core.messages import describe_error
from torchbay.distributed.dtensors import is_devices_subclass, is_sharded
from torchbay.errors import MisconfigurationException


@attrs.frozen
class _Destination:
    device: torch.device | None = None
    tracked: Sequence[torch.Tensor] = ()


_destination: contextvars.ContextVar[_Destination] = contextvars.ContextVar("destination")


def pack(what: str, value: object) -> bytes:
    """`what` is the subject of the error message, if pickling fails."""
    return _Pickler().pack(what, value)


def pack_without_graph(what: str, value: object) -> tuple[bytes, list[torch.Tensor]]:
    """As `pack`, but leave out the tensors that autograd tracks, and return those apart."""
    pickler = _GraphPickler(value)
    return pickler.pack(what, value), pickler.tracked


# Any: only the sender knows what it sent.
def unpack(
    packed: bytes, device: torch.device | None = None, tracked: Sequence[torch.Tensor] = ()
) -> Any:
    """Tensors that left a device land on `device`, or else on the host.

    `tracked` stand in for the tensors that `pack_without_graph` left out.
    """
    token = _destination.set(_Destination(device, tracked))
    try:
        return pickle.loads(packed)
    finally:
        _destination.reset(token)


class _Pickler(cloudpickle.Pickler):
    def __init__(self) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)

    def pack(self, what: str, value: object) -> bytes:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise MisconfigurationException(
                f"{what} cannot be sent to another process ({describe_error(error)}). Everything "
                "that it refers to must be picklable. Create generators, locks and open files "
                "inside the worker."
            ) from error
        return self._stream.getvalue()

    def reducer_override(self, obj: object) -> str | tuple[Any, ...]:
        if is_sharded(obj):
            raise TypeError(
                "a sharded tensor holds only this rank's shard; worker.state_dict gives full "
                "tensors"
            )
        if isinstance(obj, torch.Tensor) and is_devices_subclass(obj):
            if isinstance(obj, torch.nn.Parameter):
                return torch.nn.Parameter, (obj.detach(), obj.requires_grad)
            return _land, (obj.detach().cpu(), True)
        # A Parameter comes back here as its data.
        if type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_meta:
            if not obj.is_cpu:
                return _land, (obj.detach().cpu(), True)
            # A slice would take its whole storage along.
            if obj.untyped_storage().nbytes() > obj.nbytes:
                return _land, (obj.detach().clone(), False)
        return super().reducer_override(obj)


class _GraphPickler(_Pickler):
    def __init__(self, root: object) -> None:
        super().__init__()
        self._root = root
        self.tracked: list[torch.Tensor] = []

    def reducer_override(self, obj: object) -> str | tuple[Any, ...]:
        # A parameter inside the value is part of a model, and has to stay a parameter.
        is_inner = type(obj) is torch.Tensor or (
            isinstance(obj, torch.Tensor)
            and is_devices_subclass(obj)
            and not isinstance(obj, torch.nn.Parameter)
        )
        is_plain = is_inner or (obj is self._root and not is_sharded(obj))
        is_tracked = is_plain and torch.is_grad_enabled() and getattr(obj, "requires_grad", False)
        if is_tracked and isinstance(obj, torch.Tensor) and obj.layout == torch.strided:
            self.tracked.append(obj)
            return _tracked, (len(self.tracked) - 1,)
        return super().reducer_override(obj)


def _tracked(position: int) -> torch.Tensor:
    return _destination.get().tracked[position]


def _land(tensor: torch.Tensor, left_a_device: bool) -> torch.Tensor:
    device = _destination.get(_Destination()).device
    return tensor.to(device) if left_a_device and device is not None else tensor
