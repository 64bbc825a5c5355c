"""Few-shot classification on stored features. Each name loads what it needs on first use."""

import importlib
import importlib.util
from typing import Any

__version__ = "0.1.0"

_ground_floor = importlib.util.find_spec("cache")
if _ground_floor and not (
    _ground_floor.submodule_search_locations and importlib.util.find_spec("cache.fingerprints")
):
    raise ImportError(
        f"{_ground_floor.origin or 'A folder named cache'} hides headlab's own `cache` package. "
        "Rename it, or run Python from another folder."
    )

_HOMES = {
    "cache.errors": ["HeadlabError"],
    "cache.options": ["option"],
    "headlab.classifier": ["FewShotClassifier"],
    "headlab.contract.adapters": ["declare"],
    "headlab.contract.checking": ["check_head"],
    "headlab.contract.head": ["Head", "LinearHead"],
    "headlab.contract.spec": ["as_head"],
    "headlab.episodes.batch": ["Batch"],
    "headlab.episodes.features": ["Features", "load"],
    "headlab.episodes.protocol": ["Protocol"],
    "headlab.episodes.sampling": ["Episodes", "sample_episodes"],
    "headlab.episodes.saving": ["load_episodes"],
    "headlab.evaluation.result": ["Result", "evaluate"],
    "headlab.sweeps.comparing": ["compare"],
    "headlab.sweeps.sweep": ["sweep_heads"],
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'headlab' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
