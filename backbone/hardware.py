"""Where and how this process computes: device, precision, compilation and random numbers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.backends import cudnn

from backbone.options import RunOptions
from backbone.processes import Processes, join_processes
from cache.devices import choose_device, has_fast_bfloat16
from cache.errors import HeadlabError
from cache.progress import say

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    compile: str = "auto"
    processes: Processes = Processes()

    @classmethod
    def alone(cls, run: RunOptions) -> "Hardware":
        device = choose_device(run.device)
        return cls(device, _precision(run, device), run.compile)

    @classmethod
    def shared(cls, run: RunOptions) -> "Hardware":
        """As `alone`, but under `torchrun` one of its processes, each with a GPU of its own."""
        device, processes = join_processes(choose_device(run.device))
        return cls(device, _precision(run, device), run.compile, processes)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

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
                say(f"{cause} Going on without it.")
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
        repeatable = cudnn.deterministic  # if the caller asked for that
        tuning = cudnn.flags(
            enabled=True, benchmark=not repeatable, deterministic=repeatable, allow_tf32=False
        )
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
            with torch.cuda.device(self.device):
                torch.cuda.manual_seed(seed)

    def upload(self, array: np.ndarray) -> Tensor:
        """An array on the device, without waiting for the work that is queued there."""
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        staged = tensor.pin_memory() if self.on_gpu else tensor
        return staged.to(self.device, non_blocking=self.on_gpu)


def _precision(run: RunOptions, device: torch.device) -> str:
    if run.precision != "auto":
        return run.precision
    if has_fast_bfloat16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" else "float32"
