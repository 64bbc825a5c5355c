"""Running the loop in a folder, where its work is resumed and reused."""

from pathlib import Path

from cache.errors import HeadlabError
from cache.progress import say
from headlab.metatraining.loop import Loop


def run_in(folder: Path, loop: Loop) -> None:
    """Each training has a sub-folder of its own in `folder`, whose only writer is the caller."""
    head, path = loop.head, folder / f"{loop.head.name}-{loop.key}" / "training.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        try:
            loop.restore(path)
        except HeadlabError as damage:
            say(f"{damage} Training afresh.")
    if loop.log.finished:
        say(f"Reusing the training of {head.label} from {path.parent}.")
    elif loop.log.step:
        say(f"Resuming {head.label} at step {loop.log.step:,} of {head.steps:,}.")
    loop.run(path)
