"""Whether an operator runs in the device's own kernels, or through its catch-all fallback."""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchbay.testing.comparison.dispatch import (
    EXPLICIT,
    IMPLICIT,
    STRUCTURED,
    Operator,
    device_of,
    has_fallback,
    has_own_kernel,
    has_values,
    is_composite,
    map_arguments,
    run_composite,
    tensor_class,
    written,
)


def falls_back(
    operator: Operator, device: torch.device, args: Sequence[object], kwargs: Mapping[str, object]
) -> bool | None:
    """``None`` where torch's dispatcher cannot tell. It changes no argument."""
    if tensor_class(device) is not torch.Tensor:
        return None  # The subclass does the work, out of the dispatcher's sight.
    if has_own_kernel(operator, device):
        return False
    kinds = [
        each for each in (STRUCTURED, EXPLICIT, IMPLICIT) if is_composite(each, operator, device)
    ]
    if not kinds:
        return has_fallback(device) or None
    if not has_fallback(device):
        return False
    parts = _Parts()  # type: ignore[no-untyped-call]  # torch's modes have no annotations.
    with contextlib.suppress(RuntimeError, TypeError):  # The real call reports errors.
        spares = {id(each): each.clone() for each in written(operator, args, kwargs)}
        args, kwargs = map_arguments(lambda each: spares.get(id(each), each), args, kwargs)
        with parts:
            run_composite(kinds[0], operator, args, kwargs)
        return parts.has_fallen_back
    return parts.has_fallen_back or None


# torch's dispatch modes have no annotations, hence the ignores.
class _Parts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Looks at the operators that a composite one is built from."""

    has_fallen_back = False

    def __torch_dispatch__(
        self,
        operator: Operator,
        types: Sequence[type[torch.Tensor]],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if (device := device_of(args, kwargs)) and has_values(operator):
            self.has_fallen_back |= bool(falls_back(operator, device, args, kwargs))
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        for target in written(operator, args, kwargs):
            return target
        raise RuntimeError("A draw would change the caller's random numbers.")
