"""This process's place among those of `torchrun`, and how they keep in step."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from cache.devices import choose_device
from cache.errors import HeadlabError

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that owns the output."""
        return self.rank == 0

    @property
    def share(self) -> slice:
        """This process's part of a list that all of them have."""
        return slice(self.rank, None, self.count)

    def by_leader(self, work: Callable[[], T]) -> T:
        """What `work` returns in the leader. If it refuses, every process stops with its cause."""
        if self.count == 1:
            return work()
        try:
            outcome: list[Any] = [work() if self.leads else None]
        except (HeadlabError, OSError) as error:
            outcome = [HeadlabError(str(error))]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], HeadlabError):
            raise outcome[0]
        return outcome[0]

    def require_alike(self, fingerprint: str) -> None:
        """Processes that differ would average, or write to one store, unrelated numbers."""
        if self.count > 1:
            found = [""] * self.count
            distributed.all_gather_object(found, fingerprint)
            if len(set(found)) > 1:
                raise HeadlabError(
                    "The processes differ in their weights, images or precision. Call "
                    "torch.manual_seed before making a module of your own, or give --precision."
                )

    def wait_for_all(self) -> None:
        if self.count > 1:
            distributed.barrier()

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one exchange."""
        if self.count > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) / self.count
            distributed.all_reduce(flat)
            means = flat.split([tensor.numel() for tensor in tensors])
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean.view(tensor.shape))


def join_processes(device: torch.device) -> tuple[torch.device, Processes]:
    """Under `torchrun`, meet the others and take a GPU of one's own, counting from `device`."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        return device, Processes()
    if on_gpu := device.type == "cuda":
        device = choose_device(f"cuda:{(device.index or 0) + int(os.environ['LOCAL_RANK'])}")
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        backend, bound_to = ("nccl", device) if on_gpu else ("gloo", None)
        distributed.init_process_group(backend, timeout=timedelta(hours=6), device_id=bound_to)
        atexit.register(distributed.destroy_process_group)
    return device, Processes(distributed.get_rank(), distributed.get_world_size())
