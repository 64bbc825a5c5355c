"""SimpleShot (Wang et al., 2019): centre on the base classes, normalise, take the nearest mean."""

import numpy as np

from headlab.contract.compiled import MeansHead
from headlab.episodes.batch import Batch
from headlab.episodes.features import Features
from headlab.episodes.table import ROWS_AT_ONCE, Table
from headlab.heads.proto import Proto


class SimpleShot(MeansHead):
    """Nearest class mean, after centring on the base classes and normalising."""

    name = "simpleshot"
    needs_base = True

    def prepare(self, base: Features | None, validation: Features | None) -> None:
        assert base is not None
        table = self.base_table(base)
        # One long float32 sum would lose digits, and a float64 copy would treble the memory.
        parts = (slice(at, at + ROWS_AT_ONCE) for at in range(0, table.rows, ROWS_AT_ONCE))
        sums = [table.norms[0, part] @ table.embeddings[part] for part in parts]
        self.base_mean = (np.sum(sums, 0, np.float64) / table.rows).astype(np.float32)

    def base_table(self, base: Features) -> Table:
        return base.table

    def scores(self, batch: Batch) -> np.ndarray:
        return Proto().scores(batch.mapped(self.centred))

    def centred(self, rows: np.ndarray, norms: np.ndarray) -> np.ndarray:
        moved = rows - self.base_mean / norms[:, None]  # the raw difference, over the row's norm
        moved /= np.sqrt(np.maximum(np.vecdot(moved, moved), 1e-24))[:, None]
        return moved
