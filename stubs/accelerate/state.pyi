import torch
from accelerate.utils import DistributedType

class PartialState:
    _shared_state: dict[str, object]
    device: torch.device
    distributed_type: DistributedType
    num_processes: int
    process_index: int
    def __init__(self, cpu: bool = ..., **kwargs: object) -> None: ...
