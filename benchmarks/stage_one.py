"""Stage one beside a plain PyTorch baseline, and what lower precision does to accuracy.

    python -m benchmarks.stage_one speed DATA [--device D]
    python -m benchmarks.stage_one precision DATA --backbone B

The baseline runs the same network in float32, fed by a DataLoader that applies torchvision's
transforms to one image at a time. Both sides start from decoded pixels in memory, and neither
side's warm-up is timed.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from itertools import chain, count, repeat
from pathlib import Path

import joblib
import numpy as np
import torch
from PIL import Image
from tabulate import tabulate
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import headlab
from backbone.augmentation import DRAWS
from backbone.data.imageset import ImageSet
from backbone.data.sources import open_data
from backbone.embedding import Embedder
from backbone.networks.loading import load_backbone
from backbone.options import ExtractOptions, RunOptions, TrainOptions
from backbone.training.job import Training
from backbone.training.stepping import Stepper
from cache.devices import choose_device
from cache.memory import keep_freed_memory
from headlab.workflows.stage_one import extract

Work = Callable[[], int]  # does a little, and returns how many images went through the network
HEADS = ("nn", "proto", "cosine", "lr", "svm")


class OneAtATime(Dataset):
    def __init__(self, job: Training) -> None:
        base, preprocessing = job.data.splits["train"], job.start.preprocessing
        self.pixels, self.labels = base.pixels(preprocessing.geometry), base.items.labels
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(job.viewer.size, padding=job.viewer.padding),
                transforms.ColorJitter(0.4, 0.4, 0.4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(preprocessing.mean, preprocessing.deviation),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[row])), int(self.labels[row])


def plain(job: Training) -> dict[str, Work]:
    device, batch = job.hardware.device, job.plan.batch_size
    # On a CPU, workers would only take cores from the network.
    workers = min(8, joblib.cpu_count()) if job.hardware.on_gpu else 0
    loading = {
        "num_workers": workers,
        "pin_memory": bool(workers),
        "persistent_workers": bool(workers),
    }
    images = OneAtATime(job)
    shuffled = chain.from_iterable(
        repeat(DataLoader(images, batch, True, drop_last=True, **loading))
    )
    in_order = chain.from_iterable(repeat(DataLoader(images, 256 if workers else 64, **loading)))
    frozen = copy.deepcopy(job.start.network).to(device)
    heads = copy.deepcopy([job.recipe.classifier, job.recipe.rot_classifier])
    model = nn.Sequential(copy.deepcopy(frozen), *heads)
    model.to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)
    turns = functional.one_hot(torch.arange(4).repeat_interleave(batch)).float().to(device)

    def train() -> int:
        upright, labels = (tensor.to(device) for tensor in next(shuffled))
        logits = model[:2](torch.cat([upright.rot90(turn, (2, 3)) for turn in range(4)]))
        loss = functional.cross_entropy(logits, labels.repeat(4))
        loss += 2 * functional.binary_cross_entropy_with_logits(model[2](logits), turns)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return len(logits)

    @torch.no_grad()
    def embed() -> int:
        return len(frozen(next(in_order)[0].to(device)).cpu())

    return {"training": train, "extraction": embed}


def ours(job: Training) -> dict[str, Work]:
    stepper, batches, steps = Stepper(job.recipe, job.viewer), job.batches(), count()
    embedder, random = Embedder(job.start, job.hardware, job.viewer), np.random.default_rng(0)
    block = batches.pixels[: embedder.batch_size]

    def train() -> int:
        step = next(steps)
        job.hardware.reseed(step)
        stepper.step(step, batches.at(step), 0.01)
        return 4 * batches.size

    def embed() -> int:
        return len(embedder.embed_pixels(block, random.random((len(block), DRAWS), np.float32)))

    return {"training": train, "extraction": embed}


def images_a_second(work: Work, device: torch.device, seconds: float) -> float:
    """The better of two trials."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    for _ in range(30 if device.type == "cuda" else 1):
        work()
    rates = []
    for _ in range(2):
        wait()
        start, images = time.perf_counter(), 0
        while not images or time.perf_counter() - start < seconds:
            images += work()
        wait()
        rates.append(images / (time.perf_counter() - start))
    return max(rates)


def speed(data: ImageSet, device: str, networks: list[str], batch: int, seconds: float) -> str:
    def job(network: str, precision: str) -> Training:
        run = RunOptions(device=device, precision=precision)  # type: ignore[arg-type]
        return Training(data, network, run, TrainOptions(batch_size=batch))

    def rates(works: dict[str, Work]) -> dict[str, float]:
        return {name: images_a_second(work, where, seconds) for name, work in works.items()}

    where, rows = choose_device(device), []
    torch.backends.cudnn.benchmark = True
    baseline = {network: rates(plain(job(network, "float32"))) for network in networks}
    keep_freed_memory()  # as our commands do; it cannot be undone, so the baseline goes first
    for network in networks:
        # On a CPU, float32 is what a processor without bfloat16 would get.
        for precision in ("auto", "float32") if where.type == "cpu" else ("auto",):
            prepared = job(network, precision)
            with prepared.hardware.working():
                for task, rate in rates(ours(prepared)).items():
                    usual = baseline[network][task]
                    rows.append(
                        [network, task, prepared.hardware.precision, usual, rate, rate / usual]
                    )
    hardware = (
        torch.cuda.get_device_name(where)
        if where.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    headers = ["network", "task", "ours in", "plain, images/s", "ours, images/s", "ratio"]
    table = tabulate(rows, headers, floatfmt=("", "", "", ",.0f", ",.0f", ".2f"))
    return f"{hardware}, torch {torch.__version__}\n{table}"


def precision(data: ImageSet, device: str, source: str, size: int | None, views: int) -> str:
    """Each head's accuracy on the same test episodes, extracted in float32 and as by default."""
    keep_freed_memory()
    backbone = load_backbone(source, size, data=data)
    novel = ImageSet({"test": data.splits["test"]}, characters=data.characters)
    heads = HEADS + (("lr-aug", "svm-aug") if views else ())
    accuracies: dict[tuple[str, int], list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("float32", "auto"):
            run = RunOptions(device=device, precision=kind)  # type: ignore[arg-type]
            store = extract(
                novel, backbone, Path(folder, kind), run=run, extraction=ExtractOptions(views)
            )
            for shots in (1, 5):
                episodes = headlab.sample_episodes(headlab.load(store), shots=shots)
                for head in heads:
                    accuracy = headlab.evaluate(head, episodes).accuracy
                    accuracies.setdefault((head, shots), []).append(accuracy)
    rows = [[*cell, whole, low, low - whole] for cell, (whole, low) in accuracies.items()]
    lower = store.provenance.settings["precision"]
    return tabulate(rows, ["head", "shots", "float32", lower, "difference"], floatfmt=".3f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["speed", "precision"])
    parser.add_argument("data")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--networks", nargs="+", default=["conv4", "resnet12"])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each trial")
    parser.add_argument("--backbone", default="timm:resnet18.a1_in1k")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--views", type=int, default=0)
    given = parser.parse_args()
    data = open_data(given.data)
    if given.what == "speed":
        print(speed(data, given.device, given.networks, given.batch_size, given.seconds))
    else:
        print(precision(data, given.device, given.backbone, given.image_size, given.views))


if __name__ == "__main__":
    main()
