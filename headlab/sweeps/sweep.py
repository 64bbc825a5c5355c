"""The sweep: every head on the same episodes of each store and setting."""

import gc
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import headlab
from cache.errors import HeadlabError
from cache.progress import say
from cache.store import Store
from headlab.episodes.features import Features
from headlab.episodes.sampling import Episodes
from headlab.episodes.saving import load_episodes
from headlab.evaluation.scoring import score
from headlab.report.page import write_report
from headlab.report.scene import Scene
from headlab.stats.results import Comparison, Results
from headlab.sweeps.cells import KeptCells
from headlab.sweeps.config import resolve
from headlab.sweeps.contenders import contenders_of, listed
from headlab.sweeps.contest import Contest
from headlab.sweeps.folder import REPORT, opening, write_results
from headlab.sweeps.options import SweepOptions
from headlab.sweeps.running import Scorer, run
from headlab.version import code_version

Location = str | os.PathLike[str]


@dataclass(repr=False)
class Sweep(Results):
    """A comparison for each store and setting. Their cells are read from `out` on demand."""

    out: Path
    comparisons: list[Comparison]


class SweepError(HeadlabError):
    """Some heads failed. `sweep`, like its folder, has the results of the others."""

    sweep: Sweep


def sweep_heads(
    stores: Location | Iterable[Location],
    out: Location,
    heads: Iterable[Any] = (),
    preset: str | None = None,
    config: Location | None = None,
    show: Callable[[str], object] | None = None,
    **options: Any,
) -> Sweep:
    """Score `heads` on each store, keep the results in the folder `out`, and return them.

    `heads` are SPECs, or anything else that `evaluate` takes. `options` are fields of
    `SweepOptions`, and override those of a preset or config. `show` is given the tables as text.
    """
    request = resolve(listed(heads), preset, config, options)
    chosen = request.options
    opened = _open([stores] if isinstance(stores, str | os.PathLike) else stores)
    drawn = [_episodes(store, chosen) for store in opened]
    contenders = contenders_of(request.heads, chosen, request.optional)
    waiting = [[Contest(episodes, contenders, chosen) for episodes in each] for each in drawn]
    del drawn
    _check_device(chosen.device)
    sweep = Sweep(Path(out), [])
    with ExitStack() as stack:
        scorer = _scorer(chosen.scheduler, stack)
        stack.enter_context(opening(sweep.out))
        for note in dict.fromkeys(note for each in waiting for one in each for note in one.notes):
            say(note)
        cells, settings, scenes = KeptCells(sweep.out), [], {}
        while waiting:
            contests = waiting.pop(0)
            settings += [_begin(one.episodes, sweep.out, chosen) for one in contests]
            run(contests, cells, chosen.device, sweep.out / "trained", scorer)
            finished = [contest.comparison(cells) for contest in contests]
            scenes[finished[0]] = Scene.of(contests[0].episodes)
            sweep.comparisons += finished
            del contests
            if waiting:  # one store's features are in memory at a time
                gc.collect()
        record = {
            "headlab_version": headlab.__version__,
            "code_fingerprint": code_version(),
            "stores": {store.name: store.description for store in opened},
            "settings": settings,
            "failures": sweep.failures,
        }
        resolved = request.to_toml()
        write_results(sweep.out, sweep, resolved, record)
        if show:
            show(sweep.text(sweep.legend))
        write_report(sweep.out / REPORT, sweep, scenes, resolved, record)
    if sweep.failures:
        error = SweepError("\n".join([*sweep.failures, f"The other results are in {sweep.out}."]))
        error.sweep = sweep
        raise error from next(iter(cells.failures.values()))
    say(f"Results are in {sweep.out}; open {REPORT} there.")
    return sweep


def _open(locations: Iterable[Location]) -> list[Store]:
    stores = {store.location: store for store in map(Store, locations)}
    if not stores:
        raise HeadlabError("There is no store to sweep. Give at least one.")
    return list(stores.values())


def _episodes(store: Store, options: SweepOptions) -> list[Episodes]:
    """The episodes of each setting. No features are read yet."""
    features, queried = Features.from_store(store, options.split, options.allow_seen), None
    other = Store(options.query_store) if options.query_store else store
    split = options.query_split or options.split
    if (other.location, split) != (store.location, options.split):
        queried = Features.from_store(other, split, options.allow_seen)
    if options.replay:
        return [load_episodes(path, features, queried) for path in dict.fromkeys(options.replay)]
    return [
        Episodes(features, protocol, options.episodes, options.seed, queried)
        for protocol in options.protocols()
    ]


def _check_device(name: str) -> None:
    if name not in ("auto", "cpu"):  # those always work, and torch is slow to load
        from cache.devices import choose_device

        choose_device(name)


def _scorer(scheduler: str | None, stack: ExitStack) -> Scorer:
    if scheduler is None:
        return score
    from headlab.sweeps.cluster import connect

    return stack.enter_context(connect(scheduler))


def _begin(episodes: Episodes, out: Path, options: SweepOptions) -> dict[str, Any]:
    """Read a setting's features, and return what is needed to draw its episodes again."""
    sources: Sequence[Features] = episodes.features, episodes.query_features
    for features in sources:
        features.embeddings  # noqa: B018 - damage is the store's fault, and not a head's
    record = {
        "store": sources[0].store and sources[0].store.name,
        "split": sources[0].split,
        "protocol": asdict(episodes.protocol),
        "episodes": len(episodes),
        "seed": episodes.seed,
        "fingerprint": episodes.fingerprint,
    }
    if options.save_episodes or options.replay:
        setting = str(episodes.protocol).replace(" ", "-")
        record["file"] = name = f"episodes/{setting}-{episodes.fingerprint[:8]}.npz"
        episodes.save(out / name)
    return record
