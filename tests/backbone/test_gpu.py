"""Mixed precision on each device. The CPU cases run everywhere, and keep these tests in repair."""

import numpy as np
import pytest
import torch

from backbone.options import ExtractOptions, RunOptions
from backbone.training.batches import Batches
from backbone.training.job import Training
from backbone.training.stepping import Stepper
from headlab.workflows.stage_one import extract, train
from tests.backbone.toys import options, toy_data

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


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


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", ["off", "on"])
@pytest.mark.parametrize("recipe", ["rotation", "shot-free", "episodic"])
def test_steps_never_make_the_host_wait(recipe, compiled):
    data = toy_data()
    chosen = options(recipe=recipe, device="cuda", precision="auto", compile=compiled)
    job, base = Training(data, "resnet12", chosen["run"], chosen["training"]), data.splits["train"]
    pixels, episodic = base.pixels(job.viewer.source), recipe != "rotation"
    batches = Batches(pixels, base.items.labels, job.given.plan, episodic, 0, job.hardware)
    stepper, losses = Stepper(job.recipe, job.viewer), []
    try:
        for step in range(30):
            torch.cuda.set_sync_debug_mode("error" if step >= 10 else "default")
            job.hardware.reseed(step)
            losses.append(stepper.step(step, batches.at(step), 0.01))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batches.resident is not None
    assert sum(losses[-10:]) < sum(losses[:10])
