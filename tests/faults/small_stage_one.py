"""For the harness's forks alone: stage one's imports, and a demo that is over in a second."""

from dataclasses import replace
from functools import partial

import torch._dynamo  # noqa: F401  (every optimiser imports it)

import headlab.report.page
import headlab.workflows.growing
import headlab.workflows.lifelong
import headlab.workflows.validation  # noqa: F401
from headlab.workflows import demo

demo.write_glyphs = partial(demo.write_glyphs, characters=demo.CHARACTERS[:25], each=20)
demo.TRAINING = replace(demo.TRAINING, epochs=None, steps=2, batch_size=8, validations=1)
demo.HEADS = ("cosine",)
