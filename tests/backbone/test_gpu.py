"""Mixed precision on each device. The CPU cases run everywhere, and keep these tests in repair."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from backbone.hardware import Hardware
from backbone.networks.resnet import Block, DropBlock
from backbone.options import ExtractOptions, RunOptions
from backbone.training.stepping import Stepper
from cache.errors import HeadlabError
from headlab.heads.feat import FeatNetwork
from headlab.workflows.stage_one import extract, train
from tests.backbone.toys import options, prepared, toy_data, toy_network

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
RECIPES = [("rotation", None), ("shot-free", None), ("episodic", None)]
RECIPES += [("episodic", lambda dim, ways: FeatNetwork(dim, ways=ways))]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_learns_and_embeds_as_float32_does(device, precision, tmp_path):
    data = toy_data(each=6)
    chosen = options(
        recipe="supervised", steps=12, device=device, precision=precision, batch_size=4
    )
    trained = train(data, "conv4", tmp_path / "network", **chosen)
    assert trained.history.curve[-1]["loss"] < trained.history.curve[0]["loss"]
    low, whole = (
        extract(data, trained, tmp_path / run.precision, run=run, extraction=ExtractOptions(1))
        for run in (chosen["run"], RunOptions(device="cpu", precision="float32"))
    )
    for view in (0, 1):
        cosines = np.sum(low.embeddings("test", view) * whole.embeddings("test", view), axis=1)
        assert cosines.min() > 0.999


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_first_step_that_overflows_float16_leaves_no_momentum(device, monkeypatch):
    job = prepared(toy_network(), device=device, precision="float16")
    stepper = Stepper(job.recipe, job.viewer)
    stepper.scaler = torch.amp.GradScaler(device, init_scale=2.0**100)
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    stepper.step(0, job.batches().at(0), 0.01)
    momenta = [t for name, t in stepper.state().items() if name.endswith("momentum_buffer")]
    assert momenta and not any(momentum.any() for momentum in momenta)


@pytest.mark.parametrize(("recipe", "head"), RECIPES)
def test_a_loss_is_one_graph_that_needs_nothing_from_the_host(recipe, head, monkeypatch):
    """The meta device holds no numbers, and refuses to mix with tensors on the CPU."""
    small = nn.Sequential(Block(3, 8, DropBlock(2)), nn.AdaptiveAvgPool2d(1))
    job = prepared(small, head=head, recipe=recipe, batch_size=2)
    batch = job.batches().at(0)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    job.recipe.hardware = replace(job.hardware, device=torch.device("meta"))
    stepper = Stepper(job.recipe, job.viewer)
    traced = torch.compile(stepper.loss, backend="eager", fullgraph=True, dynamic=False)
    traced(*(tensor.to("meta") for tensor in batch)).backward()
    assert all(parameter.grad.is_meta for parameter in stepper.parameters.values())


def test_without_a_compiler_auto_goes_on_and_on_says_why(monkeypatch, capsys):
    def fail(*_):
        raise torch._dynamo.exc.TorchDynamoException("No C compiler\nand much advice")

    monkeypatch.setattr(torch, "compile", lambda *_: fail)
    auto, on = (Hardware(torch.device("cpu"), "float32", mode) for mode in ("auto", "on"))
    function = auto.compiled(abs)
    assert [function(-1), function(-2)] == [1, 2]
    assert capsys.readouterr().err.count("No C compiler") == 1
    with pytest.raises(HeadlabError, match="No C compiler.*--compile off"):
        on.compiled(abs)(-1)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", ["off", "on"])
@pytest.mark.parametrize(("recipe", "head"), RECIPES)
def test_steps_never_make_the_host_wait(recipe, head, compiled):
    torch.compiler.reset()  # earlier cases would count towards the limit on recompiling
    job = prepared(
        "resnet12", head=head, recipe=recipe, device="cuda", precision="auto", compile=compiled
    )
    stepper, batches, losses = Stepper(job.recipe, job.viewer), job.batches(), []
    try:
        for step in range(30):
            torch.cuda.set_sync_debug_mode("error" if step >= 10 else "default")
            job.hardware.reseed(step)
            losses.append(stepper.step(step, batches.at(step), 0.01))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batches.resident is not None
    assert sum(losses[-10:]) < sum(losses[:10])
