"""XLA's own two ways to use several devices."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from torchbay.accelerators.xla import runtime
from torchbay.data.batches import leaves
from torchbay.data.loader import LoaderHooks
from torchbay.distributed.groups import Group, Reduction
from torchbay.distributed.serialization import pack, unpack
from torchbay.engine.lifecycle import run_worker
from torchbay.errors import MisconfigurationException
from torchbay.launch.child import Failure, WorkerArgs
from torchbay.launch.local import TorchSettings
from torchbay.launch.processes import Report, run_processes
from torchbay.strategies.protocols import ProcessInUseError

if TYPE_CHECKING:
    from torchbay.engine.plan import Plan
    from torchbay.engine.worker import Worker

R = TypeVar("R")
B = TypeVar("B")


class XlaSPMD:
    """One process. Each batch is split over the devices, and the compiler does the rest."""

    def launch(self, plan: Plan, job: Callable[[Worker], R]) -> list[R]:
        _refuse_torchrun(plan)
        count = len(plan.devices)
        if count == 1:
            return [run_worker(plan, job, plan.devices[0])]
        import torch_xla.distributed.spmd as xs
        import torch_xla.runtime as xr
        from torch_xla import _XLAC

        if not xr.is_spmd():
            if _XLAC._xla_get_spmd_config_is_locked():
                return self._launch_apart(plan, job)
            xr.use_spmd()
        if (found := xr.global_runtime_device_count()) != count:
            raise MisconfigurationException(
                f"strategy='xla_spmd' was given {count} devices, but the runtime has {found}, and "
                "it runs on all the devices of one machine. On a pod use strategy='xla_ddp'."
            )
        mesh = xs.Mesh(list(range(count)), (count,), ("data",))

        def split(batch: object) -> None:
            for leaf in leaves(batch):
                if isinstance(leaf, Tensor) and leaf.ndim and not leaf.is_cpu:
                    xs.mark_sharding(leaf, mesh, ("data", *[None] * (leaf.ndim - 1)))

        return [run_worker(plan, job, plan.devices[0], feed=LoaderHooks(count, split))]

    def replicate(self, model: nn.Module, device: torch.device, group: Group) -> None:
        """What is not marked as split is on every device."""

    def _launch_apart(self, plan: Plan, job: Callable[[Worker], R]) -> list[R]:
        """torch_xla crashes if SPMD is turned on in a process that has computed without it."""
        if runtime() != "CPU":
            raise ProcessInUseError(
                "strategy='xla_spmd' cannot start in a process that holds the chips without SPMD. "
                "Start a new process, or call torch_xla.runtime.use_spmd() before any other run."
            )
        settings = TorchSettings.current()

        def task(args: WorkerArgs, report: Report) -> list[R]:
            settings.apply()
            return self.launch(plan, job)

        return run_processes(plan, task, [{}])[0]


class XlaDDP:
    """One process for each device, through ``torch_xla.launch``."""

    def launch(self, plan: Plan, job: Callable[[Worker], R]) -> list[R]:
        _refuse_torchrun(plan)
        if len(plan.devices) > 1 and runtime() == "CPU":
            raise MisconfigurationException(
                f"strategy='xla_ddp' cannot run on {len(plan.devices)} devices of XLA's CPU "
                "runtime, which has no collectives between them. Use strategy='xla_spmd'."
            )
        # From a process of our own, because XLA launches nothing once its runtime has started.
        task = functools.partial(_launch, plan, job, TorchSettings.current())
        return run_processes(plan, task, [{}])[0]

    def replicate(self, model: nn.Module, device: torch.device, group: Group) -> XlaReplica:
        return XlaReplica(model)


class XlaReplica:
    def __init__(self, model: nn.Module) -> None:
        import torch_xla.core.xla_model as xm

        self._model = model
        self._reduced: set[torch.optim.Optimizer] = set()
        xm.collective_broadcast([each.data for each in (*model.parameters(), *model.buffers())])

    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()  # Gradients are averaged only before a step.

    def after_backward(self) -> None:
        self._reduced.clear()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        import torch_xla.core.xla_model as xm

        if optimizer not in self._reduced:
            xm.reduce_gradients(optimizer)
            self._reduced.add(optimizer)

    def after_step(self) -> None:
        import torch_xla.core.xla_model as xm

        self._reduced.clear()
        if buffers := list(self._model.buffers()):
            xm.collective_broadcast(buffers)

    def release(self) -> None:
        """It has no hooks."""


class XlaGroup:
    backend = "xla"

    def __init__(self) -> None:
        import torch_xla.runtime as xr

        self.rank, self.local_rank = xr.global_ordinal(), xr.local_ordinal()
        self.size = xr.world_size()

    def barrier(self) -> None:
        self.gather(b"")

    def reduce(self, tensor: Tensor, op: Reduction) -> Tensor:
        import torch_xla
        import torch_xla.core.xla_model as xm

        return xm.all_reduce(op, tensor.to(torch_xla.device())).to(tensor.device)

    def gather(self, packed: bytes) -> list[bytes]:
        import torch_xla.core.xla_model as xm

        return xm.rendezvous("torchbay", packed)

    def broadcast(self, packed: bytes, source: int) -> bytes:
        return self.gather(packed)[source]

    def close(self) -> None:
        """The runtime ends with the process."""


def _refuse_torchrun(plan: Plan) -> None:
    if plan.torchrun and plan.torchrun.size > 1:
        raise MisconfigurationException(
            f"strategy={plan.strategy_name!r} starts XLA's own processes, and cannot join "
            "torchrun's. Run the script with python, once on each machine."
        )


def _launch(
    plan: Plan,
    job: Callable[[Worker], R],
    settings: TorchSettings,
    args: WorkerArgs,
    report: Report,
) -> list[R]:
    import torch_xla

    # Outcomes come back in files, because `launch` drops them.
    folder, is_single = Path(args.folder), len(plan.devices) == 1
    packed = pack("The run", plan.backend, (plan, job, settings))
    try:
        torch_xla.launch(_run_rank, (packed, folder), debug_single_process=is_single)
    except (BrokenProcessPool, _RankError):
        failures = [pickle.loads(each.read_bytes()) for each in folder.glob("*.failure")]
        died = Failure(None, "of torch_xla.launch died without a report.")
        report(min(failures, key=lambda each: each.time, default=died))
        raise
    by_rank = sorted(folder.glob("*.result"), key=lambda each: int(each.stem))
    return [unpack(each.read_bytes()) for each in by_rank]


class _RankError(Exception):
    """The only rank has failed, and has left its report."""


def _run_rank(index: int, packed: bytes, folder: Path) -> None:
    import torch_xla
    import torch_xla.runtime as xr

    plan, job, settings = unpack(packed)
    settings.apply()
    is_single = len(plan.devices) == 1
    try:
        if not is_single and xr.addressable_device_count() > 1:
            raise MisconfigurationException(
                "strategy='xla_ddp' needs one device for each process, but these chips have two, "
                "whose threads would share one random state. Use strategy='xla_spmd'."
            )
        device = plan.devices[0] if is_single else torch_xla.device()
        feed = LoaderHooks(prefetch=functools.partial(_prefetched, device))
        result = pack("The worker's result", run_worker(plan, job, device, XlaGroup, feed=feed))
        (folder / f"{index}.result").write_bytes(result)
    except Exception as error:
        (folder / f"{index}.failure").write_bytes(pickle.dumps(Failure.of(index, error)))
        if not is_single:
            os._exit(1)  # Only a death makes `launch` end the peers, which would wait for ever.
        raise _RankError from error


def _prefetched(device: torch.device, loader: Iterable[B]) -> Iterator[B]:
    """XLA's parallel loader, which by itself takes an error or ``None`` for the end."""
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    errors: list[Exception] = []

    def boxed() -> Iterator[list[B]]:
        try:
            yield from ([batch] for batch in loader)
        except Exception as error:  # noqa: BLE001 - raised below, in the worker's own thread
            errors.append(error)

    for (batch,) in MpDeviceLoader(boxed(), device):
        yield batch
    if errors:
        raise errors[0]
