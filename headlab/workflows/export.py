"""A model's backbone and linear head as one ONNX file."""

import json
import logging
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backbone.data.decoding import DECODING_RULES
from backbone.networks.model import Backbone
from cache.errors import HeadlabError
from cache.files import owning_file, replacing
from headlab.models.model import Linear, Model
from headlab.workflows.options import ExportOptions
from headlab.workflows.predictor import Location, open_model

FORMAT, FORMAT_VERSION = "headlab classifier", 1
OPSET = 18
TOLERANCE = 2e-3


class Whole(nn.Module):
    """From uint8 pixels [n, size, size, 3] to probabilities [n, classes] and familiarity [n]."""

    def __init__(self, backbone: Backbone, head: Linear, centres: np.ndarray) -> None:
        super().__init__()
        self.network, colours = backbone.network, backbone.preprocessing
        arrays = colours.mean, colours.deviation, head.weights.T, head.biases, centres.T
        self.mean, self.deviation, self.weights, self.biases, self.centres = (
            nn.Buffer(torch.tensor(array, dtype=torch.float32).contiguous()) for array in arrays
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        images = ((pixels.float() / 255 - self.mean) / self.deviation).permute(0, 3, 1, 2)
        unit = nn.functional.normalize(self.network(images))
        return (unit @ self.weights + self.biases).softmax(1), (unit @ self.centres).amax(1)


def export(model: Location, out: Location, options: ExportOptions | None = None) -> str:
    """Write `out` once ONNX Runtime has agreed with torch on it. Returns a summary."""
    out, options = Path(out), options or ExportOptions()
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise HeadlabError("export needs the ONNX packages: pip install 'headlab[onnx]'")
    with owning_file(out, "export", _is_an_export, options.overwrite, read=[Path(model)]):
        fitted, backbone = open_model(Path(model), "cpu")
        content = _as_onnx(fitted, backbone)
        with replacing(out) as scratch:
            scratch.write_bytes(content)
    size = backbone.preprocessing.geometry.size
    return (
        f"Wrote {out} ({len(content) / 1e6:.1f} MB): uint8 pixels [n, {size}, {size}, 3] to the "
        f"probabilities of {len(fitted.class_names):,} classes. Its metadata holds their names, "
        "and how to resize a photo."
    )


def _as_onnx(model: Model, backbone: Backbone) -> bytes:
    if not isinstance(model.scorer, Linear):
        raise HeadlabError(
            f"Only a linear head can be exported, and {model.head} is not one. "
            "Run `fit` again without --head, or with one such as lr."
        )
    whole = Whole(backbone, model.scorer, model.centres).eval()
    size = backbone.preprocessing.geometry.size
    pixels = np.random.default_rng(0).integers(0, 256, (3, size, size, 3), np.uint8)
    graph = _traced(whole, torch.from_numpy(pixels[:2]), backbone.name)
    for key, value in _metadata(model, backbone).items():
        graph.metadata_props.add(key=key, value=value)
    content = graph.SerializeToString()
    _check(content, whole, pixels)
    return content


def _metadata(model: Model, backbone: Backbone) -> dict[str, str]:
    geometry = backbone.preprocessing.geometry
    preprocessing = asdict(geometry) | {"short_side": geometry.short_side}
    return {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "class_names": json.dumps(model.class_names, ensure_ascii=False),
        "preprocessing": json.dumps(preprocessing | {"decoding": DECODING_RULES}),
        "unknown_threshold": repr(model.threshold),
        "backbone": backbone.name,
        "head": model.head,
    }


def _traced(whole: Whole, pixels: Tensor, name: str) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # they concern torch's own code
            program: Any = torch.onnx.export(
                whole,
                (pixels,),
                input_names=["pixels"],
                output_names=["probabilities", "familiarity"],
                dynamic_shapes=({0: "n"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise HeadlabError(f"{name} cannot be exported: {error.__cause__ or error}") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program.model_proto


def _check(content: bytes, whole: Whole, pixels: np.ndarray) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = whole(torch.from_numpy(pixels))
    for got, wanted in zip(session.run(None, {"pixels": pixels}), expected, strict=True):
        if not np.allclose(got, wanted.numpy(), atol=TOLERANCE):
            raise HeadlabError("ONNX Runtime disagrees with torch here, so nothing was written.")


def _is_an_export(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        found = onnx.load_model_from_string(path.read_bytes()).metadata_props
    except DecodeError:
        return False
    return any((entry.key, entry.value) == ("format", FORMAT) for entry in found)
