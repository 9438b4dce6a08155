"""Every transfer goes through `copy`, where it can be counted, or be given a bug."""

from functools import partial

import torch

from torchbay.sim import kernels
from torchbay.sim.fallback import run_on_host
from torchbay.sim.libraries import implement, withdraw

from .traits import ACTIVE

aten = torch.ops.aten
_reads = 0


def reads() -> int:
    """Return how often this process has read device values back to the host."""
    return _reads


def _counted(kernel, *args):
    global _reads
    _reads += 1
    return kernel(*args)


def copy(target, source, non_blocking=False):
    if not target.is_cpu:
        return kernels.copy(target, source)
    if "late_refusal" in ACTIVE and source.is_complex():
        raise RuntimeError(f"sim has no {source.dtype}")
    return _counted(kernels.copy, target, source)


def _to_copy(tensor, **options):
    composite = torch.DispatchKey.CompositeExplicitAutograd
    return aten._to_copy.default._op_dk(composite, tensor, **options | {"non_blocking": False})


def register() -> None:
    table = {aten.copy_.default: copy, aten._to_copy.default: _to_copy}
    # These hand a value to Python, which makes a real device wait for its queue.
    for op in (aten._local_scalar_dense.default, aten.equal.default):
        table[op] = partial(_counted, run_on_host, op)
    for op, kernel in table.items():
        withdraw(op)
        implement(op, kernel)
