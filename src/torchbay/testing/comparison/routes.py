"""Whether an operator runs in the device's own kernels, or through its catch-all fallback."""

import contextlib
from collections.abc import Mapping, Sequence

import torch

from torchbay.testing.comparison.dispatch import (
    EXPLICIT,
    IMPLICIT,
    STRUCTURED,
    DeviceMode,
    Operator,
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
    parts = _Parts()
    with contextlib.suppress(RuntimeError, TypeError):  # The real call reports errors.
        spares = {id(each): each.clone() for each in written(operator, args, kwargs)}
        args, kwargs = map_arguments(lambda each: spares.get(id(each), each), args, kwargs)
        with parts:
            run_composite(kinds[0], operator, args, kwargs)
        return parts.has_fallen_back
    return parts.has_fallen_back or None


class _Parts(DeviceMode):  # type: ignore[no-untyped-call]  # as for its base
    """Looks at the operators that a composite one is built from."""

    has_fallen_back = False

    def on_device(
        self,
        operator: Operator,
        device: torch.device,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        if has_values(operator):
            self.has_fallen_back |= bool(falls_back(operator, device, args, kwargs))
        return self.on_host(operator, args, kwargs)

    def on_host(
        self, operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Run the call, on the host or not, unless it would draw random numbers."""
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        for target in written(operator, args, kwargs):
            return target
        raise RuntimeError("A draw would change the caller's random numbers.")
