"""What all bridges share: checking the options, and setting up the backend in a process."""

from __future__ import annotations

import atexit
import contextlib
import importlib.metadata
from collections.abc import Iterator, Sequence

import attrs
import torch

from torchbay.accelerators.probing import is_installed
from torchbay.distributed.groups import distributed_backend
from torchbay.engine.plan import torch_devices
from torchbay.engine.precision import (
    precision_name,
    require_before_set_up,
    require_claim,
    require_on_device,
)
from torchbay.errors import MisconfigurationException
from torchbay.launch.clusters import Cluster
from torchbay.launch.joining import place_in
from torchbay.selection.backend import Backend
from torchbay.selection.device import Device, set_up


@attrs.frozen
class Bridge:
    """A backend with this machine's devices. Making one starts nothing."""

    backend: Backend
    devices: Sequence[torch.device]
    precision: str
    #: The job that this process belongs to.
    cluster: Cluster | None

    @classmethod
    def of(
        cls,
        cluster: Cluster | None,
        accelerator: object,
        devices: object,
        precision: object,
        registry: object,
    ) -> Bridge:
        name = precision_name(precision)
        placement = place_in(cluster, accelerator, devices, registry)
        backend, found = Backend(placement.name, placement.accelerator), torch_devices(placement)
        require_claim(backend, name)
        require_before_set_up(backend, found[0].type, name)
        return cls(backend, found, name, cluster)

    def set_up(self, device: torch.device) -> tuple[Device, contextlib.ExitStack]:
        """Select this process's device, before anything is placed or a process group is made.

        Closing the stack tears the backend down. At the latest, that happens at exit.
        """
        with contextlib.ExitStack() as on_failure:
            own = on_failure.enter_context(set_up(self.backend.hooks, device))
            require_on_device(self.backend, device, self.precision)
            cleanups = on_failure.pop_all()
        atexit.register(cleanups.close)
        cleanups.callback(atexit.unregister, cleanups.close)
        return own, cleanups

    def mark_step(self) -> None:
        if self.backend.hooks.mark_step:
            self.backend.hooks.mark_step()

    def distributed_backend(self) -> str:
        return distributed_backend(self.backend.hooks, self.devices[0])


#: The release that each bridge is tested with. Another is taken if it has what the bridge needs.
TESTED = {"accelerate": "1.16", "deepspeed": "0.20", "lightning": "2.6", "transformers": "5.27"}


def unsupported(package: str, problem: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{package} {importlib.metadata.version(package)} does not work with torchbay: {problem}. "
        f"Install '{package}=={TESTED[package]}.*', which is tested."
    )


@contextlib.contextmanager
def importing(package: str) -> Iterator[None]:
    """Around a bridge's imports, so that a missing framework or name gets a remedy."""
    if not is_installed(package):
        raise ModuleNotFoundError(
            f"This module needs the package {package!r}. Install torchbay's {package!r} extra.",
            name=package,
        )
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise unsupported(package, str(error)) from error
