"""fit, predict and export on real photos.

    python -m benchmarks.photos {quality,forms,onnx,speed,processes} CLASS_FOLDERS WORK

Each fits the default model to the first five photos of each class, and keeps it in WORK.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from sklearn.metrics import roc_auc_score

import headlab
from benchmarks.photo_speed import processes, speed
from benchmarks.timing import machine
from cache.tables import write_csv
from headlab.heads.sklearn import logistic_regression
from headlab.models.folder import read_model
from headlab.models.learning import learn
from headlab.models.model import familiarity
from headlab.workflows.export import export
from headlab.workflows.fit import fit
from headlab.workflows.options import FitOptions
from headlab.workflows.predict import Predictor

SHOTS, LEFT_OUT, DRAWS = 5, 5, 50
COPY_DISTANCE = FitOptions().copy_distance


def fit_first_photos(data, work):
    """The report of the fit, and the other photos."""
    classes = [sorted(folder.iterdir()) for folder in sorted(data.resolve().iterdir())]
    listed = [(path, path.parent.name) for paths in classes for path in paths[:SHOTS]]
    write_csv(work / "first.csv", ["path", "label"], listed)
    others = [path for paths in classes for path in paths[SHOTS:]]
    return fit(work / "first.csv", work / "model"), others


def calibration_error(confidence, correct, bins=15):
    places = np.minimum((confidence * bins).astype(int), bins - 1)
    return np.abs(np.bincount(places, confidence - correct)).sum() / len(correct)


def quality(work, photos):
    """predict beside scikit-learn's LR on the same embeddings, here and on other draws of five."""
    model, saved = read_model(work / "model")
    first = headlab.load(work / "model" / saved.parts.photos)
    found = list(Predictor(work / "model")(photos))
    labels = np.array([model.class_names.index(path.parent.name) for path in photos])
    others = headlab.Features([each.embedding for each in found], labels)
    correct = np.array([each.label == each.path.parent.name for each in found])
    confidence = np.array([each.confidence for each in found])
    plain = logistic_regression(1.0, max_iter=1000).fit(first.embeddings, first.labels)
    plainly_correct = plain.predict(others.embeddings) == labels
    return {
        "accuracy": correct.mean(),
        "calibration error": calibration_error(confidence, correct),
        "scikit-learn accuracy": plainly_correct.mean(),
        "scikit-learn calibration error": calibration_error(
            plain.predict_proba(others.embeddings).max(1), plainly_correct
        ),
        "photos that only we get right": int((correct > plainly_correct).sum()),
        "photos that only scikit-learn gets right": int((correct < plainly_correct).sum()),
        **new_classes(first, others),
        **other_draws(first, others),
    }


def new_classes(first, others):
    trials, random = [], np.random.default_rng(0)
    for _ in range(DRAWS):
        left_out = random.permutation(len(first.class_names))[:LEFT_OUT]
        kept, new = ~np.isin(first.labels, left_out), np.isin(others.labels, left_out)
        features = headlab.Features(first.embeddings[kept], first.labels[kept])
        model = learn(features, copy_distance=COPY_DISTANCE).model
        near = familiarity(others.embeddings, model.centres)
        unknown = near < model.threshold
        trials.append([unknown[new].mean(), unknown[~new].mean(), roc_auc_score(~new, near)])
    names = "new classes called unknown", "known classes called unknown", "unknown AUROC"
    return dict(zip(names, np.mean(trials, 0), strict=True))


def other_draws(first, others):
    unit = np.concatenate([first.embeddings, others.embeddings])
    labels = np.concatenate([first.labels, others.labels])
    draws = headlab.sample_episodes(headlab.Features(unit, labels), "all", SHOTS, 1, DRAWS)
    trials = []
    for rows in draws.support:
        rest = np.setdiff1d(np.arange(len(unit)), rows)
        learned = learn(headlab.Features(unit[rows], labels[rows]), copy_distance=COPY_DISTANCE)
        chances = learned.model.probabilities(unit[rest], np.ones(len(rest)))
        correct, (low, high) = chances.argmax(1) == labels[rest], learned.validation.interval
        plain = logistic_regression(1.0, max_iter=1000).fit(unit[rows], labels[rows])
        trials.append(
            {
                "accuracy": correct.mean(),
                "calibration error": calibration_error(chances.max(1), correct),
                "scikit-learn accuracy": plain.score(unit[rest], labels[rest]),
                "estimate": learned.validation.accuracy,
                "interval holds": low <= correct.mean() <= high,
            }
        )
    return {f"other draws, {key}": np.mean([trial[key] for trial in trials]) for key in trials[0]}


