"""The training runtime: the device, its precision and the `torchrun` process group."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed

from plateful.system import memory

T = TypeVar("T")

_COLLECTIVE_TIMEOUT = timedelta(hours=12)
"""Long, because other processes wait while one loads the dataset and runs the teacher on it."""


@dataclass(frozen=True)
class Runtime:
    """The device, the autocast precision and the distributed rank of this process."""

    device: torch.device
    precision: torch.dtype
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def gpu_bytes(self) -> int:
        """The GPU's total memory, or 0 on a CPU."""
        is_gpu = self.device.type == "cuda"
        return torch.cuda.get_device_properties(self.device).total_memory if is_gpu else 0

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context, which is disabled for float32."""
        is_mixed = self.precision != torch.float32
        precision = self.precision if is_mixed else None
        # A CUDA graph cannot be captured with the cache of cast weights.
        return torch.autocast(self.device.type, precision, is_mixed, cache_enabled=False)

    def average_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each of `tensors` by its mean over all ranks."""
        if self.world_size > 1:
            total = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(total)
            means = total.div_(self.world_size).split([tensor.numel() for tensor in tensors])
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean.view_as(tensor))

    @contextmanager
    def run_local_main_first(self) -> Iterator[None]:
        """Run the block on local rank 0 first, so that the other ranks reuse its files."""
        is_local_main = os.environ.get("LOCAL_RANK", "0") == "0"
        if self.world_size > 1 and not is_local_main:
            distributed.barrier()
        yield
        if self.world_size > 1 and is_local_main:
            distributed.barrier()

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]


@contextmanager
def open_runtime() -> Iterator[Runtime]:
    """Yield the fastest available runtime; under `torchrun`, join the process group until exit."""
    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
        torch.backends.cudnn.benchmark = True
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        precision = torch.bfloat16 if has_bf16 else torch.float16
    else:
        device = torch.device("cpu")
        memory.retain_freed_memory()  # Page faults on fresh allocations took 40% of a step.
        precision = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Runtime(device, precision)
        return
    distributed.init_process_group("nccl" if has_gpu else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield Runtime(device, precision, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
