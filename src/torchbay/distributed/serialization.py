"""How values travel between processes: pickled by value, with their tensors on the host."""

import contextvars
import io
import pickle
from typing import Any

import cloudpickle
import torch

from torchbay.core.messages import describe_error
from torchbay.distributed.dtensors import is_sharded
from torchbay.errors import MisconfigurationException

_destination: contextvars.ContextVar[torch.device | None] = contextvars.ContextVar(
    "destination", default=None
)


def pack(what: str, *values: object) -> bytes:
    """Pickle values that are to be read in turn. What they share stays shared."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        for value in values:
            pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise MisconfigurationException(
            f"{what} cannot be sent to another process ({describe_error(error)}). All that it "
            "refers to must pickle: make generators, locks and open files inside the worker."
        ) from error
    return stream.getvalue()


# Any: only the sender knows what it sent.
def unpack(packed: bytes, device: torch.device | None = None) -> Any:
    """The last value. Tensors that left a device land on `device`, or else on the host."""
    stream = io.BytesIO(packed)
    unpickler = pickle.Unpickler(stream)
    token = _destination.set(device)
    try:
        while True:
            value = unpickler.load()
            if stream.tell() == len(packed):
                return value
    finally:
        _destination.reset(token)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: object) -> str | tuple[Any, ...]:
        if is_sharded(obj):
            raise TypeError("a sharded tensor is only a part; worker.state_dict gives the whole")
        # A Parameter comes back here as its data.
        if type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_meta:
            if not obj.is_cpu:
                return _land, (obj.detach().cpu(), True)
            # A slice would take its whole storage along.
            if obj.untyped_storage().nbytes() > obj.nbytes:
                return _land, (obj.detach().clone(), False)
        return super().reducer_override(obj)


def _land(tensor: torch.Tensor, left_a_device: bool) -> torch.Tensor:
    device = _destination.get()
    return tensor.to(device) if left_a_device and device is not None else tensor
