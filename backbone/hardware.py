"""Where and how this process computes, and its place among the processes of `torchrun`."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from backbone.options import RunOptions
from cache.devices import choose_device, has_fast_bfloat16
from cache.errors import HeadlabError
from cache.progress import say

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    compile: str = "auto"
    rank: int = 0
    processes: int = 1

    @classmethod
    def alone(cls, run: RunOptions) -> "Hardware":
        device = choose_device(run.device)
        return cls(device, _precision(run, device), run.compile)

    @classmethod
    def shared(cls, run: RunOptions) -> "Hardware":
        """As `alone`, but under `torchrun` one of its processes, each with a GPU of its own."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
            return cls.alone(run)
        device = choose_device(run.device)
        if device.type == "cuda":
            device = choose_device(f"cuda:{(device.index or 0) + int(os.environ['LOCAL_RANK'])}")
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=timedelta(hours=6))
            atexit.register(distributed.destroy_process_group)
        place = distributed.get_rank(), distributed.get_world_size()
        return cls(device, _precision(run, device), run.compile, *place)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def leads(self) -> bool:
        """Whether this is the process that owns the output and speaks to the user."""
        return self.rank == 0

    def compiles(self, long_run: bool) -> bool:
        return self.compile == "on" or (self.compile == "auto" and self.on_gpu and long_run)

    def compiled(self, function: Callable[..., T], **settings: Any) -> Callable[..., T]:
        """`torch.compile`, which needs a C compiler and Triton. Without them `auto` goes on."""
        from torch._dynamo.exc import TorchDynamoException

        current = torch.compile(function, **settings)

        def call(*arguments: Any) -> T:
            nonlocal current
            try:
                return current(*arguments)
            except TorchDynamoException as error:
                cause = f"torch.compile failed here ({str(error).strip().partition(chr(10))[0]})."
                if self.compile == "on":
                    raise HeadlabError(f"{cause} Give --compile off.") from None
                self.say(f"{cause} Going on without it.")
                current = function
                return function(*arguments)

        return call

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "float32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Make this GPU the current one, let cuDNN time its kernels, and keep float32 whole."""
        if not self.on_gpu:
            yield
            return
        tuning = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
        try:
            with torch.cuda.device(self.device), tuning:
                yield
        except torch.OutOfMemoryError:
            raise HeadlabError(
                f"The GPU {self.device} ran out of memory. Free it, or lower --batch-size or "
                "--image-size."
            ) from None

    @contextmanager
    def seeded(self, *key: int) -> Iterator[None]:
        """Draw from `key` inside the block, and leave the caller's generators as they were."""
        with torch.random.fork_rng([self.device] if self.on_gpu else [], device_type="cuda"):
            self.reseed(*key)
            yield

    def reseed(self, *key: int) -> None:
        seed = int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0] >> np.uint64(1))
        torch.default_generator.manual_seed(seed)
        if self.on_gpu:
            torch.cuda.manual_seed(seed)

    def upload(self, array: np.ndarray) -> Tensor:
        """An array on the device, without waiting for the work that is queued there."""
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        return (tensor.pin_memory() if self.on_gpu else tensor).to(
            self.device, non_blocking=self.on_gpu
        )

    def say(self, message: str) -> None:
        if self.leads:
            say(message)

    def from_leader(self, value: T) -> T:
        """The leader's value, in every process. Each waits here for the leader."""
        box = [value]
        if self.processes > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def by_leader(self, work: Callable[[], T]) -> T:
        """What `work` returns in the leader. If it refuses, every process stops with its cause."""
        if self.processes == 1:
            return work()
        try:
            outcome: Any = work() if self.leads else None
        except (HeadlabError, OSError) as error:
            outcome = HeadlabError(str(error))
        if isinstance(outcome := self.from_leader(outcome), HeadlabError):
            raise outcome
        return outcome

    def require_alike(self, fingerprint: str) -> None:
        """Processes that differ would average, or write to one store, unrelated numbers."""
        if self.processes > 1:
            found = [""] * self.processes
            distributed.all_gather_object(found, fingerprint)
            if len(set(found)) > 1:
                raise HeadlabError(
                    "The processes differ in their weights, images or precision. Call "
                    "torch.manual_seed before making a module of your own, or give --precision."
                )

    def wait_for_all(self) -> None:
        if self.processes > 1:
            distributed.barrier()

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one exchange."""
        if self.processes > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) / self.processes
            distributed.all_reduce(flat)
            means = flat.split([tensor.numel() for tensor in tensors])
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean.view(tensor.shape))


def _precision(run: RunOptions, device: torch.device) -> str:
    if run.precision != "auto":
        return run.precision
    if has_fast_bfloat16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" else "float32"
