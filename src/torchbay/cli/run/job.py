"""What ``torchbay run`` was asked to do."""

from __future__ import annotations

import argparse
from pathlib import Path

import attrs
import torch

from torchbay.accelerators import registry
from torchbay.cli.params import with_params
from torchbay.core.messages import short_repr
from torchbay.core.options import positive_number, whole_number
from torchbay.core.spec import Spec
from torchbay.engine.plan import torch_devices
from torchbay.errors import MisconfigurationException
from torchbay.launch.clusters import detect_cluster
from torchbay.launch.joining import own_device, place_in
from torchbay.protocols import Accelerator
from torchbay.selection.placement import Placement


@attrs.frozen(kw_only=True)
class Job:
    name: str
    params: list[str]
    modules: list[str]
    devices: str | None
    #: ``None`` unless it is to be compared with the CPU.
    tolerance: float | None
    steps: int | None
    #: A file, or a module's name.
    script: str
    is_module: bool
    arguments: list[str]

    @classmethod
    def of(cls, options: argparse.Namespace) -> Job:
        script, *arguments = options.script[options.script[0] == "--" :]
        if not (options.is_module or Path(script).exists()):
            raise MisconfigurationException(
                f"There is no script {short_repr(script)}. Give a file's path, or -m and a "
                "module's name, after torchbay's own options."
            )
        tolerance = positive_number("--tolerance", options.tolerance)
        return cls(
            name=options.name,
            params=options.params,
            modules=options.modules,
            devices=options.devices,
            tolerance=tolerance if options.compare else None,
            steps=None if options.steps is None else whole_number("--steps", options.steps),
            script=script,
            is_module=options.is_module,
            arguments=arguments,
        )

    @property
    def accelerator(self) -> str | Spec[Accelerator]:
        return with_params(self.name, self.params, registry)

    @property
    def request(self) -> str:
        """The devices. Under another launcher, they are by default one for each process."""
        if self.devices is not None:
            return self.devices
        return "auto" if detect_cluster() else "1"

    def place(self) -> tuple[Placement, torch.device | None]:
        """The placement, and this process's device unless copies have to be started."""
        cluster = detect_cluster()
        placement = place_in(cluster, self.accelerator, self.request, registry)
        devices = torch_devices(placement)
        if self.tolerance and devices[0].type == "cpu":
            raise MisconfigurationException(
                f"--compare needs a device other than the CPU, but {short_repr(self.name)} runs on "
                "the CPU. Choose another backend, or leave --compare out."
            )
        if cluster:
            return placement, own_device(devices, cluster.local_rank or 0)
        return placement, devices[0] if len(devices) == 1 else None
