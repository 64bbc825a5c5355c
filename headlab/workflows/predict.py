"""A model's predictions for some photos, as a CSV file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from backbone.data.parallel import describe_failures
from backbone.data.walking import list_images
from cache.errors import HeadlabError, listing
from cache.files import owning_file
from cache.progress import progress, say
from cache.tables import write_csv
from headlab.models.folder import read_description
from headlab.workflows.options import PredictOptions
from headlab.workflows.predictor import Location, Prediction, Predictor, as_locations

OUR_HEADER = re.compile(rb"path,label,confidence(,runner_up_\d+,confidence_\d+)*,familiarity,error")
SUREST = 0.9999  # rounding must not turn a probability into certainty


def predict(
    model: Location,
    images: Location | Iterable[Location],
    out: Location,
    options: PredictOptions | None = None,
) -> str:
    """Write a CSV row for each of the files, and each image in the folders. Returns a summary."""
    model, out, options = Path(model), Path(out), options or PredictOptions()
    read_description(model)  # swapped arguments are named as such, and not as a lack of images
    sources = as_locations(images)
    if not (paths := list_images(sources)):
        raise HeadlabError(f"There are no images in {listing(sources)}.")
    counts: Counter[str] = Counter()
    failures: dict[str, str] = {}

    def rows(predictor: Predictor) -> Iterator[list[object]]:
        for found in progress(predictor(paths), what="Predicting", unit="photos", total=len(paths)):
            if found.label is None:
                failures[str(found.path)] = str(found.error)
            else:
                counts[found.label] += 1
            yield _cells(found, predictor.runners_up)
        if not counts:  # and the last predictions stay
            first = dict(list(failures.items())[:8])
            raise HeadlabError(f"None of the images can be read:{describe_failures(first)}")

    with owning_file(out, "predict", _holds_predictions, options.overwrite, read=[model, *paths]):
        predictor = Predictor(model, options)
        write_csv(out, _header(predictor.runners_up), rows(predictor))
    if failures:
        say(f"{len(failures):,} unreadable images get no label:{describe_failures(failures)}")
    tally = listing(f"{name} {count:,}" for name, count in counts.most_common())
    return f"Wrote {counts.total():,} predictions to {out}: {tally}."


def _header(runners_up: int) -> list[str]:
    places = range(1, runners_up + 1)
    others = [f"{column}_{place}" for place in places for column in ("runner_up", "confidence")]
    return ["path", "label", "confidence", *others, "familiarity", "error"]


def _cells(found: Prediction, runners_up: int) -> list[object]:
    ranked = [(found.label, found.confidence), *(found.runners_up or [(None, None)] * runners_up)]
    cells: list[object] = [found.path]
    for name, chance in ranked:
        cells += name, None if chance is None else f"{min(chance, SUREST):.4f}"
    return [*cells, None if found.familiarity is None else f"{found.familiarity:.4f}", found.error]


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(OUR_HEADER.fullmatch(file.readline(100_000).rstrip()))
