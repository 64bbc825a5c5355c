"""What a sweep is asked to do, from a preset, a TOML file and what was typed."""

import os
import tomllib
import typing
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from cache.errors import HeadlabError, listing, unknown
from cache.options import build, options_of, parse_scalar
from cache.tables import read_text
from headlab.episodes.protocol import Protocol
from headlab.sweeps.options import MAX_SETTINGS, SweepOptions

DEFAULT_HEADS = "table1"
MAX_CONFIG_BYTES = 1_000_000
DRAWING = (*options_of(Protocol), "episodes", "seed")  # what a replayed file has settled


@dataclass(frozen=True)
class Request:
    heads: list[Any]
    optional: list[str]  # the heads to leave out, saying so, where a store cannot serve them
    options: SweepOptions

    def to_toml(self) -> str:
        """All of it, less where it was run, as a file for `--config`."""
        import tomli_w

        omitted = ("device", "scheduler", *(DRAWING if self.options.replay else ()))
        options = asdict(self.options).items()
        kept = {key: value for key, value in options if value is not None and key not in omitted}
        specs = [os.fspath(head) for head in self.heads if isinstance(head, str | os.PathLike)]
        return tomli_w.dumps({"heads": specs, "optional": self.optional} | kept)


def presets() -> dict[str, str]:
    """The text of each preset, by name."""
    found = sorted(files("headlab.sweeps.presets").iterdir(), key=lambda file: file.name)
    tomls = (file for file in found if file.name.endswith(".toml"))
    return {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in tomls}


def preset_text(name: str) -> str:
    known = presets()
    if name not in known:
        raise unknown("preset", name, known)
    return known[name]


def resolve(
    heads: Iterable[Any],
    preset: str | None,
    config: str | os.PathLike[str] | None,
    typed: Mapping[str, Any],
) -> Request:
    """Typed options override a file's, and typed heads follow its heads."""
    if preset is not None and config is not None:
        raise HeadlabError("Give --preset or --config, and not both. A preset can be copied.")
    if config is not None:
        if Path(config).is_file() and Path(config).stat().st_size > MAX_CONFIG_BYTES:
            raise HeadlabError(f"{config} is past the limit of {MAX_CONFIG_BYTES:,} bytes.")
        listed, optional, values = _parse(read_text(Path(config)), str(config))
        if not listed and not values:
            raise HeadlabError(f"{config} names no heads and no options.")
    else:
        listed, optional, values = _parse("" if preset is None else preset_text(preset), "A preset")
    given = _shaped(typed)
    given["head_defaults"] = values.get("head_defaults", []) + given.get("head_defaults", [])
    options = build(SweepOptions, values | given, "sweep")
    if options.replay and (clashing := [name for name in DRAWING if name in given]):
        raise HeadlabError(f"Replayed episodes have their own {listing(clashing)}. Drop those.")
    if not 0 < len(options.ways) * len(options.shots) <= MAX_SETTINGS:
        raise HeadlabError(f"Ways and shots must make between 1 and {MAX_SETTINGS:,} settings.")
    heads = list(heads)
    if not listed and not heads:
        listed, optional, _ = _parse(preset_text(DEFAULT_HEADS), "A preset")
    return Request(listed + heads, [spec for spec in optional if spec not in heads], options)


def _parse(text: str, source: str) -> tuple[list[str], list[str], dict[str, Any]]:
    try:
        content = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise HeadlabError(f"{source} is not valid TOML: {error}.") from None
    try:
        known = ["heads", "optional", *options_of(SweepOptions)]
        for key in content:
            if key.replace("-", "_") not in known:
                raise unknown("key", key, known)
        heads, optional = (_specs(content.pop(key, []), key) for key in ("heads", "optional"))
        values = _shaped(content)
        build(SweepOptions, values, "sweep")
    except HeadlabError as error:
        raise HeadlabError(f"In {source}: {error}") from None
    return heads, optional, values


def _specs(value: Any, key: str) -> list[str]:
    specs = value if isinstance(value, list) else [value]
    if not all(isinstance(spec, str) for spec in specs):
        raise HeadlabError(f'{key} takes SPECs in quotes, such as ["lr:C=1,10"], but got {value}.')
    return specs


def _shaped(values: Mapping[str, Any]) -> dict[str, Any]:
    """With paths as text, and a list for each option that takes one, however it was written."""
    known, shaped = options_of(SweepOptions), {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name in shaped:
            raise HeadlabError(f"Option {name} is given twice.")
        if name in known and typing.get_origin(known[name].type) is tuple:
            shaped[name] = [_entry(entry, name in DRAWING) for entry in _entries(value)]
        else:
            shaped[name] = _entry(value, numeric=False)
    return shaped


def _entries(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return [f"{key}={entry}" for key, entry in value.items()]
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, Iterable) else [value]


def _entry(value: Any, numeric: bool) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return parse_scalar(str(value).strip()) if numeric else value
