"""Each framework's script runs once on one process and once on two, for all of its tests."""

import pytest

from tests.support.processes import call, torchrun


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """By number of processes, each rank's result of `job` in the module that `JOB` names."""
    target, runs = f"{request.module.JOB}:job", {}
    for size in (1, 2):
        folder = tmp_path_factory.mktemp("job")
        if size == 1:
            runs[size] = [call(target, folder, OMP_NUM_THREADS="1")]
        else:
            runs[size] = torchrun(target, folder, nodes=1, per_node=size)
        for rank, result in enumerate(runs[size]):
            result["teardowns"] = len((folder / f"teardown-{rank}").read_text().split())
    return runs


@pytest.fixture(params=[(1, 0, "sim:1"), (2, 0, "sim:0"), (2, 1, "sim:1")], ids=str)
def process(runs, request):
    size, rank, device = request.param
    return runs[size][rank] | {"size": size, "rank": rank, "device": device}
