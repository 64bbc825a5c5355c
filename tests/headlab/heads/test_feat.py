from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax

import headlab
from cache.draws.sampler import Shape
from cache.fingerprints import fingerprint
from cache.layout import Items, Provenance
from cache.writer import BlockWriter, writing
from headlab.evaluation.preparing import prepare
from headlab.heads.feat import FeatNetwork
from headlab.metatraining.tasks import TaskSource
from tests.headlab.heads.comparing import (
    assert_agrees,
    batches,
    class_means,
    episodes_of,
    squared_distances,
)
from tests.helpers import clusters


def shaken(network):
    random = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=random)
    return network.eval()


def adapt(network, members):
    saved = {name: np.float64(value) for name, value in network.state_dict().items()}
    root = np.sqrt(members.shape[1])
    q, k, v = np.split(root * members @ saved["project.weight"].T, 3, axis=1)
    x = (
        root * members
        + softmax(q @ k.T / root, 1) @ v @ saved["output.weight"].T
        + saved["output.bias"]
    )
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    return (x * saved["norm.weight"] + saved["norm.bias"]) / root


def reference(network):
    def logits(support, labels, query):
        centres = adapt(network, class_means(support, labels))
        return -squared_distances(query, centres) / network.temperature.item()

    return logits


@pytest.mark.parametrize("shape", ["1-shot", "uneven"])
def test_scores_are_distances_to_the_means_after_attention(shape):
    head = prepare(headlab.as_head("feat:steps=0:val_episodes=1"), episodes_of(shape))
    assert_agrees(head, reference(shaken(head.network)), episodes_of(shape))


@pytest.mark.parametrize(("shape", "ways"), [("1-shot", 5), ("1-shot", None), ("uneven", None)])
def test_the_module_gives_those_logits_and_an_auxiliary_loss_on_each_class_as_a_set(shape, ways):
    episodes, network = episodes_of(shape, count=1), shaken(FeatNetwork(27, 0.3, 0.1, ways=ways))
    [batch], answers = batches(episodes), episodes.query_labels.astype(np.int64)
    answers = answers[:, : batch.queries]
    arrays = batch.support, batch.support_labels, batch.query, answers
    tensors, (support, labels, query, answers) = map(torch.tensor, arrays), (a[0] for a in arrays)
    tensors = list(tensors)
    logits = network(*tensors[:3])[0].detach()
    np.testing.assert_allclose(logits, reference(network)(support, labels, query), atol=2e-5)
    images, classes = np.vstack([support, query]), np.hstack([labels, answers])
    centres = np.stack(
        [adapt(network, images[classes == way]).mean(0) for way in range(batch.ways)]
    )
    log_p = log_softmax(-squared_distances(images, centres) / 0.3, axis=1)
    expected = -0.1 * log_p[np.arange(len(images)), classes].mean()
    assert network.auxiliary_loss(*tensors).item() == pytest.approx(expected, rel=1e-4)


def test_told_its_ways_it_trains_without_reading_a_value_on_the_host():
    with torch.device("meta"):  # whose tensors have no values
        network, rows, labels = FeatNetwork(8, ways=3), torch.ones(2, 6, 8), torch.ones(2, 6).long()
    with patch("torch.autocast"):  # which knows no such device
        assert network(rows, labels, rows).shape == (2, 6, 3)
        assert network.auxiliary_loss(rows, labels, rows, labels).shape == ()


def test_its_training_loss_is_the_modules_also_on_uneven_tasks():
    episodes = episodes_of("1-shot")
    head = prepare(headlab.as_head("feat:steps=0:val_episodes=1"), episodes)
    network, shape = shaken(head.network), Shape(4, 4, 1, 5, 3)
    tasks = TaskSource(episodes.features, np.arange(20), shape, 0, False).apart(1, 2)
    assert len(set(tasks.shots)) > 1
    expected = torch.nn.functional.cross_entropy(network(*tasks[:3]).mT, tasks.query_labels)
    torch.testing.assert_close(
        head.loss(network, tasks), expected + network.auxiliary_loss(*tasks[:4])
    )


def test_a_head_that_was_tuned_with_the_backbone_is_used_even_with_no_base_classes(tmp_path):
    network, (raw, labels) = shaken(FeatNetwork(32, temperature=0.5)), clusters()
    extras = {f"head.{name}": value.numpy() for name, value in network.state_dict().items()}
    items = Items([str(row) for row in range(len(labels))], labels, list("abcdefghij"))
    made = {"provenance": Provenance("clusters", "tuned", fingerprint(raw)), "extras": extras}
    with writing(tmp_path / "s.zarr", {"test": items}, views=1, dim=32, **made) as blocks:
        for block in blocks:
            BlockWriter(tmp_path / "s.zarr").write(block, raw[:, block.rows])
    episodes = headlab.sample_episodes(headlab.load(tmp_path / "s.zarr"), shots=2, episodes=3)
    assert_agrees("feat", reference(network), episodes)
    with pytest.raises(headlab.HeadlabError, match="needs base classes"):
        headlab.evaluate("feat:retrain=true", episodes)
