"""From what the caller names to something that a child process can build."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from torchbay.accelerators.vendor import provider_of, vendor_kind
from torchbay.core.registry import Registry
from torchbay.core.spec import Spec, shown_params
from torchbay.errors import TorchbayError
from torchbay.protocols import Accelerator
from torchbay.selection.backend import Backend
from torchbay.selection.choice import best_backend, look_up

Given: TypeAlias = str | Spec[Accelerator] | Accelerator


@attrs.frozen
class Target:
    name: str
    build: Callable[[], Backend]
    registry: Registry[Accelerator]
    #: The modules that a new process has to import first.
    imports: tuple[str, ...]
    #: The lines of a script that end with the backend in ``backend``.
    source: tuple[str, ...]

    @classmethod
    def of(
        cls, given: Given, registry: Registry[Accelerator], modules: Sequence[str] = ()
    ) -> "Target":
        build: Callable[[], Backend]
        if isinstance(given, str):
            name, build, source = given, _builder(given, registry), [f"backend = {given!r}"]
        elif isinstance(given, Spec):
            name = getattr(given.factory, "__name__", type(given.factory).__name__)
            build, source = functools.partial(Backend.of_spec, given), _source_of(given)
        else:
            name = type(given).__name__
            build, source = (
                functools.partial(Backend, name, given),
                [f"backend = ...  # The {name}."],
            )
        # After the backend's import, which may be what adds its device to torch.
        provider = provider_of(kind) if (kind := vendor_kind()) else None
        imports = tuple(dict.fromkeys([*modules, *filter(None, [provider])]))
        return cls(
            name, build, registry, imports, (*(f"import {each}" for each in imports), *source)
        )

    def script(self, expression: str) -> str:
        """A program that prints an expression of ``worker``."""
        return "\n".join(
            [
                "import torch, torchbay",
                "from torchbay.testing.samples import Sample",
                *self.source,
                "engine = torchbay.Engine(accelerator=backend, devices=1)",
                f"engine.spawn(lambda worker: print({expression}))",
            ]
        )

    def script_for(self, check: str, tolerance: float, *, full: bool) -> str:
        """A program that runs one check."""
        options = f"only={check!r}, tolerance={tolerance:g}{', full=True' * full}"
        call = f"print(torchbay.testing.check_accelerator(backend, {options}))"
        return "\n".join(["import torchbay.testing", *self.source, call])


def _builder(name: str, registry: Registry[Accelerator]) -> Callable[[], Backend]:
    is_auto = name.strip().lower() == "auto"
    name, names = look_up(best_backend(registry).name if is_auto else name, registry)
    names = names.copy()
    entry = names[name]
    with contextlib.suppress(TorchbayError):  # The protocol check meets it again, and reports it.
        _ = entry.spec
    # The child needs no other entry, and one of them might not pickle.
    for other in names.keys() - {entry.name}:
        names.remove(other)
    return functools.partial(Backend.build, entry.name, names)


def _source_of(spec: Spec[Accelerator]) -> list[str]:
    module, name = (getattr(spec.factory, each, "") for each in ("__module__", "__qualname__"))
    if module == "__main__" or not hasattr(sys.modules.get(module), name):
        return ["backend = ...  # The Spec."]
    params = "".join(f", {key}={text}" for key, text in shown_params(spec).items())
    return [f"from {module} import {name}", f"backend = torchbay.Spec.of({name}{params})"]
