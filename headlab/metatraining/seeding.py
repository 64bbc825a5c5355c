"""Random numbers for training that follow from a seed, and leave the caller's as they were."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_one_at_a_time = threading.RLock()  # all threads share torch's generator


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    gpus = [device] if device.type == "cuda" else []
    with _one_at_a_time, torch.random.fork_rng(gpus, device_type="cuda"):
        reseed(device, *key)
        yield


def reseed(device: torch.device, *key: int) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
