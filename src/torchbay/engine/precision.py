"""Precisions: their names, whether a device has them, and loss scaling."""

import contextlib
import functools
import numbers
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch.amp.grad_scaler import GradScaler

from torchbay.core.messages import did_you_mean, short_repr
from torchbay.errors import MisconfigurationException
from torchbay.selection.backend import Backend

FULL = "32-true"
DTYPES = {FULL: torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_SHORT_NAMES = {"32": FULL, "bf16": "bf16-mixed", "16": "16-mixed"}


class IdleAutocastError(MisconfigurationException):
    """Autocast can be switched on, but leaves the commonest layer in full precision."""


def precision_name(value: object) -> str:
    is_short = isinstance(value, str) or (isinstance(value, numbers.Integral) and value in (16, 32))
    name = _SHORT_NAMES.get(str(value), str(value)) if is_short else ""
    if name not in DTYPES:
        raise MisconfigurationException(
            f"precision={short_repr(value)} is not a precision.{did_you_mean(name, DTYPES)} "
            f"Use one of: {', '.join(DTYPES)}."
        )
    return name


def require_claim(backend: Backend, name: str) -> None:
    """Refuse a precision that the backend says it lacks."""
    # Every device has full precision, and asking may start its runtime.
    if name == FULL or backend.hooks.supported_precisions is None:
        return
    claimed = backend.ask("supported_precisions", backend.hooks.supported_precisions)
    if name not in claimed:
        explain = getattr(backend.accelerator, "why_unsupported", None)
        why = f": {explain(name)}" if explain else ""
        raise MisconfigurationException(
            f"precision={name!r} is not supported by the backend {backend.name!r}{why}. "
            f"Use one of: {', '.join(claimed)}."
        )


def require_autocast(kind: str, name: str) -> None:
    """Refuse a precision for which torch would turn autocast off with only a warning."""
    if name == FULL:
        return
    problem = (
        f"precision={name!r} needs autocast, but torch does not support that dtype on {kind} "
        f"devices. Use {FULL!r}."
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.autocast(kind, DTYPES[name]):
                is_on = torch.is_autocast_enabled(kind)
    except (RuntimeError, AssertionError) as error:
        raise MisconfigurationException(problem) from error
    if not is_on:
        raise MisconfigurationException(problem)


def require_before_set_up(backend: Backend, kind: str, name: str) -> None:
    # A backend with claims has been asked, and its device may not exist before set-up.
    if backend.hooks.supported_precisions is None:
        require_autocast(kind, name)


def require_on_device(backend: Backend, device: torch.device, name: str) -> None:
    """Now the backend can ask this very device, and the device can show what its autocast does."""
    if name == FULL:
        return
    require_claim(backend, name)
    require_autocast(device.type, name)
    weight = torch.ones(8, 8, dtype=torch.float32, device="cpu").to(device)
    with torch.autocast(device.type, DTYPES[name]):
        found = torch.nn.functional.linear(weight, weight, weight[0]).dtype
    if found != DTYPES[name]:
        raise IdleAutocastError(
            f"precision={name!r} would not be used: under autocast a linear layer gave {found} on "
            f"{device.type} devices. Use {FULL!r}."
        )


def autocaster(kind: str, name: str) -> Callable[[], AbstractContextManager[object]]:
    if name == FULL:
        nothing = contextlib.nullcontext()  # Even a disabled autocast slows a small step by 5%.
        return lambda: nothing
    return functools.partial(torch.autocast, kind, DTYPES[name])


class LossScaler:
    """Keeps float16 gradients from vanishing."""

    def __init__(self, kind: str) -> None:
        self._scaler = GradScaler(kind)
        # The scale changes late, so that several optimizers can step after one backward pass.
        self._stepped: set[torch.optim.Optimizer] = set()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self._update()
        return self._scaler.scale(loss)

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        with _explaining_narrow_weights():
            self._scaler.unscale_(optimizer)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Step, unless a gradient has overflowed."""
        with _explaining_narrow_weights():
            self._scaler.step(optimizer)
        self._stepped.add(optimizer)

    def state_dict(self) -> dict[str, object]:
        self._update()
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, object]) -> None:
        self._update()
        self._scaler.load_state_dict(state)

    def _update(self) -> None:
        if self._stepped:
            self._scaler.update()
            self._stepped.clear()


@contextlib.contextmanager
def _explaining_narrow_weights() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not any(sign in str(error) for sign in ("for 'BFloat16'", "unscale FP16")):
            raise
        raise MisconfigurationException(
            "precision='16-mixed' scales the loss, but this device cannot unscale the gradients of "
            "bfloat16 or float16 weights. Call model.float() first, or use 'bf16-mixed'."
        ) from error
