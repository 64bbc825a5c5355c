"""The timed jobs of benchmarks.photos, beside plain Pillow, torchvision and scikit-learn."""

import os
import shutil
import subprocess
import sys

import numpy as np
from PIL import Image

import headlab
from benchmarks.timing import command, seconds
from headlab.models.learning import learn
from headlab.workflows.options import DEFAULT_BACKBONE, FitOptions
from headlab.workflows.predict import Predictor

LARGE_PHOTOS = 100

EMBED = """
import pathlib, sys, time, timm, torch
from PIL import Image
from torchvision import transforms as T
network = timm.create_model(sys.argv[1], pretrained=True, num_classes=0, img_size=224).eval()
steps = T.Compose([T.Resize(224, T.InterpolationMode.BICUBIC), T.CenterCrop(224), T.ToTensor(),
                   T.Normalize(*(network.pretrained_cfg[key] for key in ("mean", "std")))])
paths, rows = sorted(pathlib.Path(sys.argv[2]).rglob("*.*")), []
started = time.perf_counter()
torch.set_grad_enabled(False)
for start in range(0, len(paths), 16):
    images = [steps(Image.open(path).convert("RGB")) for path in paths[start : start + 16]]
    rows.append(network(torch.stack(images)))
unit = torch.nn.functional.normalize(torch.cat(rows))
"""
PREDICT = "torch.nn.Linear(384, 20)(unit).softmax(1)"
FIT = """
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
labels = [path.parent.name for path in paths]
cross_val_score(LogisticRegression().fit(unit.numpy(), labels), unit.numpy(), labels)
"""


def plain(ending, folder):
    """The seconds of a plain script on a folder's photos: as a process, and once it has loaded."""
    script, printed = f"{EMBED}{ending}\nprint(time.perf_counter() - started)", []
    line = [sys.executable, "-c", script, DEFAULT_BACKBONE.removeprefix("timm:"), folder]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    whole = seconds(lambda: printed.append(subprocess.check_output(line, env=offline)), 1, False)
    return whole, float(printed[0])


def large_photos(photos, folder):
    """12-megapixel JPEGs, with enough grain to be as heavy as a phone's. Ten differ."""
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number:03}.jpg" for number in range(LARGE_PHOTOS)]
    for number, path in enumerate(paths):
        if path.exists():
            continue
        if number >= 10:
            path.hardlink_to(paths[number % 10])
            continue
        photo = Image.open(photos[number * len(photos) // 10]).convert("RGB").resize((4000, 3000))
        Image.blend(photo, Image.effect_noise(photo.size, 50).convert("RGB"), 0.1).save(
            path, quality=90
        )
    return paths


def speed(work, photos):
    paths = large_photos(photos, work / "large")
    script, loop = plain(PREDICT, work / "large")
    predictor, random = Predictor(work / "model"), np.random.default_rng(0)
    labels = np.repeat(np.arange(1000), 5)
    rows = random.normal(size=(1000, 384))[labels] + 2.5 * random.normal(size=(5000, 384))
    many, distance = headlab.Features(rows, labels), FitOptions().copy_distance
    words = "predict", work / "model", work / "large", "--out", work / "large.csv"
    return {
        "megabytes a photo": np.mean([path.stat().st_size for path in paths]) / 1e6,
        "plain loop, seconds": loop,
        "Predictor, seconds": seconds(lambda: list(predictor(paths)), 1, False),
        "plain script as a process, seconds": script,
        "predict as a process, seconds": command(*words)[0],
        "1,000 classes of 5, seconds": seconds(
            lambda: learn(many, copy_distance=distance), 1, False
        ),
    }


def processes(work, photos):
    """fit and predict as whole processes, on very few photos and on a few hundred."""
    figures, classes = {}, sorted({path.parent for path in photos})
    for count, each in ((3, 5), (len(classes), 12)):
        data, model = work / "timed", work / "timed-model"
        for folder in (data, model):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in classes[:count]:
            (data / folder.name).mkdir(parents=True)
            for path in sorted(folder.iterdir())[:each]:
                shutil.copy(path, data / folder.name)
        for name, words, ending in (
            ("fit", [data, "--out", model], FIT),
            ("predict", [model, data, "--out", work / "timed.csv"], PREDICT),
        ):
            ours, theirs = command(name, *words)[0], plain(ending, data)[0]
            figures[f"{name}, {count * each} photos"] = f"{ours:.1f} s; the script {theirs:.1f} s"
    return figures
