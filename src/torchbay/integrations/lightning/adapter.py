"""What Lightning's Trainer and Fabric both need to know of a backend."""

from __future__ import annotations

import contextlib
import os
from typing import ClassVar, Literal

import attrs
import torch
from lightning.fabric.accelerators.accelerator import Accelerator as FabricAccelerator
from lightning.fabric.plugins import MixedPrecision as FabricMixedPrecision
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch.plugins import MixedPrecision

from torchbay.core.messages import short_repr
from torchbay.engine.precision import FULL
from torchbay.errors import MisconfigurationException
from torchbay.integrations.bridge import Bridge
from torchbay.launch.clusters import detect_cluster
from torchbay.strategies.choice import choose_strategy
from torchbay.strategies.protocols import StrategyTarget, SupportsCheckTarget

_STRATEGIES = ("auto", "single", "ddp", "fsdp")


@attrs.frozen
class Options:
    """The arguments of `trainer_kwargs` or `fabric_kwargs`, checked."""

    bridge: Bridge
    #: ``"single"``, ``"ddp"`` or ``"fsdp"``.
    strategy: str

    @classmethod
    def of(
        cls,
        accelerator: object,
        devices: object,
        precision: object,
        strategy: object,
        registry: object,
    ) -> Options:
        name = strategy.strip().lower() if isinstance(strategy, str) else None
        if name is None or name not in _STRATEGIES:
            raise MisconfigurationException(
                f"strategy={short_repr(strategy)} cannot run inside Lightning. "
                f"Use one of: {', '.join(_STRATEGIES)}."
            )
        # Lightning's own launcher, on several machines, has a WORLD_SIZE but no RANK.
        is_own_launch = "NODE_RANK" in os.environ and "RANK" not in os.environ
        cluster = None if is_own_launch else detect_cluster()
        bridge = Bridge.of(cluster, accelerator, devices, precision, registry)
        if cluster and cluster.local_size and len(bridge.devices) == 1:
            # Each process sees only its own device, and Lightning indexes by local rank.
            bridge = attrs.evolve(bridge, devices=[*bridge.devices] * cluster.local_size)
        size = cluster.size if cluster else len(bridge.devices)
        if name == "auto":
            name = "ddp" if size > 1 else "single"
            if size == 1:
                return cls(bridge, name)
        _require_strategy(bridge, name, size)
        return cls(bridge, name)

    @property
    def mixed(self) -> Literal["16-mixed", "bf16-mixed"] | None:
        """The precision as Lightning's plugin takes it, or ``None`` for full precision."""
        if self.bridge.precision == FULL:
            return None
        return "16-mixed" if self.bridge.precision == "16-mixed" else "bf16-mixed"

    def require_precision(self, plugin: object) -> None:
        """If it is given `precision` itself, Lightning autocasts for CUDA with any of ours."""
        kind = self.bridge.devices[0].type
        if not isinstance(plugin, MixedPrecision | FabricMixedPrecision):
            return
        if torch.device(plugin.device).type != kind:
            raise MisconfigurationException(
                f"Lightning would autocast for {plugin.device} devices, so the {kind} device would "
                f"compute in float32. Pass precision={plugin.precision!r} to trainer_kwargs or "
                "fabric_kwargs, and not to Lightning."
            )

    def require_job(self, environment: ClusterEnvironment | None, world_size: int) -> None:
        """Refuse to go on if Lightning has not seen the job that this process is part of."""
        cluster = self.bridge.cluster
        if cluster is None or environment is None:
            return
        starts_more = not environment.creates_processes_externally and (cluster.local_size or 0) > 1
        if starts_more or world_size < cluster.size:
            raise MisconfigurationException(
                f"This is one of the {cluster.size} processes of a job, but Lightning would "
                f"{'start' if starts_more else 'use'} {world_size} instead. On several machines, "
                "pass num_nodes to Lightning. Under mpirun, install mpi4py."
            )


def _require_strategy(bridge: Bridge, name: str, size: int) -> None:
    chosen: object = choose_strategy(name, bridge.backend, size).strategy
    if isinstance(chosen, SupportsCheckTarget):
        target = StrategyTarget(
            accelerator=bridge.backend.accelerator,
            devices=bridge.devices,
            # Unlike the Engine, Lightning wraps the model on one device too.
            world_size=size if name == "single" else max(size, 2),
            precision=bridge.precision,
        )
        chosen.check_target(target)
    if name == "fsdp" and bridge.precision == "16-mixed":
        raise MisconfigurationException(
            "precision='16-mixed' needs loss scaling, which Lightning lacks under "
            "strategy='fsdp'. Use 'bf16-mixed', or strategy='ddp'."
        )


class Adapter(FabricAccelerator):
    """Subclassed for each use, because Lightning asks its questions of the class."""

    bridge: ClassVar[Bridge]
    _cleanups: contextlib.ExitStack | None = None
    _is_seeded = False

    @classmethod
    def name(cls) -> str:
        return cls.bridge.backend.name

    @classmethod
    def is_available(cls) -> bool:
        return cls.bridge.backend.why_unavailable() is None

    @classmethod
    def auto_device_count(cls) -> int:
        return len(cls.bridge.devices)

    @classmethod
    def parse_devices(cls, devices: object) -> int:
        return len(cls.bridge.devices)

    @classmethod
    def get_parallel_devices(cls, devices: object) -> list[torch.device]:
        return list(cls.bridge.devices)

    def setup_device(self, device: torch.device) -> None:
        # Fabric calls this again for each model.
        if self._cleanups is None:
            own, self._cleanups = self.bridge.set_up(device)
            if not self._is_seeded:
                own.seed(torch.initial_seed())
                self._is_seeded = True

    def teardown(self) -> None:
        cleanups, self._cleanups = self._cleanups, None
        if cleanups is not None:
            cleanups.close()
