"""Decoding, training and extraction under faults."""

import resource
import subprocess
import sys

from tests.faults.harness import limited
from tests.helpers import REPOSITORY


def test_a_huge_image_is_refused_under_a_memory_cap(tmp_path):
    from PIL import Image

    Image.new("1", (30_000, 30_000)).save(tmp_path / "huge.png")
    code = "import sys; from backbone.data.decoding import *; decode(sys.argv[1], Geometry(32))"
    cap = limited(resource.RLIMIT_DATA, 2**29)
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "huge.png"],
        cwd=REPOSITORY,
        preexec_fn=cap,
        capture_output=True,
        text=True,
    )
    assert "pixels" in done.stderr.splitlines()[-1] and "MemoryError" not in done.stderr
