"""Keeping a model's parameters through ``Module.to``, which frameworks call for themselves.

Where torch cannot change a parameter's device in place, it makes a new parameter. Then tied
weights are no longer tied, and an optimizer that was built earlier trains nothing.
"""

import functools

import torch

from torchbay.core.messages import warn


def keep_parameters_on(device: torch.device) -> None:
    """Let torch move parameters to `device` in place, or warn that it cannot."""
    # torch has no public way to ask any of this.
    on_host, on_device = torch.zeros(1, device="cpu"), torch.zeros(1, device=device)
    if torch._has_compatible_shallow_copy_type(on_host, on_device):  # noqa: SLF001
        return
    # A lazy device keeps its values in the tensor object, which a shallow copy would lose.
    has_memory = torch._C._has_storage(on_device) and on_device.data_ptr() != 0  # noqa: SLF001
    if device.type == torch._C._get_privateuse1_backend_name() and has_memory:  # noqa: SLF001
        _allow_shallow_copies(device.type)
        return
    warn(
        f"Moving a model to {device} replaces its parameters. Move it yourself, tie its tied "
        "weights again, and only then build its optimizer."
    )


@functools.cache  # The registration lasts only as long as the library does.
def _allow_shallow_copies(kind: str) -> torch.library.Library:
    def is_compatible(tensor: torch.Tensor, other: torch.Tensor) -> bool:
        return all(
            each.layout is torch.strided and each.device.type in ("cpu", kind)
            for each in (tensor, other)
        )

    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl("_has_compatible_shallow_copy_type", is_compatible, "PrivateUse1")  # type: ignore[no-untyped-call]
    return library
