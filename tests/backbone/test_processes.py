"""Under `torchrun`, all the processes stop together and for the same stated cause."""

import os
import subprocess

from tests.backbone.toys import TORCHRUN
from tests.helpers import REPOSITORY

SCRIPT = """
import os, pathlib, sys
from cache.errors import HeadlabError
from headlab.workflows.stage_one import extract, train
from tests.backbone.toys import options, toy_data, toy_network

folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
short = options()
with open(folder / f"{rank}.txt", "w") as log:
    for command, seed, out, given in [
        (train, rank, "unlike", short),
        (extract, rank, "unlike", {"run": short["run"]}),
        (train, 0, "mine", short),
        (extract, 0, "mine", {"run": short["run"]}),
        (train, 0, "diverging", options(learning_rate=1e9, validations=6)),
    ]:
        try:
            command(toy_data(), toy_network(seed), folder / out, **given)
        except HeadlabError as error:
            print(error, file=log)
"""


def test_every_process_gives_the_cause_of_a_refusal(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("mine")
    (tmp_path / "script.py").write_text(SCRIPT)
    finished = subprocess.run(
        [*TORCHRUN, tmp_path / "script.py", tmp_path],
        env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    leader, other = ((tmp_path / f"{rank}.txt").read_text().splitlines() for rank in (0, 1))
    causes = ["processes differ"] * 2 + ["left alone"] * 2 + ["diverged"]
    assert leader == other
    assert all(cause in line for cause, line in zip(causes, leader, strict=True))
