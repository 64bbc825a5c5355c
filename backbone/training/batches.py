"""The batch of any step, from the seed and the step alone: resuming needs no generator's state."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbone.augmentation import DRAWS
from backbone.hardware import Hardware
from backbone.training.plans import Plan
from cache.draws.sampler import Pool, Sampler, Shape

ORDER, VIEWS, DROPOUT, WEIGHTS = range(10, 14)  # the streams of a seed


class Batch(NamedTuple):
    pixels: Tensor  # uint8 [n, side, side, 3]
    draws: Tensor  # [n, DRAWS]
    labels: Tensor  # [n], or [episodes, n / episodes]


class Batches:
    """Shuffled epochs or episodes. Under `torchrun` the processes share each batch."""

    def __init__(
        self,
        pixels: np.ndarray,
        labels: np.ndarray,
        plan: Plan,
        episodic: bool,
        seed: int,
        hardware: Hardware,
    ) -> None:
        self.pixels, self.labels = pixels, np.asarray(labels, np.int64)
        self.size, self.seed, self.hardware = plan.batch_size, seed, hardware
        shape = Shape.balanced(plan.ways, plan.shots, plan.queries)
        self.sampler = Sampler(Pool.of(self.labels), shape, seed) if episodic else None
        self.epoch, self.order = -1, np.empty(0, np.int64)
        fits = hardware.on_gpu and pixels.nbytes < torch.cuda.mem_get_info(hardware.device)[0] / 2
        self.resident = torch.from_numpy(pixels).to(hardware.device) if fits else None

    def at(self, step: int) -> Batch:
        upload, share = self.hardware.upload, self.hardware.processes.share
        rows = self.rows(step)
        random = np.random.default_rng([VIEWS, step, self.seed])
        draws = random.random((*rows.shape, DRAWS), np.float32)[share].reshape(-1, DRAWS)
        ours = rows[share].reshape(-1)
        pixels = upload(self.pixels[ours]) if self.resident is None else self.resident[upload(ours)]
        return Batch(pixels, upload(draws), upload(self.labels[rows[share]]))

    def rows(self, step: int) -> np.ndarray:
        """The whole batch's row numbers: [images], or [episodes, images of one]."""
        if self.sampler is not None:
            drawn = self.sampler.draw(step * self.size, (step + 1) * self.size)
            return np.concatenate([drawn.support, drawn.query], axis=1, dtype=np.int64)
        epoch, place = divmod(step, len(self.labels) // self.size)
        if epoch != self.epoch:
            random = np.random.default_rng([ORDER, epoch, self.seed])
            self.epoch, self.order = epoch, random.permutation(len(self.labels))
        return self.order[place * self.size : (place + 1) * self.size]
