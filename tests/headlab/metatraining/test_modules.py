import numpy as np
import pytest
import torch
from torch import nn

import headlab
from cache.tensors import fingerprint_tensors
from headlab.evaluation.preparing import prepare
from tests.helpers import clusters

QUICK = {"steps": 4, "validations": 1, "val_episodes": 10}


class Nearest(nn.Module):
    def forward(self, support, labels, query):
        members = nn.functional.one_hot(labels).float().mT
        return -10 * torch.cdist(query, members @ support / members.sum(2, keepdim=True)) ** 2


class Mapped(Nearest):
    def __init__(self, dim, width=32):
        super().__init__()
        self.map = nn.Linear(dim, width) if dim else nn.LazyLinear(width)

    def forward(self, support, labels, query):
        return super().forward(self.map(support), labels, self.map(query))


@pytest.fixture(scope="module")
def episodes(store):
    return headlab.sample_episodes(headlab.load(store), episodes=100)


def test_a_short_module_learns_with_little_tuning(episodes):
    head = headlab.evaluate(headlab.as_head(Mapped, steps=150, val_episodes=100), episodes).head
    first, *_, last = head.training_curve
    assert last["val_accuracy"] > first["val_accuracy"] + 5


def test_options_go_to_the_constructor_or_else_to_the_loop(episodes):
    head = headlab.evaluate(headlab.as_head(Mapped, width=7, **QUICK), episodes).head
    assert head.network.map.weight.shape == (7, 32) and head.training_curve[-1]["step"] == 4
    with pytest.raises(headlab.HeadlabError, match="Did you mean 'width'"):
        headlab.as_head(Mapped, widht=7)


@pytest.mark.parametrize("dim", [32, None])
def test_an_instance_is_trained_as_a_copy(dim, episodes):
    module = Mapped(dim)
    before = dim and fingerprint_tensors(module.state_dict())
    head = headlab.evaluate(headlab.as_head(module, **QUICK), episodes).head
    assert head.network is not module and head.network.map.weight.shape == (32, 32)
    assert before == (dim and fingerprint_tensors(module.state_dict()))


def test_a_module_without_parameters_needs_no_base_classes():
    raw, labels = clusters()
    episodes = headlab.sample_episodes(headlab.Features(raw, labels), shots=3, episodes=20)
    ours, theirs = (headlab.evaluate(head, episodes).predictions for head in ("proto", Nearest))
    assert np.array_equal(ours, theirs)
    with pytest.raises(headlab.HeadlabError, match="needs base classes"):
        headlab.evaluate(Mapped, episodes)


def test_the_auxiliary_loss_is_added(episodes):
    class Burdened(Mapped):
        def auxiliary_loss(self, support, labels, query, query_labels):
            assert query_labels.shape == query.shape[:2]
            return torch.tensor(7.0)

    plain, burdened = (prepare(headlab.as_head(m, **QUICK), episodes) for m in (Mapped, Burdened))
    assert burdened.training_curve[1]["loss"] == pytest.approx(plain.training_curve[1]["loss"] + 7)


def test_a_users_module_is_never_kept_for_reuse(episodes, tmp_path):
    prepare(headlab.as_head(Mapped, **QUICK), episodes, folder=tmp_path)
    assert not any(tmp_path.iterdir())


def test_logits_of_the_wrong_shape_are_named(episodes):
    class Turned(Mapped):
        def forward(self, *episode):
            return super().forward(*episode).mT

    with pytest.raises(headlab.HeadlabError, match=r"\[10, 75, 5\], but got \[10, 5, 75\]"):
        headlab.evaluate(headlab.as_head(Turned, **QUICK), episodes)


def test_a_trained_module_keeps_the_contract():
    headlab.check_head(headlab.as_head(Mapped, **QUICK))
