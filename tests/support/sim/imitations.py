"""What the traits change in the device's module, its kernels and its distributed backend."""

import torch

from torchbay.sim import autocast, module
from torchbay.sim.fallback import run_on_host
from torchbay.sim.libraries import implement, withdraw

from .traits import ACTIVE

aten = torch.ops.aten

#: What each trait takes from the device's module.
_LACKING = {
    "bare_module": ["is_available", "device_count", "current_device"],
    "no_fork_probe": ["_is_in_bad_fork"],
    "no_rng_state": ["get_rng_state", "set_rng_state"],
}
#: The operators whose kernels each trait takes away.
_WITHDRAWN = {
    "partial_autocast": [autocast._operator(x) for x in autocast._LOW_PRECISION_OPS if x != "mm"],
    "composite_layer_norm": [aten.native_layer_norm.default],
    "flat_statistics": [aten.native_layer_norm.default],
    "no_lstm_cell": [aten._thnn_fused_lstm_cell.default],
}


class Architecture:
    def __init__(self, generation: int) -> None:
        self.generation = generation


def _flat_layer_norm(*args):
    result, mean, inverse = run_on_host(aten.native_layer_norm.default, *args)
    return result, mean.flatten(), inverse.flatten().reciprocal()


def _flat_layer_norm_backward(gradient, batch, shape, mean, deviation, *rest):
    op = aten.native_layer_norm_backward.default
    return run_on_host(op, gradient, batch, shape, mean, deviation.reciprocal(), *rest)


def register() -> None:
    global generator
    for name in [each for each in vars(module) if "memory_" in each]:
        delattr(module, name)
    torch._C._accelerator_isAllocatorInitialized = lambda: "allocator_stats" in ACTIVE
    for trait in ACTIVE:
        for name in _LACKING.get(trait, ()):
            delattr(module, name)
        for op in _WITHDRAWN.get(trait, ()):
            withdraw(op)
    if "flat_statistics" in ACTIVE:
        implement(aten.native_layer_norm.default, _flat_layer_norm)
        implement(aten.native_layer_norm_backward.default, _flat_layer_norm_backward)
    if "bare_rng_state" in ACTIVE:
        module.get_rng_state = lambda: module._generator(None).get_state()
        module.set_rng_state = lambda state: module._generator(None).set_state(state)
    if "bound_seeder" in ACTIVE:
        generator = module.generator = module._generators[1] = module._generators[0]
        module.manual_seed_all = generator.manual_seed
    if "class_constants" in ACTIVE:
        Architecture.NEWEST = Architecture(2)
        module.Architecture = Architecture
    if "allocator_stats" in ACTIVE:  # This is how torch.accelerator asks a C++ allocator.
        torch._C._accelerator_getDeviceStats = lambda index: {
            "allocated_bytes": {"all": {"current": 1024, "peak": 2048}},
            "reserved_bytes": {"all": {"current": 4096, "peak": 4096}},
        }
    if "no_process_group" in ACTIVE:
        del torch.distributed.Backend.default_device_backend_map["sim"]