def save_forms(photo, folder):
    """Save `photo` in awkward ways. Returns each file with a plain PNG of the same picture."""
    folder.mkdir(parents=True, exist_ok=True)
    grey, sideways = photo.convert("L"), Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    bordered = Image.new("RGBA", photo.size)  # black, but transparent
    bordered.paste(photo.crop((2, 2, photo.width, photo.height)), (2, 2))
    shown = {"rgb": photo, "grey": grey, "palette": photo.quantize(), "bits": photo.convert("1")}
    shown["white"] = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), bordered)
    for name, picture in shown.items():
        picture.convert("RGB").save(folder / f"{name}.png")
    turned, fine = photo.transpose(Image.Transpose.ROTATE_90), {"quality": 95}
    pairs = []
    for name, picture, plain, settings in (
        ("upper.JPG", photo, "rgb", fine),
        ("exif.jpeg", turned, "rgb", fine | {"exif": sideways}),
        ("cmyk.jpg", photo.convert("CMYK"), "rgb", fine),
        ("lossy.webp", photo, "rgb", fine),
        ("phone.heic", photo, "rgb", fine),
        ("scan.tiff", photo, "rgb", {}),
        ("old.bmp", photo, "rgb", {}),
        ("png-inside.jpg", photo, "rgb", {"format": "PNG"}),
        ("no-extension", photo, "rgb", {"format": "PNG"}),
        ("8-bit.png", grey, "grey", {}),
        ("16-bit.png", Image.fromarray(np.asarray(grey, np.uint16) * 257), "grey", {}),
        ("palette.gif", shown["palette"], "palette", {}),
        ("1-bit.png", shown["bits"], "bits", {}),
        ("transparent.png", bordered, "white", {}),
    ):
        picture.save(folder / name, **settings)
        pairs.append((folder / name, folder / f"{plain}.png"))
    return pairs


def forms(work, photos):
    pairs = []
    for name, path in {path.parent.name: path for path in photos}.items():
        pairs += save_forms(Image.open(path).convert("RGB"), work / "forms" / name)
    files = sorted({path for pair in pairs for path in pair})
    label = {found.path: found.label for found in Predictor(work / "model")(files)}
    changed = [str(path) for path, plain in pairs if label[path] != label[plain] or not label[path]]
    return {"awkward files": len(pairs), "with another label": changed}


def onnx(work, photos):
    """ONNX Runtime with torchvision's preprocessing, as the file's metadata describes it."""
    import onnxruntime
    from torchvision.transforms import InterpolationMode, functional

    print(export(work / "model", work / "model.onnx"))
    session = onnxruntime.InferenceSession(work / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    names, how = json.loads(metadata["class_names"]), json.loads(metadata["preprocessing"])
    same = 0
    for found in Predictor(work / "model")(photos):
        photo = Image.open(found.path).convert("RGB")
        photo = functional.resize(photo, how["short_side"], InterpolationMode(how["interpolation"]))
        pixels = np.asarray(functional.center_crop(photo, how["size"]))[None]
        same += names[session.run(None, {"pixels": pixels})[0].argmax()] == found.label
    return {"photos": len(photos), "same label": same}


def main():
    jobs = {job.__name__: job for job in (quality, forms, onnx, speed, processes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    report, photos = fit_first_photos(given.data, given.work)
    print(machine(), report, sep="\n")
    for name, figure in jobs[given.job](given.work, photos).items():
        print(f"{name}: {figure:.4g}" if isinstance(figure, float) else f"{name}: {figure}")


if __name__ == "__main__":
    main()
