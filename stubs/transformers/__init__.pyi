from typing import Any

import torch

class TrainingArguments:
    seed: int
    def __init__(self, output_dir: str | None = ..., **kwargs: object) -> None: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def n_gpu(self) -> int: ...
    @property
    def world_size(self) -> int: ...

class TrainerState:
    global_step: int
    # Any: whatever each callback has put into trainer_state.json.
    stateful_callbacks: dict[str, Any]

class TrainerControl:
    should_save: bool

class TrainerCallback: ...
