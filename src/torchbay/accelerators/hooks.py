"""A backend's optional hooks, found once so that nothing probes for them later."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from torchbay.protocols import Accelerator

if TYPE_CHECKING:
    import torch


@attrs.frozen(kw_only=True)
class Hooks:
    """Each field is the bound hook of that name in `torchbay.protocols`, or ``None``."""

    setup_environment: Callable[[torch.device], None] | None
    #: Any: it takes the Trainer, which lies in a later layer.
    setup: Callable[[Any], None] | None
    teardown: Callable[[], None] | None
    get_device_stats: Callable[[torch.device], Mapping[str, float]] | None
    synchronize: Callable[[torch.device], None] | None
    mark_step: Callable[[], None] | None
    distributed_backend: Callable[[], str] | None
    auto_priority: Callable[[], int | None] | None
    unavailable_reason: Callable[[], str | None] | None
    supported_precisions: Callable[[], Collection[str]] | None
    supported_strategies: Callable[[], Sequence[str]] | None
    manual_seed: Callable[[int, torch.device], None] | None
    get_rng_state: Callable[[torch.device], torch.Tensor] | None
    set_rng_state: Callable[[torch.Tensor, torch.device], None] | None
    pinned_transfers: Callable[[], bool] | None

    @classmethod
    def of(cls, accelerator: Accelerator) -> Hooks:
        bound = {name: getattr(accelerator, name, None) for name in attrs.fields_dict(cls)}
        if bound["setup_environment"] is None:
            bound["setup_environment"] = getattr(accelerator, "setup_device", None)
        return cls(**bound)

    def stats(self, device: torch.device) -> dict[str, float]:
        """The device's stats; empty if it has none."""
        try:
            return dict(self.get_device_stats(device)) if self.get_device_stats else {}
        except NotImplementedError:
            return {}
