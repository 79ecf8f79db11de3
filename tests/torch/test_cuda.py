"""CUDA tensors under NCCL and under gloo. One GPU is enough: the ranks share it."""

from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from redist import Mesh
from redist.torch import redistribute
from tests.torch import test_run
from tests.torch.pool import Pool
from tests.torch.test_dtensor import S0, S1, P, R, assert_like_dtensor, spread, whole_numbers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["nccl", "gloo"])
def gpu_ranks(request):
    with closing(Pool(4, backend=request.param, device="cuda")) as pool:
        yield pool


def test_random_problems(gpu_ranks):
    test_run.assert_right(gpu_ranks, test_run.random_records(150, ranks=4))


def test_movement_keeps_every_bit_of_every_dtype(gpu_ranks):
    test_run.test_movement_keeps_every_bit_of_every_dtype(gpu_ranks, collectives=False)


def test_every_reduction_of_every_dtype(gpu_ranks):
    test_run.assert_matches_simulator(gpu_ranks, test_run.reduction_cases(Mesh({"a": 2, "b": 2}), "a"))


def dtensors_on_the_gpu():
    mesh, whole = init_device_mesh("cuda", (2, 2)), whole_numbers((7, 6), 0).cuda()
    for source, target in [([S0, S1], [S1, S0]), ([S0, S0], [R, R]), ([P, P], [S0, S1]), ([P, S1], [R, S1])]:
        tensor = spread(whole, mesh, source)
        assert redistribute(tensor, mesh, target, check=True).to_local().is_cuda
        if dist.get_backend() == "nccl":  # gloo lacks collectives that DTensor uses on a GPU
            assert_like_dtensor(tensor, target, spread(whole, mesh, target))
    for async_op in (False, True):
        gathered = redistribute(spread(whole, mesh, [S1, S0]), mesh, [R, R], async_op=async_op)
        assert torch.equal(gathered.to_local(), whole)


def test_dtensors(gpu_ranks):
    gpu_ranks.run(dtensors_on_the_gpu)
