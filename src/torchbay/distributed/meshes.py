"""Device meshes over process groups of our own."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def mesh_over(groups: Sequence[dist.ProcessGroup], kind: str) -> DeviceMesh:
    """A mesh of all ranks in their order, with one of this rank's groups for each dimension."""
    ranks = torch.arange(dist.get_world_size(), dtype=torch.int32, device="cpu")
    # DTensor's caches take meshes of equal shape and names for one, and would use a stale group.
    names = tuple(f"group_{each.group_name}" for each in groups)
    shaped = ranks.view([each.size() for each in groups])
    own = groups[0] if len(groups) == 1 else list(groups)
    return DeviceMesh.from_group(own, kind, shaped, mesh_dim_names=names)
