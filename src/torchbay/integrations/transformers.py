"""Any registered backend inside the Trainer of Hugging Face Transformers."""

from __future__ import annotations

import os
from typing import TypedDict

import attrs
import torch

from torchbay.core.registry import Registry
from torchbay.data.rng import derived_seed
from torchbay.errors import MisconfigurationException
from torchbay.integrations.bridge import importing, unsupported
from torchbay.integrations.session import Request, Session, current_session
from torchbay.protocols import Accelerator
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument

with importing("transformers"):
    from transformers import TrainerCallback, TrainerState, TrainingArguments

    from torchbay.integrations.accelerate import state as accelerate_state

__all__ = ["BackendCallback", "training_kwargs"]


class TrainingKwargs(TypedDict, total=False):
    accelerator_config: dict[str, object]
    bf16: bool
    dataloader_pin_memory: bool
    ddp_find_unused_parameters: bool
    fp16: bool
    use_cpu: bool


def training_kwargs(
    accelerator: AcceleratorArgument = "auto",
    devices: DevicesArgument = "auto",
    *,
    precision: str | int = "32-true",
    timeout: float = 1800.0,
    registry: Registry[Accelerator] | None = None,
) -> TrainingKwargs:
    """For ``TrainingArguments("out", **training_kwargs("sota"))``. Arguments as for `Engine`.

    This selects the process's device, joins the distributed job, if there is one, and sets up
    Accelerate's shared state. Give the Trainer a `BackendCallback` as well.

    The result is a plain dict of the arguments that the device needs. For the whole process, the
    call sets what `accelerator_kwargs` does, and ``ACCELERATE_MIXED_PRECISION``.
    """
    if lacking := _lacking():
        raise unsupported("transformers", f"it has no {', '.join(lacking)}")
    request = Request.of(accelerator, devices, precision, registry, timeout)
    session = accelerate_state.configure(request, "training_kwargs")
    mixed = accelerate_state.MIXED_PRECISIONS[request.bridge.precision]
    # Transformers refuses bf16=True on a device that it does not know, but reads this.
    os.environ["ACCELERATE_MIXED_PRECISION"] = mixed

    kwargs = _placement_kwargs(session)
    if mixed == "fp16":
        kwargs["fp16"] = True
    elif mixed == "bf16" and "accelerator_config" not in kwargs:
        kwargs["bf16"] = True
    _require_agreement(session, TrainingArguments("unused", **kwargs))
    session.checks.setdefault("transformers", lambda optimizer: _require_no_seeding(session))
    return kwargs


def _lacking() -> list[str]:
    needed = {
        TrainingArguments: TrainingKwargs.__annotations__,
        TrainerCallback: [name for name in vars(BackendCallback) if name.startswith("on_")],
    }
    return [
        f"{owner.__name__}.{name}"
        for owner, names in needed.items()
        for name in names
        if not hasattr(owner, name)
    ]


def _placement_kwargs(session: Session) -> TrainingKwargs:
    if accelerate_state.is_native(session):
        return {}
    if session.device.type == "cpu":
        return {"use_cpu": True}
    kwargs: TrainingKwargs = {"accelerator_config": {"use_configured_state": True}}
    pinned_transfers = session.bridge.backend.hooks.pinned_transfers
    if not (pinned_transfers and pinned_transfers()):
        kwargs["dataloader_pin_memory"] = False
        # DDP's search for unused parameters pins memory too.
        kwargs["ddp_find_unused_parameters"] = False
    return kwargs


def _require_agreement(session: Session, args: TrainingArguments) -> None:
    accelerate_state.require_agreement(session)
    is_there = accelerate_state.is_same_device(args.device, session.device)
    count = args.world_size * max(args.n_gpu, 1)
    if not is_there or count != session.group.size:
        raise MisconfigurationException(
            f"Transformers would train on {count} device(s), with this process on {args.device}, "
            f"but you asked for {session.group.size}, with this process on {session.device}. A "
            "single process uses every visible GPU, so hide the others or use torchrun. Also pass "
            "**training_kwargs(...), unchanged, to every TrainingArguments."
        )


def _needs_seeding(session: Session) -> bool:
    """Whether the device has random numbers that Transformers' checkpoints leave out."""
    return session.own.has_generator and not accelerate_state.is_native(session)


def _require_no_seeding(session: Session) -> None:
    if _needs_seeding(session):
        raise MisconfigurationException(
            "An optimizer is stepping, but no Trainer has a BackendCallback, so a resumed run "
            f"would draw other random numbers on {session.device}. Pass "
            "callbacks=[BackendCallback()]."
        )


def _no_check(optimizer: torch.optim.Optimizer) -> None:
    """The callback is there."""


@attrs.frozen
class _TrainerView:
    """What the ``setup`` hook is promised of a Trainer."""

    device: torch.device
    rank: int
    local_rank: int
    world_size: int


class BackendCallback(TrainerCallback):
    """For ``Trainer(callbacks=[BackendCallback()])``, after `training_kwargs`.

    It checks the device and the world size, calls the backend's hooks, and seeds the device at
    each step, so that a resumed run draws what an uninterrupted one does.

    ``setup`` and ``synchronize`` are called as ``train`` begins and ends, and ``mark_step`` also
    after each accumulated or evaluated batch. The seeds come from ``args.seed``, the step and the
    rank.
    """

    def __init__(self) -> None:
        session = current_session()
        if session is None or "transformers" not in session.checks:
            raise MisconfigurationException(
                "BackendCallback has no backend yet. First make the arguments with "
                "TrainingArguments(..., **training_kwargs(name))."
            )
        self._session = session
        self._needs_seeding = _needs_seeding(session)

    def on_init_end(self, args: TrainingArguments, *_: object, **__: object) -> None:
        _require_agreement(self._session, args)
        self._session.checks["transformers"] = _no_check

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, **__: object
    ) -> None:
        session, group = self._session, self._session.group
        self.on_init_end(args)  # The state may have been reset since.
        if setup := session.bridge.backend.hooks.setup:
            setup(_TrainerView(session.device, group.rank, group.local_rank, group.size))
        session.own.seed(args.seed)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, **__: object
    ) -> None:
        if self._needs_seeding:
            seed = derived_seed(args.seed, state.global_step, self._session.group.rank)
            self._session.own.seed(seed % 2**32)

    def on_substep_end(self, *_: object, **__: object) -> None:
        self._session.bridge.mark_step()

    on_prediction_step = on_substep_end

    def on_train_end(self, *_: object, **__: object) -> None:
        self._session.own.synchronize()
