"""The backend of a process whose framework keeps its device in process-wide state.

Accelerate, Transformers and DeepSpeed have no end to a run, so a session lasts until the process
exits or asks for another backend.

Asking again for the same backend is safe. For the whole process, a session sets:

- the current device, and the functions that its torch module lacks;
- torch's hooks around every optimizer's step;
- in a job, the default process group, for host and device tensors, and ``GLOO_SOCKET_IFNAME`` and
  torchrun's variables where they are unset;
- where ``Module.to`` would replace parameters, the kernel ``_has_compatible_shallow_copy_type``,
  or on a device without storage, such as XLA, a wrapper around ``Module.to``.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import attrs
import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchbay.accelerators.device_modules import select
from torchbay.core.messages import short_repr
from torchbay.core.options import positive_number
from torchbay.distributed import routes
from torchbay.distributed.groups import Group, SingleProcessGroup, join, require_backend
from torchbay.errors import MisconfigurationException
from torchbay.integrations.bridge import Bridge
from torchbay.integrations.parameters import keep_parameters_on
from torchbay.launch.clusters import detect_cluster
from torchbay.launch.joining import export_variables, own_device
from torchbay.launch.rendezvous import Rendezvous, wait_for_ranks
from torchbay.selection.grammar import parse_request
from torchbay.strategies.choice import choose_strategy

_LONGEST_TIMEOUT = 365 * 24 * 3600

_current: Session | None = None


@attrs.frozen
class Request:
    """What a call asks for, with its job found but nothing set up."""

    bridge: Bridge
    device: torch.device
    timeout: float
    #: ``None`` for a process on its own, or one that an earlier call has joined to its job.
    rendezvous: Rendezvous | None
    #: What tells backends apart: the instance or the `Spec` that was given, or else name and class.
    source: object

    @classmethod
    def of(
        cls,
        accelerator: object,
        devices: object,
        precision: object,
        registry: object,
        timeout: object,
    ) -> Request:
        seconds = positive_number("timeout", timeout, most=_LONGEST_TIMEOUT)
        cluster = detect_cluster()
        bridge = Bridge.of(cluster, accelerator, devices, precision, registry)
        is_named = isinstance(accelerator, str | torch.device)
        source = (
            (bridge.backend.name, type(bridge.backend.accelerator)) if is_named else accelerator
        )
        _require_group_of(cluster.size if cluster else 1)
        if cluster is None or cluster.size == 1:
            if len(bridge.devices) > 1 and parse_request(devices).devices is not None:
                count = len(bridge.devices)
                raise MisconfigurationException(
                    f"devices={short_repr(devices)} needs {count} processes, but only one was "
                    f"started. Start the script with `torchrun --nproc-per-node={count}`, or ask "
                    "for one device."
                )
            return cls(bridge, bridge.devices[0], seconds, None, source)
        choose_strategy("ddp", bridge.backend, cluster.size)
        require_backend(bridge.backend, bridge.devices[0])
        if _current is not None and _current.is_connected:
            rendezvous, local_rank = None, _current.group.local_rank
        else:
            rendezvous = wait_for_ranks(cluster, seconds)
            local_rank = rendezvous.local_rank
        return cls(bridge, own_device(bridge.devices, local_rank), seconds, rendezvous, source)

    @property
    def world_size(self) -> int:
        return self.bridge.cluster.size if self.bridge.cluster else 1

    @property
    def is_current(self) -> bool:
        """Whether the current session is the one asked for."""
        if _current is None:
            return False
        return (_current.device, _current.source) == (self.device, self.source)

    def start(self) -> Session:
        """Set up the backend, unless an earlier call has, and join the job."""
        global _current
        cluster, rendezvous = self.bridge.cluster, self.rendezvous
        if cluster and rendezvous:
            export_variables(cluster, rendezvous)
        if _current is None or not self.is_current:
            ending, _current = _current, None
            if ending is not None:
                ending.close()
            _current = Session(self)
        if cluster and cluster.size > 1 and not _current.is_connected:
            rendezvous = rendezvous or wait_for_ranks(cluster, self.timeout)
            _current.connect(rendezvous.store, cluster.rank, rendezvous.local_rank, cluster.size)
        return _current


def _require_group_of(size: int) -> None:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() != size:
        raise MisconfigurationException(
            f"torch.distributed has {dist.get_world_size()} process(es), but the environment "
            f"describes a job of {size}. Set RANK, LOCAL_RANK and WORLD_SIZE to match the group, "
            "or let torchbay create the group."
        )


class Session:
    """A backend that is set up in this process."""

    def __init__(self, request: Request) -> None:
        bridge, device = request.bridge, request.device
        self.bridge, self.device, self.source = bridge, device, request.source
        self._timeout = request.timeout
        self.group: Group = SingleProcessGroup()
        #: Whether, on every rank, the device's index is the local rank.
        self.is_indexed_by_rank = True
        #: By framework. Each runs before every optimizer step, and raises to refuse it.
        self.checks: dict[str, Callable[[torch.optim.Optimizer], None]] = {}
        self.own, self.cleanups = bridge.set_up(device)
        self.cleanups.callback(self._leave)
        # torch's own hooks, since only one of the frameworks has callbacks.
        self.cleanups.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self.cleanups.enter_context(register_optimizer_step_post_hook(self._after_step))
        # The frameworks use the current device, which a backend's own set-up may not have chosen.
        select(device)
        keep_parameters_on(device, self.cleanups)
        self.own.seed(torch.initial_seed())

    @property
    def is_connected(self) -> bool:
        """Whether it has joined a job, whose process group the script has not destroyed."""
        return self.group.size > 1 and dist.is_initialized()

    def connect(self, store: dist.Store, rank: int, local_rank: int, size: int) -> None:
        """Make the default process group over `store`, or use the one that exists."""
        self.group = join(
            self.bridge.backend,
            self.device,
            store,
            rank=rank,
            local_rank=local_rank,
            size=size,
            timeout=self._timeout,
            host_tensors=True,
        )
        answers = self.group.gather(bytes([self.device.index == local_rank]))
        self.is_indexed_by_rank = size == 1 or all(each[0] for each in answers)

    def require_process_group(self) -> None:
        """For a framework that needs one even on one process. It stays on loopback."""
        if not dist.is_initialized():
            require_backend(self.bridge.backend, self.device)
            routes.choose_gloo_interface(["127.0.0.1"])
            self.connect(dist.HashStore(), rank=0, local_rank=0, size=1)

    def close(self) -> None:
        self.cleanups.close()

    def _leave(self) -> None:
        # After an uncaught error, NCCL's clean-up would wait for peers that wait for this rank.
        has_failed = self.group.size > 1 and hasattr(sys, "last_value")
        # The script may have destroyed the group already, as `Accelerator.end_training` does.
        if dist.is_available() and dist.is_initialized() and not has_failed:
            self.group.close()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for check in self.checks.values():
            check(optimizer)
        self.bridge.mark_step()

    def _after_step(self, *_: object) -> None:
        self.bridge.mark_step()


def current_session() -> Session | None:
    return _current
