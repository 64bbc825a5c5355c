"""ResNet checkpoints of RFS, SKD and FEAT, read as they are and without running pickled code."""

import re
from pathlib import Path

from torch import Tensor

from cache.errors import HeadlabError
from cache.pickles import load_torch
from cache.tensors import Tensors

WRAPPERS = ("model", "params", "state_dict")
PREFIXES = re.compile(r"^(module\.|encoder\.)+")
# The classifiers of pre-training, and FEAT's attention.
HEADS = ("classifier.", "rot_classifier.", "fc.", "slf_attn.")


class ForeignCheckpoint:
    """A file's tensors, parted into the network's and those of the heads beside it."""

    def __init__(self, path: Path) -> None:
        content = load_torch(path)
        if not isinstance(content, dict):
            raise HeadlabError(f"{path} holds a {type(content).__name__}, not named weights.")
        named = next((content[key] for key in WRAPPERS if key in content), content)
        if not isinstance(named, dict) or not all(isinstance(t, Tensor) for t in named.values()):
            raise HeadlabError(f"{path} has no weights under {', '.join(WRAPPERS)} or at its top.")
        tensors = {PREFIXES.sub("", str(name)): tensor for name, tensor in named.items()}
        if len(tensors) < len(named) or "layer4.0.conv1.weight" not in tensors:
            raise HeadlabError(f"{path} does not hold one ResNet of RFS, SKD or FEAT.")
        self.beside: Tensors = {n: t for n, t in tensors.items() if n.startswith(HEADS)}
        self.network: Tensors = {n: t for n, t in tensors.items() if n not in self.beside}
        self.from_feat = "params" in content
        self._options = content.get("opt", content.get("args"))

    @property
    def architecture(self) -> str:
        if "layer4.1.conv1.weight" in self.network:
            return "resnet18"
        narrow = len(self.network["layer4.0.conv1.weight"]) == 512
        return "resnet12-narrow" if narrow else "resnet12"

    @property
    def dataset(self) -> str:
        """What it was trained on, where the file says."""
        return str(getattr(self._options, "dataset", ""))

    @property
    def trained_splits(self) -> tuple[str, ...]:
        return ("train", "val") if getattr(self._options, "use_trainval", False) else ("train",)
