"""Traits of real young backends. Name them in SIM_TRAITS, joined by commas, before the import.

New processes inherit the variable. Mistakes in kernels are in `bugs`.
"""

import os

TRAITS = {
    "no_storage": "Its tensors are opaque: they show no storage and no data pointer",
    "subclass": "Its tensors are a wrapper subclass, which runs the kernels",
    "mode": "Its tensors are a wrapper subclass, and a dispatch mode runs the kernels",
    "bare_module": "Its module lacks is_available, device_count and current_device",
    "no_fork_probe": "Its module lacks _is_in_bad_fork, so torch.manual_seed passes it over",
    "bare_rng_state": "get_rng_state and set_rng_state take no device",
    "no_rng_state": "Its random state can be seeded, but neither saved nor restored",
    "bound_seeder": "manual_seed_all is a method of a generator that is a module's variable",
    "class_constants": "Its SDK has a class that holds one of its own instances",
    "allocator_stats": "Only torch.accelerator has its memory figures",
    "late_refusal": "It refuses complex numbers, but only when they are read back",
    "partial_autocast": "Its autocast lowers mm and nothing else",
    "composite_layer_norm": "It leaves layer norm to torch's composite",
    "flat_statistics": "Its layer norm saves flat vectors, and the deviation, not its inverse",
    "no_lstm_cell": "It lacks the fused LSTM cell",
    "no_process_group": "It has no distributed backend",
}
ACTIVE = set(filter(None, os.environ.get("SIM_TRAITS", "").split(",")))
if unknown := ACTIVE - TRAITS.keys():
    raise ValueError(f"SIM_TRAITS names {sorted(unknown)}. Choose from {', '.join(TRAITS)}.")
