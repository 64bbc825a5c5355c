"""import-features and join as whole processes, beside NumPy and pandas scripts.

python -m benchmarks.importing
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.timing import command, machine, seconds

SHAPES = [(2_000, 64), (200_000, 512)]
CSV_ROWS = 20_000  # at most
TRIALS = 2

SAVE = """
norms = np.linalg.norm(features, axis=1)
np.savez(sys.argv[-1], embeddings=features / norms[:, None], norms=norms, labels=labels, ids=ids)
"""
FROM_NPZ = """
import sys, numpy as np
features, labels, ids = map(np.load(sys.argv[1]).get, ("features", "labels", "ids"))
"""
FROM_CSV = """
import sys, numpy as np, pandas as pd
table = pd.read_csv(sys.argv[1])
labels, ids = table.pop("label"), table.pop("id").to_numpy(str)
features = table.to_numpy(np.float32)
"""
JOIN = """
import sys, numpy as np
first, second = map(np.load, sys.argv[1:3])
labels, ids = first["labels"], first["ids"]
row_of = {name: row for row, name in enumerate(second["ids"].tolist())}
rows = [row_of[name] for name in ids.tolist()]
features = np.hstack([first["embeddings"], second["embeddings"][rows]])
"""


def write_inputs(folder, count, dim):
    """The same items in order, shuffled, and as a table."""
    random = np.random.default_rng(0)
    features, labels = random.standard_normal((count, dim), np.float32), np.arange(count) % 100
    ids = np.array([f"{label}/{row}.jpg" for row, label in enumerate(labels)])
    for name, rows in (("first", slice(None)), ("second", random.permutation(count))):
        np.savez(
            folder / f"{name}.npz", features=features[rows], labels=labels[rows], ids=ids[rows]
        )
    columns = {"id": ids, "label": labels} | {f"f{at}": features[:, at] for at in range(dim)}
    table = pa.table({name: values[:CSV_ROWS] for name, values in columns.items()})
    csv.write_csv(table, folder / "table.csv", csv.WriteOptions(quoting_style="none"))


def compare(title, folder, name, inputs, script, script_inputs):
    ours, megabytes = min(
        command(title.split()[0], *inputs, "--out", f"{name}-{trial}.zarr", cwd=folder)
        for trial in range(TRIALS)
    )
    line = [sys.executable, "-c", script + SAVE, *script_inputs, f"{name}-plain.npz"]
    plain = seconds(lambda: subprocess.run(line, cwd=folder, check=True), TRIALS, False)
    print(f"{title}: {ours:.2f} s in {megabytes:,.0f} MB; the script {plain:.2f} s", flush=True)


def main():
    print(machine())
    for count, dim in SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_inputs(folder, count, dim)
            for name, file, rows, script in (
                ("first", "first.npz", count, FROM_NPZ),
                ("second", "second.npz", count, FROM_NPZ),
                ("table", "table.csv", min(count, CSV_ROWS), FROM_CSV),
            ):
                title = f"import-features {file}, {rows:,} x {dim}"
                compare(title, folder, name, [file], script, [file])
            stores, plain = (
                ["first-0.zarr", "second-0.zarr"],
                ["first-plain.npz", "second-plain.npz"],
            )
            compare(f"join of the two, {count:,} x {dim}", folder, "both", stores, JOIN, plain)


if __name__ == "__main__":
    main()
