from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

__version__: str

class DeepSpeedEngine:
    def destroy(self) -> None: ...

def initialize(
    *,
    model: nn.Module,
    optimizer: Optimizer,
    config: Mapping[str, object],
    dist_init_required: bool,
) -> tuple[DeepSpeedEngine, object, object, object]: ...
