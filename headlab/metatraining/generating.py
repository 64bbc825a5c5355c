"""Learned heads that write a linear classifier from the class means alone."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cache.devices import choose_device
from cache.draws.sampler import Shape
from headlab.contract.head import LinearHead
from headlab.episodes.batch import Batch
from headlab.metatraining.head import LearnedHead
from headlab.metatraining.layers import classify
from headlab.metatraining.tasks import Tasks

MEANS_AT_ONCE = 1280


class GeneratingHead(LinearHead, LearnedHead):
    """Its network's `classifier` maps means [B, ways, d] to W [B, ways, d] and b [B, ways]."""

    def logits(self, network: Any, tasks: Tasks) -> Tensor:
        return classify(tasks.query, *network.classifier(tasks.means))

    @cached_property
    def runner(self) -> Any:
        """Scoring changes nothing in our networks, so the CPU needs no copy of a large one."""
        return self.network if choose_device(self.setting.device).type == "cpu" else super().runner

    def weights(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        with torch.no_grad():
            weights, biases = self.runner.classifier(*self.upload(batch.means[0][..., : batch.dim]))
        return weights.cpu().numpy(), biases.cpu().numpy()

    def block_size(self, shape: Shape, dim: int) -> int:
        return MEANS_AT_ONCE // shape.max_ways
