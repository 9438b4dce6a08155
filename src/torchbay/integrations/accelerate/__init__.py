"""Any registered backend inside Hugging Face Accelerate."""

from typing import TypedDict

import torch

from torchbay.accelerators.device_modules import device_module
from torchbay.core.messages import warn
from torchbay.core.registry import Registry
from torchbay.integrations.bridge import importing
from torchbay.integrations.session import Request, Session
from torchbay.protocols import Accelerator
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument

with importing("accelerate"):
    from accelerate.utils import is_torch_xla_available

    from torchbay.integrations.accelerate.state import MIXED_PRECISIONS, configure

__all__ = ["accelerator_kwargs"]


class AcceleratorKwargs(TypedDict):
    mixed_precision: str


def accelerator_kwargs(
    accelerator: AcceleratorArgument = "auto",
    devices: DevicesArgument = "auto",
    *,
    precision: str | int = "32-true",
    timeout: float = 1800.0,
    registry: Registry[Accelerator] | None = None,
) -> AcceleratorKwargs:
    """For ``accelerate.Accelerator(**accelerator_kwargs("sota"))``. Arguments as for `Engine`.

    This selects the process's device, joins the distributed job, if there is one, and sets up
    Accelerate's shared state.
    """
    request = Request.of(accelerator, devices, precision, registry, timeout)
    _expose_random_state(configure(request, "accelerator_kwargs"))
    return {"mixed_precision": MIXED_PRECISIONS[request.bridge.precision]}


def _expose_random_state(session: Session) -> None:
    """``save_state`` asks torch's module for the device, so that must give what the hooks give."""
    backend, device = session.bridge.backend, session.device
    get_state, set_state = backend.hooks.get_rng_state, backend.hooks.set_rng_state
    module = torch if device.type == "cpu" else device_module(device.type)
    if get_state is None or set_state is None or is_torch_xla_available():
        return
    if module is not None and not hasattr(module, "get_rng_state"):
        vars(module).update(
            get_rng_state=lambda *_: get_state(device),
            set_rng_state=lambda state, *_: set_state(state, device),
        )
    elif module is None or not torch.equal(module.get_rng_state(), get_state(device)):
        warn(
            f"Accelerate's save_state cannot save the random state of the backend "
            f"{backend.name!r}, so a resumed run would draw different dropout masks. On each "
            "process, save the backend's get_rng_state(device) beside the checkpoint."
        )
