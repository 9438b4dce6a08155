"""A user's script. Lightning starts its second process by running it again."""

import os
import pickle
import sys
from pathlib import Path

import psutil
import torch

from tests.integrations.chips import Chip
from tests.integrations.lightning_models import in_fabric, in_trainer


def outcome(run, devices, count, precision, accelerator=None):
    chip = Chip()
    net, seen = run(accelerator or chip, devices, count, precision)
    weights = {name: each.cpu() for name, each in net.state_dict().items()}
    return {"weights": weights, "tied": net.is_tied, "seen": seen, "calls": chip.calls}


if __name__ == "__main__":
    folder, run = Path(sys.argv[1]), {"trainer": in_trainer, "fabric": in_fabric}[sys.argv[2]]
    results = {}
    if "LOCAL_RANK" not in os.environ:
        results = {
            each: outcome(run, [1], 1, each) for each in ("32-true", "bf16-mixed", "16-mixed")
        }
        results["by name"] = outcome(run, 1, 1, "32-true", "sim")
        results["cpu"] = outcome(run, 1, 1, "bf16-mixed", "cpu")
    results["two"] = outcome(run, 2, 2, "bf16-mixed")
    for result in results.values():
        result["calls"] = [tuple(map(str, each)) for each in result["calls"]]
    sockets = psutil.Process().net_connections()
    results["listening"] = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    results["port"] = int(os.environ["MASTER_PORT"])
    torch.distributed.barrier()
    (folder / f"result-{os.environ['LOCAL_RANK']}").write_bytes(pickle.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
