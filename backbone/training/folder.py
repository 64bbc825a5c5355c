"""What a training folder already holds, and whether a run may use it."""

import copy
from pathlib import Path

from backbone.networks.model import Backbone, History
from backbone.networks.saving import MARKER, WEIGHTS, read_description, read_weights, save_backbone
from backbone.training.loop import read_checkpoint
from cache.errors import HeadlabError, listing
from cache.files import claimable
from cache.fingerprints import fingerprint
from cache.progress import say

CHECKPOINT = "training.safetensors"


def claim(out: Path, untrained: Backbone, overwrite: bool) -> bool:
    """Make the folder that of the run in `untrained.history`. True if that is finished already."""
    checkpoint, run = out / CHECKPOINT, untrained.history
    found = claimable(out / MARKER, read_description, overwrite)
    ours = found is not None and found.history.training == run.training
    # A run that stopped before its first checkpoint left nothing to lose.
    saved_work = found is not None and (found.state != "training" or checkpoint.exists())
    if found and saved_work and not ours and not overwrite:
        raise HeadlabError(
            f"{out} holds a network that differs in {_differences(found.history, run)}. "
            "Give another --out, or --overwrite to replace it."
        )
    try:
        if found and ours and found.state == "finished":
            read_weights(out, found, copy.deepcopy(untrained.network))
            checkpoint.unlink(missing_ok=True)
            say(f"The network {out} is up to date.")
            return True
        if ours and checkpoint.exists():
            read_checkpoint(checkpoint, str(run.training))
        elif ours:
            say(f"Resuming {out} from the start: it had no checkpoint yet.")
    except HeadlabError as damage:
        say(f"{damage} Training it afresh.")
        ours = False
    if not ours:
        checkpoint.unlink(missing_ok=True)
    save_backbone(untrained, out, "training")
    (out / WEIGHTS).unlink(missing_ok=True)
    return False


def _differences(before: History, now: History) -> str:
    changed = [
        name
        for name, value in now.plan.items()
        if name not in ("best_step", "stretch")
        and fingerprint(before.plan.get(name, value)) != fingerprint(value)
    ]
    if "recipe" in changed:  # the rest follows from that
        return f"its recipe, {before.plan['recipe']}"
    return listing(changed) or "its images, its size or its starting point"
