"""What a sweep is asked to do, from a preset, a TOML file and what was typed."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from cache.errors import HeadlabError, listing, unknown
from cache.options import converted, options_of
from cache.tables import read_text
from headlab.episodes.protocol import Protocol
from headlab.sweeps.options import SweepOptions

DEFAULT_HEADS = "table1"
MAX_CONFIG_BYTES = 1_000_000
DRAWING = (*options_of(Protocol), "episodes", "seed")  # what a replayed file has settled
Content = tuple[list[str], list[str], dict[str, Any]]  # a file's heads, optional heads and options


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
    listed, optional, values = _preset(preset) if config is None else _read(Path(config))
    given = converted(SweepOptions, typed, "sweep")
    given["head_defaults"] = values.get("head_defaults", ()) + given.get("head_defaults", ())
    options = SweepOptions(**values | given)
    if options.replay and (clashing := [name for name in DRAWING if name in given]):
        raise HeadlabError(f"Replayed episodes have their own {listing(clashing)}. Drop those.")
    heads = list(heads)
    if not listed and not heads:
        listed, optional, _ = _preset(DEFAULT_HEADS)
    return Request(listed + heads, [spec for spec in optional if spec not in heads], options)


def _preset(name: str | None) -> Content:
    return _parse("" if name is None else preset_text(name))


def _read(path: Path) -> Content:
    if path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES:
        raise HeadlabError(f"{path} is past the limit of {MAX_CONFIG_BYTES:,} bytes.")
    text = read_text(path)
    try:
        content = _parse(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise HeadlabError(f"{path} is not valid TOML: {error}.") from None
    except HeadlabError as error:
        raise HeadlabError(f"In {path}: {error}") from None
    if not any(content):
        raise HeadlabError(f"{path} names no heads and no options.")
    return content


def _parse(text: str) -> Content:
    table, known = tomllib.loads(text), ["heads", "optional", *options_of(SweepOptions)]
    for key in table:
        if key.replace("-", "_") not in known:
            raise unknown("key", key, known)
    heads, optional = (_specs(table.pop(key, []), key) for key in ("heads", "optional"))
    return heads, optional, converted(SweepOptions, table)


def _specs(value: Any, key: str) -> list[str]:
    specs = value if isinstance(value, list) else [value]
    if not all(isinstance(spec, str) for spec in specs):
        raise HeadlabError(f'{key} takes SPECs in quotes, such as ["lr:C=1,10"], but got {value}.')
    return specs
