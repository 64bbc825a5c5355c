import pickle

import numpy as np
import pytest
import torch

import headlab
from cache.tensors import fingerprint_tensors
from headlab.evaluation.preparing import check, prepare
from headlab.metatraining import loop
from headlab.metatraining.tasks import TaskSource
from tests.helpers import write_store

QUICK = "steps=12:validations=3:val_episodes=20:learning_rate=0.01"


@pytest.fixture(scope="module")
def features(store):
    return headlab.load(store)


def trained(spec, features, folder=None, **protocol):
    episodes = headlab.sample_episodes(features, episodes=4, **protocol)
    return prepare(headlab.as_head(spec), episodes, "cpu", folder)


def weights(head):
    return fingerprint_tensors(head.network.state_dict())


@pytest.fixture
def steps_taken(monkeypatch):
    taken, step = [], loop.Loop.step
    monkeypatch.setattr(loop.Loop, "step", lambda *given: taken.append(1) or step(*given))
    return taken


def test_the_seed_alone_decides_and_torchs_generator_is_left_as_it_was(features):
    torch.manual_seed(1)
    before, first = torch.get_rng_state(), trained(f"feat:{QUICK}", features)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(2)
    assert trained(f"feat:{QUICK}", features).training_curve == first.training_curve
    assert trained(f"feat:{QUICK}:seed=1", features).training_curve != first.training_curve


def test_step_0_is_kept_when_training_only_harms_and_patience_ends_the_run(features):
    head = trained(
        "hypernet:steps=100:validations=50:learning_rate=3:patience=2:val_episodes=50", features
    )
    assert [point["step"] for point in head.training_curve] == [0, 2, 4]
    assert weights(head) == weights(trained("hypernet:steps=0:val_episodes=1", features))


def test_with_no_class_to_validate_on_the_last_step_is_kept(tmp_path, capsys):
    features = headlab.load(write_store(tmp_path / "s.zarr", {"train": 6, "test": 5}))
    head = trained(f"hypernet:{QUICK}", features)
    assert [point["val_accuracy"] for point in head.training_curve] == [None] * 4
    assert weights(head) != weights(trained("hypernet:steps=0", features))
    assert "the last step is kept" in capsys.readouterr().err


def test_a_large_validation_episode_counts_as_several(features, monkeypatch):
    drawn, independent = [], TaskSource.independent
    monkeypatch.setattr(
        TaskSource, "independent", lambda *given: drawn.append(given[2]) or independent(*given)
    )
    monkeypatch.setattr(loop, "LARGE_EPISODE", 20)
    trained("hypernet:steps=0:val_episodes=100", features)
    assert sum(drawn) == 100 * 20 / 80


def test_a_diverging_run_stops_and_says_what_to_change(features):
    with pytest.raises(headlab.HeadlabError, match=r"diverged.*learning_rate under 1e\+06"):
        trained(
            "hypernet-paper:width=40:constrain=false:learning_rate=1e6:val_episodes=1", features
        )


@pytest.mark.parametrize("spec", [f"feat:{QUICK}", f"hypernet-paper:width=40:{QUICK}"])
def test_an_interrupted_run_resumes_to_the_same_weights(
    spec, features, tmp_path, monkeypatch, capsys
):
    whole, save = trained(spec, features), loop.Loop.save

    def save_and_stop(self, path):
        save(self, path)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(loop, "STEPS_UNWATCHED", 3)
    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr(loop.Loop, "save", save_and_stop)
        trained(spec, features, tmp_path)
    resumed = trained(spec, features, tmp_path)
    assert "at step 3 of 12" in capsys.readouterr().err
    assert resumed.training_curve == whole.training_curve and weights(resumed) == weights(whole)


def test_work_is_reused_unless_something_that_decides_it_changes(
    features, tmp_path, steps_taken, capsys
):
    def steps_for(spec, features=features, **protocol):
        steps_taken.clear()
        trained(f"hypernet:{QUICK}{spec}", features, tmp_path / "work", **protocol)
        return len(steps_taken)

    assert [steps_for(""), steps_for(""), steps_for(":lr_steps=5"), steps_for("", queries=3)] == [
        12,
        0,
        0,
        0,
    ]
    assert "Reusing" in capsys.readouterr().err
    other = headlab.load(write_store(tmp_path / "other.zarr", seed=1))
    assert [steps_for(":seed=1"), steps_for("", shots=2), steps_for("", other)] == [12, 12, 12]
    fixed = ":train_ways=3:train_shots=2"
    assert [steps_for(fixed), steps_for(fixed, ways=7, shots=4)] == [12, 0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("hypernet:tasks=5", "give 4 of 5 ways"),
        ("hypernet:train_ways=25", "needs 25 classes"),
        ("hypernet:train_shots=30", "over 30 images"),
        ("hypernet:train_ways=6:train_max_ways=4", "train_max_ways is 4"),
        ("hypernet:body=conv1d:train_ways=4", "fixed ways"),
        ("hypernet:width=50:attention_heads=8", "width that 8 divides"),
    ],
)
def test_impossible_training_is_refused_before_any_work(spec, message, features):
    with pytest.raises(headlab.HeadlabError, match=message):
        check(headlab.as_head(spec), headlab.sample_episodes(features, episodes=4))


@pytest.mark.parametrize("name", ["hypernet", "feat", "shot-free"])
def test_a_prepared_head_travels_to_a_worker(name, features):
    episodes = headlab.sample_episodes(features, episodes=20)
    result = headlab.evaluate(f"{name}:{QUICK}", episodes)
    again = headlab.evaluate(pickle.loads(pickle.dumps(result.head)), episodes)
    assert np.array_equal(result.predictions, again.predictions)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["hypernet", "hypernet:body=bilstm", "feat", "shot-free:fit=metric"]
)
def test_a_head_trained_on_a_gpu_scores_alike_on_the_cpu(name, features):
    episodes = headlab.sample_episodes(features, episodes=50)
    result = headlab.evaluate(f"{name}:{QUICK}", episodes, device="cuda")
    again = headlab.evaluate(result.head, episodes, device="cpu")
    assert (result.predictions == again.predictions).mean() > 0.995
