"""Named tensors: copying them, matching them to a module, and keeping them in safetensors files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from cache.errors import HeadlabError, listing
from cache.files import replacing
from cache.fingerprints import fingerprint

Tensors = dict[str, Tensor]


def fingerprint_tensors(tensors: Mapping[str, Tensor]) -> str:
    def content(tensor: Tensor) -> list[Any]:
        raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return [str(tensor.dtype), list(tensor.shape), raw.numpy()]

    return fingerprint({name: content(tensor) for name, tensor in tensors.items()})


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous copies on the CPU."""
    layout = torch.contiguous_format
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=layout)
        for name, tensor in tensors.items()
    }


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors whose names start with `prefix`, named without it."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def load_every_tensor(module: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Load weights that match the module one for one, or refuse them."""
    wanted = module.state_dict()
    # Old versions of torch did not save BatchNorm's count of batches, which nothing here reads.
    counters = {name: wanted[name] for name in wanted if name.endswith("num_batches_tracked")}
    given = counters | dict(tensors)
    faults = {
        "lacks": [name for name in wanted if name not in given],
        "has the unknown tensors": [name for name in given if name not in wanted],
        "has the wrong shape for": [
            name for name in wanted if name in given and given[name].shape != wanted[name].shape
        ],
    }
    if found := [f"{fault} {listing(names, 5)}" for fault, names in faults.items() if names]:
        raise HeadlabError(f"{source} does not fit the network: it {'; it '.join(found)}.")
    module.load_state_dict(given)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], note: str) -> None:
    """Write tensors and a text in one step, with a checksum of both."""
    plain = snapshot(tensors)
    checksum = fingerprint(fingerprint_tensors(plain), note)
    with replacing(path) as scratch:
        # One entry, since safetensors writes several in no fixed order.
        scratch.write_bytes(save(plain, {"headlab": f"{checksum} {note}"}))


def read_tensors(path: Path) -> tuple[Tensors, str]:
    """What `write_tensors` wrote: the tensors and the text."""
    try:
        with safe_open(path, "pt") as file:
            checksum, _, note = (file.metadata() or {}).get("headlab", "").partition(" ")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, FileNotFoundError) as error:
        raise HeadlabError(f"{path} is damaged or missing: {error}.") from None
    if checksum != fingerprint(fingerprint_tensors(tensors), note):
        raise HeadlabError(f"{path} is damaged: it does not match its checksum.")
    return tensors, note
