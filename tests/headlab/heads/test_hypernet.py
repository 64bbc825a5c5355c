import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax, softmax

import headlab
from headlab.evaluation.preparing import prepare
from headlab.metatraining.tasks import TaskSource
from tests.headlab.heads.comparing import assert_agrees, batches, class_means, episodes_of, unit

UNTRAINED = "steps=0:val_episodes=1:precision=float32"


def shaken(spec, episodes):
    """A prepared head in which no parameter is still at its neutral start."""
    head = prepare(headlab.as_head(f"{spec}:{UNTRAINED}"), episodes)
    random = torch.Generator().manual_seed(0)
    for parameter in head.network.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=random)
    return head


def reference(head):
    """Equations 1 to 3 in float64, with classes as columns as in the paper."""
    saved = {name: np.float64(value) for name, value in head.network.state_dict().items()}

    def encoder_layer(x, number):
        def tensor(name):
            return saved[f"generator.body.{number}.{name}"]

        def affine(prefix, x):
            return tensor(f"{prefix}weight") @ x + tensor(f"{prefix}bias")[:, None]

        def norm(name, x):
            standard = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
            return tensor(f"{name}.weight")[:, None] * standard + tensor(f"{name}.bias")[:, None]

        parts = np.split(affine("self_attn.in_proj_", norm("norm1", x)), 3)
        heads = zip(*(np.split(part, head.attention_heads) for part in parts), strict=True)
        attended = np.vstack([v @ softmax(k.T @ q / np.sqrt(len(q)), axis=0) for q, k, v in heads])
        x = x + affine("self_attn.out_proj.", attended)
        return x + affine("linear2.", np.maximum(affine("linear1.", norm("norm2", x)), 0))

    def logits(support, labels, query):
        c, root = class_means(support, labels), np.sqrt(support.shape[1])
        x = root * saved["generator.w1"] @ np.vstack([unit(c).T, np.linalg.norm(c, axis=1) - 1])
        for number in range(head.layers):
            x = encoder_layer(x, number)
        p_hat = saved["generator.w2"] @ x / root
        w, b = p_hat[:-1], p_hat[-1]
        if head.constrain:
            w, b = unit(w.T).T, expit(b)
        return np.exp(saved["log_scale"]) * (query @ w - b)

    return logits


@pytest.mark.parametrize(
    "spec",
    [
        "hypernet",
        "hypernet-paper:width=16",
        "hypernet-paper:width=96:constrain=false:start=xavier",
        "hypernet:layers=2:attention_heads=4",
    ],
)
@pytest.mark.parametrize("shape", ["1-shot", "uneven"])
def test_scores_follow_the_papers_equations(spec, shape):
    head = shaken(spec, episodes_of(shape))
    assert_agrees(head, reference(head), episodes_of(shape), tolerance=1e-4)


def test_bfloat16_scores_stay_close_and_equivariant(monkeypatch):
    episodes = episodes_of("1-shot", count=8)
    head = shaken("hypernet", episodes)
    monkeypatch.setattr(type(head), "dtype", torch.bfloat16)
    assert_agrees(head, reference(head), episodes, tolerance=0.01 * head.scale)
    headlab.check_head(head, episodes)


@pytest.mark.parametrize("tasks", [1, 3])
def test_the_loss_adds_each_tasks_mean_outlier_loss(tasks):
    episodes = episodes_of("1-shot")
    head = shaken("hypernet:outlier_weight=0.7", episodes)
    drawn = TaskSource(episodes.features, np.arange(20), episodes.shape, 0, True).apart(0, tasks)
    support, labels, query, answers = (part.numpy() for part in drawn[:4])
    expected, logits = 0, reference(head)
    for m in range(tasks):
        log_p = [log_softmax(logits(support[m], labels[m], each), axis=1) for each in query]
        expected -= log_p.pop(m)[np.arange(75), answers[m]].mean() / tasks
        expected -= 0.7 * np.mean(log_p or 0) / tasks
    assert head.loss(head.network, drawn).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "spec", ["hypernet-paper:width=28", "hypernet", "hypernet:body=gnn:residual=true"]
)
def test_step_0_is_cosine_at_1_shot(spec):
    episodes = episodes_of("1-shot")
    head, [batch] = (
        prepare(headlab.as_head(f"{spec}:steps=0:val_episodes=1"), episodes),
        batches(episodes),
    )
    cosines = headlab.as_head("cosine").scores(batch)
    np.testing.assert_allclose(head.scores(batch) / head.scale + 0.5, cosines, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "equivariant", "in_context"),
    [
        ("transformer", True, True),
        ("linear", True, False),
        ("conv1d", False, True),
        ("bilstm", False, True),
        ("gnn", True, True),
    ],
)
def test_bodies_have_the_properties_of_table_8(body, equivariant, in_context):
    episodes = episodes_of("1-shot")
    head, [batch] = shaken(f"hypernet:body={body}", episodes), batches(episodes)
    support, labels, query = batch.support, batch.support_labels, batch.query
    scores = head.scores(batch)
    reversed_scores = head.scores(headlab.Batch.of(support, 4 - labels, query))[..., ::-1]
    assert np.allclose(scores, reversed_scores, atol=1e-4) == equivariant
    assert head.class_order_dependent != equivariant
    support[:, 0] = query[:, 0]
    replaced = head.scores(headlab.Batch.of(support, labels, query))
    assert np.allclose(scores[..., 1:], replaced[..., 1:], atol=1e-4) != in_context


def test_the_gnn_hears_the_other_classes_by_their_edge_scores():
    [gnn] = shaken("hypernet:body=gnn", episodes_of("1-shot")).network.generator.body
    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
    for node, output in enumerate(gnn(x[None])[0]):
        others = x[torch.arange(4) != node]
        heard = gnn.edge((x[node] - others).abs())[:, 0].softmax(0) @ others
        torch.testing.assert_close(output, gnn.node(torch.cat([x[node], heard])))


@pytest.mark.parametrize(
    "switch",
    ["body=linear", "body=conv1d", "body=bilstm:residual=true", "body=gnn", "attention_heads=2"],
)
def test_every_body_trains_and_keeps_the_contract(switch):
    spec = f"hypernet:{switch}:steps=6:validations=1:val_episodes=10:learning_rate=0.01"
    headlab.check_head(spec, episodes_of("1-shot", count=8))


@pytest.mark.parametrize(("shots", "millions"), [(1, 13.9), (5, 53.0)])
def test_the_papers_network_has_the_papers_size(shots, millions):
    head = headlab.as_head("hypernet-paper", train_shots=shots)
    with torch.device("meta"):
        network = head.new_network(640, 64)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize("ways", [2, 4])
def test_logistic_regression_from_the_output_ends_at_lr(ways):
    episodes = headlab.sample_episodes(episodes_of("1-shot").features, ways, 3, episodes=3)
    [batch], gaps = batches(episodes), []
    target = softmax(headlab.as_head("lr:C=2").scores(batch), axis=2)
    for steps in (0, 10, 1000):
        head = shaken(f"hypernet:lr_C=2:lr_steps={steps}", episodes)
        gaps.append(np.abs(softmax(head.scores(batch), axis=2) - target).max())
    assert gaps[0] > gaps[1] > 0.01 and gaps[2] < 1e-3


def test_training_beats_cosine_on_novel_classes():
    episodes = episodes_of("1-shot", count=300)
    spec = "hypernet:steps=100:validations=2:val_episodes=100:learning_rate=0.002"
    ours, cosine = (headlab.evaluate(head, episodes).accuracy for head in (spec, "cosine"))
    assert ours > cosine + 3
