"""``torchbay show``. It imports the backend but does not build it, so it needs no hardware."""

import argparse
import contextlib
import functools
import inspect
import json
import sys
from collections.abc import Callable
from inspect import Parameter

import attrs

from torchbay.accelerators import registry as default_registry
from torchbay.accelerators.vendor import VendorDevice
from torchbay.cli.params import with_params
from torchbay.cli.tables import print_table
from torchbay.core.contract import Contract
from torchbay.core.messages import qualified_name
from torchbay.core.signatures import REQUIRED, InitParam, Parameters, without_type_arguments
from torchbay.core.spec import Spec
from torchbay.protocols import Accelerator
from torchbay.selection.choice import look_up

_DISTRIBUTED = {
    "host": "host, which stages collectives through the CPU, as torch has none for the device",
    None: "the one that the backend names, or torch's default for its device, or else host",
}


@attrs.frozen
class ParamRow:
    """An init param. Its type and values are Python source, or ``None`` where there is none.

    The value of a secret is ``<hidden>``.
    """

    name: str
    type: str | None
    default: str | None
    #: What the registration or ``--param`` gives.
    value: str | None
    #: Whether a value has still to be given.
    required: bool


@attrs.frozen
class Details:
    name: str
    description: str
    origin: str
    factory: str
    init_params: list[ParamRow]
    #: ``None`` for a function, whose hooks only its product would show.
    hooks: list[str] | None
    #: ``None`` where only a built backend could tell.
    distributed_backend: str | None


def run(options: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # A chatty SDK must not spoil the JSON.
        details = _details(options.name, options.params)
    if options.json:
        print(json.dumps(attrs.asdict(details), indent=2))
        return 0
    hooks = "unknown until it is built" if details.hooks is None else ", ".join(details.hooks)
    print(f"name:        {details.name}")
    print(f"description: {details.description or 'none'}")
    print(f"origin:      {details.origin}")
    print(f"factory:     {details.factory}")
    print(f"hooks:       {hooks or 'none'}")
    print(
        f"distributed: {_DISTRIBUTED.get(details.distributed_backend, details.distributed_backend)}"
    )
    if not details.init_params:
        print("init params: none")
        return 0
    print()
    print_table(
        ["init param", "type", "default", "value"],
        [
            [each.name, each.type or "", each.default or "", each.value or ""]
            for each in details.init_params
        ],
    )
    return 0


def _details(name: str, params: list[str]) -> Details:
    name, registry = look_up(name, default_registry)
    entry = registry[name]
    chosen = with_params(entry.name, params, registry)
    spec = chosen if isinstance(chosen, Spec) else entry.spec
    factory = _unwrapped(spec.factory)
    hooks = [hook for hook in Contract(Accelerator).hooks() if getattr(factory, hook, None)]
    return Details(
        name=entry.name,
        description=entry.description or _summary(factory),
        origin=entry.origin,
        factory=qualified_name(factory),
        init_params=_rows(spec),
        hooks=hooks if isinstance(factory, type) else None,
        distributed_backend=None
        if "distributed_backend" in hooks or not isinstance(factory, type)
        else _default_backend(entry.name, factory, spec),
    )


def _default_backend(name: str, factory: type, spec: Spec[object]) -> str | None:
    """Unless it is built, only its name or its `kind` tells a backend's kind of device."""
    import torch  # Here, because the other commands do without it.

    from torchbay.accelerators.device_modules import device_module
    from torchbay.distributed.groups import default_backend

    kind = spec.init_params.get("kind", name) if issubclass(factory, VendorDevice) else name
    is_known = isinstance(kind, str) and device_module(kind) and torch.distributed.is_available()
    return default_backend(str(kind)) if is_known else None


def _unwrapped(factory: Callable[..., object]) -> Callable[..., object]:
    return without_type_arguments(
        factory.func if isinstance(factory, functools.partial) else factory
    )


def _summary(factory: Callable[..., object]) -> str:
    """The first line of its own docstring. That of a base class would describe something else."""
    text = inspect.cleandoc(factory.__doc__ or "")
    is_generated = text.startswith(f"{getattr(factory, '__name__', '')}(")  # As by dataclasses.
    return "" if is_generated else text.partition("\n")[0].strip()


def _rows(spec: Spec[object]) -> list[ParamRow]:
    parameters, given = Parameters.of(spec.factory), spec.init_params
    annotation = parameters.others.annotation if parameters.others else Parameter.empty
    extras = [
        InitParam((name,), REQUIRED, annotation) for name in given if name not in parameters.by_name
    ]
    rows = []
    for each in (*parameters.named, *extras):
        values = [given[name] for name in each.names if name in given]
        rows.append(
            ParamRow(
                name=each.name,
                type=_type_text(each.annotation),
                default=None
                if each.default is REQUIRED
                else parameters.show(each.name, each.default),
                value=parameters.show(each.name, values[0]) if values else None,
                required=any(value is REQUIRED for value in values),
            )
        )
    return rows


def _type_text(annotation: object) -> str | None:
    if annotation is Parameter.empty:
        return None
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
