"""Data-parallel training must give the gradients that one process gets from the whole batch.

python test_data_parallel.py                                    two ranks, on this machine
torchrun --standalone --nproc-per-node 2 test_data_parallel.py  torchrun's ranks
"""

import copy

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from devtest import (
    MultiProcessTestCase,
    at_least_x_gpu,
    dtypes,
    instantiate_device_type_tests,
    parametrize,
    run_tests,
)


class TestDataParallel(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def join_group(self):
        """Make the process group, and return this rank's device."""
        if self.device_type == "cuda" and not at_least_x_gpu(self.world_size):
            self.skipTest("needs a GPU for each rank")
        store = dist.FileStore(self.file_name, self.world_size)
        backend = self.distributed_backend()
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.world_size)
        return "cpu" if self.device_type == "cpu" else f"{self.device_type}:{self.local_rank}"

    @dtypes(torch.float32, torch.float64)
    @parametrize("bias", [False, True])
    def test_gradients(self, device, dtype, bias):
        device = self.join_group()
        # Every rank starts from the same seed, and so makes the same model and batch.
        whole = torch.nn.Linear(8, 3, bias=bias, device=device, dtype=dtype)
        batch = torch.randn(self.world_size, 4, 8, device=device, dtype=dtype)
        parallel = DistributedDataParallel(copy.deepcopy(whole))

        whole(batch).square().mean().backward()
        parallel(batch[self.rank]).square().mean().backward()

        self.assertEqual(
            [parameter.grad for parameter in parallel.parameters()],
            [parameter.grad for parameter in whole.parameters()],
        )


instantiate_device_type_tests(TestDataParallel, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
