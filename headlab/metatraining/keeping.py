"""Running the loop in a folder, where its work is resumed and reused."""

from pathlib import Path

from filelock import FileLock, Timeout

from cache.errors import HeadlabError
from cache.fingerprints import fingerprint
from cache.progress import say
from headlab.metatraining.loop import Loop
from headlab.version import code_version


def run_in(folder: Path, loop: Loop) -> None:
    """Each training has a sub-folder of its own, so any number may share `folder`."""
    label, home = loop.head.label, folder / f"{loop.head.name}-{_key(loop)}"
    home.mkdir(parents=True, exist_ok=True)
    path, lock = home / "training.safetensors", FileLock(home / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        say(f"Waiting for another process, which is meta-training {label} in {home}.")
        lock.acquire()
    try:
        for abandoned in home.glob(".*.partial*"):
            abandoned.unlink()
        if path.exists():
            _resume(loop, path)
        loop.run(path)
    finally:
        lock.release()


def _resume(loop: Loop, path: Path) -> None:
    try:
        loop.restore(path)
    except HeadlabError as damage:
        say(f"{damage} Training afresh.")
        return
    if loop.log.finished:
        say(f"Reusing the training of {loop.head.label} from {path.parent}.")
    else:
        say(f"Resuming {loop.head.label} at step {loop.log.step:,} of {loop.head.steps:,}.")


def _key(loop: Loop) -> str:
    """All that decides the weights. The test episodes count only through the tasks' shape."""
    head = loop.head
    options = {key: value for key, value in head.options.items() if key not in head.scoring_options}
    supplies = [
        supply and [supply.features.fingerprint, supply.classes, supply.shape]
        for supply in (loop.plan.training, loop.plan.validation)
    ]
    hardware = loop.device.type, loop.bfloat16
    shape = head.training_shape()
    return fingerprint(code_version(), options, shape, supplies, hardware)
