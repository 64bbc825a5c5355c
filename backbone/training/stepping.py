"""One optimisation step, which never waits for the device, and the state that it carries on."""

from typing import Any

import torch
from torch import Tensor, nn

from backbone.augmentation import Viewer
from backbone.networks.resnet import DropBlock
from backbone.recipes.base import Recipe
from backbone.training.batches import Batch
from cache.tensors import Tensors, prefixed, under

COMPILING_PAYS_FROM = 5000  # steps


class Stepper:
    """Moves a recipe to its device and trains it, one batch a call."""

    def __init__(self, recipe: Recipe, viewer: Viewer) -> None:
        self.recipe, self.plan, self.hardware = recipe, recipe.plan, recipe.hardware
        device = self.hardware.device
        self.viewer = viewer.to(device)
        recipe.to(device).train()
        recipe.network.to(memory_format=recipe.layout)  # type: ignore[call-overload]
        for layer in recipe.network.modules() if recipe.options.freeze_batch_norm else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        self.dropblocks = [layer for layer in recipe.modules() if isinstance(layer, DropBlock)]
        self.parameters = {name: p for name, p in recipe.named_parameters() if p.requires_grad}
        self.scaler = torch.amp.GradScaler(
            device.type, enabled=self.hardware.precision == "float16"
        )
        self.optimizer = self._optimizer()
        self.compiled = self.hardware.compiles(self.plan.steps >= COMPILING_PAYS_FROM)
        # On a GPU this mode also replays the step as CUDA graphs.
        mode = "reduce-overhead" if self.hardware.on_gpu else None
        self.objective: Any = self.loss
        if self.compiled:
            self.objective = self.hardware.compiled(self.loss, mode=mode, dynamic=False)

    def loss(self, pixels: Tensor, draws: Tensor, labels: Tensor) -> Tensor:
        return self.recipe(self.viewer(pixels, draws), labels)

    def step(self, step: int, batch: Batch, rate: float) -> Tensor:
        """Learn from a batch, and return its loss, averaged over the processes."""
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["relative_rate"]
        for layer in self.dropblocks:
            layer.strength.fill_(self.plan.dropblock_strength(step))
        if self.compiled:
            torch.compiler.cudagraph_mark_step_begin()
        loss = self.objective(*batch)
        self.scaler.scale(loss).backward()
        loss = loss.detach().clone()  # the next replay of a graph overwrites its outputs
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        self.hardware.processes.average([loss, *gradients])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss

    def state(self) -> Tensors:
        tensors = prefixed("recipe.", self.recipe.state_dict())
        for name, parameter in self.parameters.items():
            tensors |= prefixed(f"optimizer.{name}:", self.optimizer.state.get(parameter, {}))
        for name, value in self.scaler.state_dict().items():
            kind = torch.float64 if isinstance(value, float) else torch.int64
            tensors[f"scaler.{name}"] = torch.tensor(value, dtype=kind)
        return tensors

    def restore(self, tensors: Tensors) -> None:
        self.recipe.load_state_dict(under("recipe.", tensors))
        for name, parameter in self.parameters.items():
            for key, saved in under(f"optimizer.{name}:", tensors).items():
                # Fused optimisers need their moments laid out as the parameter is.
                place = saved.to(parameter.device) if key == "step" else torch.empty_like(parameter)
                self.optimizer.state[parameter][key] = place.copy_(saved)
        self.scaler.load_state_dict({k: v.item() for k, v in under("scaler.", tensors).items()})

    def _optimizer(self) -> torch.optim.Optimizer:
        plan = self.plan
        groups: dict[tuple[float, float], Any] = {}
        for name, parameter in self.parameters.items():
            relative = 1 if name.startswith("network.") else plan.head_rate
            decay = plan.weight_decay if parameter.ndim else 0  # a logit scale is not decayed
            group: Any = {"params": [], "relative_rate": relative, "weight_decay": decay}
            groups.setdefault((relative, decay), group)["params"].append(parameter)
        settings: dict[str, Any] = {"lr": plan.learning_rate, "fused": True}
        if plan.optimizer == "adam":
            return torch.optim.Adam(list(groups.values()), **settings)
        sgd = torch.optim.SGD(list(groups.values()), momentum=0.9, nesterov=True, **settings)
        # Fused SGD leaves its momentum uninitialised if loss scaling skips the first step.
        for parameter in self.parameters.values() if self.scaler.is_enabled() else ():
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
