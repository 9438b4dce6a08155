"""Any registered backend inside Hugging Face Accelerate."""

from typing import TypedDict

import torch

from torchbay.accelerators.device_modules import device_module, function, lending
from torchbay.core.registry import Registry
from torchbay.errors import MisconfigurationException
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

    For the whole process, it sets ``PartialState``, ``ACCELERATE_TORCH_DEVICE`` and what
    `torchbay.integrations.session` lists. If the device's module cannot give a random state,
    ``save_state`` gets that of the backend's hooks, or else a fresh seed for the device.
    """
    request = Request.of(accelerator, devices, precision, registry, timeout)
    _expose_random_state(configure(request, "accelerator_kwargs"))
    return {"mixed_precision": MIXED_PRECISIONS[request.bridge.precision]}


def _expose_random_state(session: Session) -> None:
    """``save_state`` asks torch's module for the device, so that must give what the hooks give."""
    own, kind, hooks = session.own, session.device.type, session.bridge.backend.hooks
    if is_torch_xla_available():
        return
    asked = torch.get_rng_state if kind == "cpu" else function(kind, "get_rng_state")
    if asked is None and device_module(kind) is not None:
        lent = lending(
            kind,
            get_rng_state=lambda *_: own.random_state(),
            set_rng_state=lambda state, *_: own.set_random_state(state),
        )
        session.cleanups.enter_context(lent)
    elif hooks.get_rng_state and not (
        asked and torch.equal(asked(), hooks.get_rng_state(session.device))
    ):
        raise MisconfigurationException(
            f"Accelerate's save_state takes the random state from torch's module for {kind} "
            f"devices, but the backend {session.bridge.backend.name!r} has another, so a resumed "
            "run would draw different dropout masks. Give that module the backend's "
            "get_rng_state and set_rng_state, or use torchbay's own Trainer."
        )
