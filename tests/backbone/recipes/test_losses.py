"""Each recipe's loss against its formula, written out image by image."""

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, cosine_similarity, kl_div, normalize

from backbone.networks.loading import load_backbone
from backbone.training.stepping import Stepper
from tests.backbone.toys import prepared, toy_data, toy_network

DATA = toy_data()
BASE = DATA.splits["train"]


def prepare(source=None, head=None, **values):
    if source is None:
        source = load_backbone(toy_network(), 16)
        source.history.base_classes.extend(BASE.items.class_names)
        source.beside = {"classifier.weight": torch.randn(6, 32), "classifier.bias": torch.randn(6)}
    job = prepared(source, DATA, head, **values)
    return job, job.batches().at(0)


def in_evaluation(**values):
    job, batch = prepare(**values)
    return job.recipe.eval(), job.viewer(batch.pixels), batch.labels


def mean(values):
    return torch.stack(list(values)).mean()


def test_rotation_reads_the_turn_from_the_class_logits():
    recipe, images, labels = in_evaluation(recipe="rotation")
    terms = []
    for image, label in zip(images, labels, strict=True):
        for turn in range(4):
            logits = recipe.classifier(recipe.network(image.rot90(turn, (1, 2))[None]))[0]
            told = binary_cross_entropy(recipe.rot_classifier(logits).sigmoid(), torch.eye(4)[turn])
            terms.append(-logits.log_softmax(0)[label] + 2 * told)
    torch.testing.assert_close(recipe(images, labels), mean(terms))


@pytest.mark.parametrize(
    ("mapping", "metric", "dim"), [("project", (32, 64), 32), ("lift", None, 64)]
)
def test_shot_free_takes_a_softmax_over_each_episodes_identities(mapping, metric, dim):
    recipe, images, labels = in_evaluation(
        recipe="shot-free",
        batch_size=2,
        train_ways=3,
        identity_width=2,
        identity_map=mapping,
        entropy_weight=0.7,
        scale_decay=0.01,
    )
    extras, features = recipe.extras(), recipe.network(images)
    assert features.shape[1] == dim and extras["shot_free_identities"].shape == (6, 64)
    assert getattr(extras.get("shot_free_metric"), "shape", None) == metric
    identities = extras["shot_free_identities"] @ extras.get("shot_free_metric", torch.eye(64)).T
    terms = []
    for episode, embeddings in zip(labels, features.chunk(2), strict=True):
        classes = episode.unique()
        for label, z in zip(episode, embeddings, strict=True):
            p = (10 * cosine_similarity(z[None], identities[classes])).softmax(0)
            terms.append(-p[classes == label][0].log() - 0.7 * (p * p.log()).sum())
    torch.testing.assert_close(recipe(images, labels), mean(terms) + 0.01 / 2 * 10**2)


def test_protonet_scores_queries_by_distance_to_the_support_means():
    recipe, images, labels = in_evaluation(recipe="episodic", train_ways=3, train_shots=2)
    unit, labels_of = normalize(recipe.network(images)), labels[0]
    classes = labels_of.unique()
    means = torch.stack([unit[:6][labels_of[:6] == each].mean(0) for each in classes])
    log_p = (-10 * torch.cdist(unit[6:], means) ** 2).log_softmax(1)
    expected = -log_p[labels_of[6:, None] == classes].mean()
    torch.testing.assert_close(recipe(images, labels), expected)


def test_a_head_adds_its_auxiliary_loss():
    class Undecided(nn.Module):
        def forward(self, support, labels, query):
            return torch.zeros(*query.shape[:2], 3)

        def auxiliary_loss(self, support, labels, query, query_labels):
            return query_labels.float().mean()

    recipe, images, labels = in_evaluation(
        recipe="episodic", train_ways=3, head=lambda *_: Undecided()
    )
    torch.testing.assert_close(recipe(images, labels), torch.tensor(3.0).log() + 1)


@pytest.mark.parametrize(("name", "temperature"), [("distill", 4), ("skd", 2)])
def test_students_follow_a_teacher_that_stays_as_it_was(name, temperature):
    recipe, images, labels = in_evaluation(recipe=name)
    taught = recipe.classifier(recipe.network(images)).detach()  # the student starts as its teacher
    with torch.no_grad():
        for parameter in recipe.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    logits = recipe.classifier(recipe.network(images))
    softened = (logits / temperature).log_softmax(1), (taught / temperature).softmax(1)
    divergence = temperature**2 * kl_div(*softened, reduction="batchmean")
    if name == "distill":
        expected = 0.5 * divergence + 0.5 * nn.CrossEntropyLoss()(logits, labels)
    else:
        upside_down = recipe.classifier(recipe.network(images.flip(2, 3)))
        expected = divergence + 0.1 / 3 * (logits - upside_down).norm(dim=1).mean()
    torch.testing.assert_close(recipe(images, labels), expected)


@pytest.mark.parametrize(
    ("recipe", "source"),
    [("rotation", "resnet12-narrow"), ("shot-free", None), ("episodic", None), ("skd", None)],
)
def test_a_step_is_one_graph_that_reads_no_value_on_the_host(recipe, source):
    job, batch = prepare(source, recipe=recipe, batch_size=2, precision="bfloat16")
    stepper = Stepper(job.recipe, job.viewer)
    whole = torch.compile(stepper.loss, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=False):
        torch.manual_seed(0)
        compiled = whole(*batch)
    torch.manual_seed(0)
    torch.testing.assert_close(compiled, stepper.loss(*batch))
