import enum

class DistributedType(str, enum.Enum):
    DEEPSPEED = "DEEPSPEED"
    MULTI_CPU = "MULTI_CPU"
    XLA = "XLA"

def get_distributed_backend(device_type: str | None) -> str | None: ...
def is_torch_xla_available(check_is_tpu: bool = ..., check_is_gpu: bool = ...) -> bool: ...
def parse_flag_from_env(key: str, default: bool = ...) -> bool: ...
