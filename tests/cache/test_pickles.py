import os
import pickle

import numpy as np
import pytest
import torch

from cache.errors import HeadlabError
from cache.pickles import load_pickle, load_torch


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_and_scalars_survive_every_protocol(protocol, tmp_path):
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["é", "bc"]), np.float32(1.5)]
    (tmp_path / "x").write_bytes(pickle.dumps(arrays, protocol))
    for found, saved in zip(load_pickle(tmp_path / "x"), arrays, strict=True):
        assert np.array_equal(found, saved)


@pytest.mark.parametrize(("save", "load"), [(pickle.dump, load_pickle), (torch.save, load_torch)])
def test_named_code_is_refused_without_being_run(save, load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with (tmp_path / "x").open("wb") as file:
        save(MakesFolder(), file)
    with pytest.raises(HeadlabError, match="mkdir"):
        load(tmp_path / "x")
    assert not (tmp_path / "ran").exists()
