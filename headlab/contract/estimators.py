"""Any scikit-learn classifier as a head. It holds the GIL, so episodes go to worker processes."""

from collections.abc import Mapping
from multiprocessing import current_process
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from threading import Lock, current_thread, main_thread
from typing import Any
from weakref import WeakKeyDictionary, finalize

import numpy as np
from joblib.externals.loky import get_reusable_executor
from sklearn import clone

from cache.draws.sampler import Shape
from cache.errors import HeadlabError, unknown
from headlab.contract.fitting import fit_each, fit_rows
from headlab.contract.head import Head
from headlab.episodes.batch import Batch
from headlab.episodes.table import Table
from headlab.threads import thread_count

ONE_THREAD_EACH = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_files: WeakKeyDictionary[Table, Path] = WeakKeyDictionary()
_saving = Lock()


def _file_of(table: Table) -> Path:
    """The rows in a file that lasts as long as the table. Workers map it, and get row numbers."""
    with _saving:
        if table not in _files:
            file = Path(mkdtemp(prefix="headlab-"), "rows.npy")
            finalize(table, rmtree, file.parent, ignore_errors=True)
            np.save(file, table.embeddings)
            _files[table] = file
        return _files[table]


class EstimatorHead(Head):
    """Fits a fresh copy of `estimator` to each episode, and follows its `predict`."""

    threadsafe = True
    threads_per_core = 2  # so that each worker has its next job waiting

    def estimator(self) -> Any:
        raise NotImplementedError

    def scores(self, batch: Batch) -> np.ndarray:
        estimator, labels = self.estimator(), batch.support_labels
        margins = bool(self.setting.protocol.open_ways)  # they take time, and serve only the AUROC
        # The main thread scores only when no other does, and a Dask worker may start no processes.
        if current_thread() is main_thread() or current_process().daemon:
            return fit_each(estimator, batch.support, labels, batch.query, margins)
        support = _file_of(batch.support_table), batch.support_rows
        query = _file_of(batch.query_table), batch.query_rows
        workers = get_reusable_executor(thread_count(), timeout=60, env=ONE_THREAD_EACH)
        return workers.submit(fit_rows, estimator, support, labels, query, margins).result()

    def block_size(self, shape: Shape, dim: int) -> int:
        return min(16, super().block_size(shape, dim))


class GivenEstimator(EstimatorHead):
    """A user's classifier or pipeline."""

    template: Any

    @classmethod
    def of(cls, given: Any, options: Mapping[str, Any]) -> "GivenEstimator":
        """From an estimator or its class. Options are as `set_params` names them."""
        try:
            template = clone(given() if isinstance(given, type) else given)
        except (TypeError, RuntimeError) as error:
            raise HeadlabError(
                f"{given!r} cannot be copied as a scikit-learn classifier: {error} "
                "Give an instance of a class that derives from BaseEstimator."
            ) from error
        known = template.get_params()
        for name in options.keys() - known.keys():
            raise unknown(f"{type(template).__name__} option", name, known)
        unseeded = [
            key for key, value in known.items() if key.endswith("random_state") and value is None
        ]
        head = cls(
            template=clone(template).set_params(**dict.fromkeys(unseeded, 0) | dict(options))
        )
        head.spec = " ".join(repr(template.set_params(**options)).split())
        if hasattr(head.template, "predict_proba"):
            vars(head)["scores_are"] = "probabilities"
        # Many break ties, or draw random numbers, by class order; scikit-learn promises nothing.
        vars(head)["class_order_dependent"] = True
        return head

    def estimator(self) -> Any:
        return self.template
