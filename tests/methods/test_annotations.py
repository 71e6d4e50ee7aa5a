"""Cameras, recordings without actions, and recordings that lack some parts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from camera_tasks import LIMIT, Seen, draw, homing, seen

import copt
from copt.core.vision_losses import shifted
from copt.demos.dataset import Demos, Episode
from copt.envs import make_env
from copt.errors import InputError
from copt.local import trainer_for
from copt.methods import build_method, names
from copt.methods.learned_reward import LearnedReward
from copt.training.plan import Plan, Run

QUICK = {"width": 16, "batch_size": 16, "pretrain_steps": 4, "camera_pretrain_steps": 4, "camera_width": 4}
QUICK |= {"camera_batch": 8, "updates_per_step": 0.2, "camera_updates_per_step": 0.05, "task": "gait"}
QUICK |= {"completion_steps": 4, "completion_updates_per_step": 0.05, "learning_starts": 20, "random_steps": 20}
QUICK |= {"round_steps": 20}


def recorded(spec, episodes=6, actions=True, missing=()):
    """`homing`, which reads the true position, as seen through `spec`."""
    played = []
    with make_env(spec) as env:
        spaces = env.spaces
        for seed in range(episodes):
            rows, taken = [env.reset(seed=seed)[0]], []
            for _ in range(LIMIT):
                taken.append(homing(env.unwrapped.state[None])[0])
                rows.append(env.step(taken[-1])[0])
            obs, frames = spaces.split(np.array(rows))
            for name in set(missing) & set(spaces.columns):
                obs[:, spaces.columns[name]] = 0
            filmed = bool(spaces.images) and spaces.images[0].name not in missing
            played.append(Episode(obs, np.array(taken)[:, : 2 * actions], frames=frames if filmed else None))
    return Demos(played, parts=spaces.parts, images=spaces.images * filmed, missing=missing)


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """The check of demonstrations has tests of its own."""
    monkeypatch.setattr("copt.core.schedule.REFIT_GAPS", (40,))
    monkeypatch.setattr("copt.training.plan._checked_demos", lambda demos, *_: (demos, []))


def trainer(spec, demos, method="copt-ail", seeds=(0,), env_steps=60, init=None, **settings):
    runs = [Run(build_method(method, QUICK | settings), seed) for seed in seeds]
    plan = Plan.make(runs, spec, demos, env_steps=env_steps, eval_every=100, eval_episodes=1, init=init, compile=False)
    return trainer_for(plan)


def finished(trainer):
    while not trainer.advance(float("inf"))["done"]:
        pass
    assert trainer.errors == [None] * len(trainer.errors)
    return trainer


def same_state(first, second):
    first, second = first.learner.state(), second.learner.state()
    for state in first, second:  # where a ring wraps round makes no difference
        for older in [key for key in state if key.endswith("older_frames")]:
            state[older] = np.concatenate((state[older], state.pop(older.replace("older", "newer"))))
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)


def observation(position, parts):
    env = Seen(parts)
    env.state = np.float32(position)
    return env.observe()


@pytest.mark.parametrize(
    "method", [name for name in names() if "paper" not in name and name not in ("expert", "iq-learn-offline")]
)
def test_every_method_takes_cameras_beside_vectors(method):
    spec = seen()
    policy = finished(trainer(spec, recorded(spec, 2), method, expert_resets=0)).policy()
    parts = ("front", "position", "wrist", "joints")
    here, moved = observation([0.5, 0.5], parts), observation([0.5, 0.5], parts)
    moved["wrist"] = draw([-0.5, 0.0], "wrist")
    first = policy.act(here)
    policy.reset()
    assert not np.array_equal(first, policy.act(moved))


CASES = {
    "cameras": (seen(), {}),
    "a plain image": (seen(parts="front"), {}),
    "no actions": (seen(parts=["position", "joints"]), {"actions": False}),
    "video alone": (seen(parts=["front", "position"]), {"actions": False, "missing": ("position",)}),
    "no frames": (seen(parts=["front", "position"], policy_keys=["front"]), {"missing": ("front",)}),
}


@pytest.mark.parametrize("case", CASES)
def test_stopping_and_resuming_equals_not_stopping(case, tmp_path):
    spec, lacking = CASES[case]
    demos, settings = recorded(spec, **lacking), {"seeds": (0, 1), "replay_size": 30, "anchor_weight": 1.0}
    whole = finished(trainer(spec, demos, env_steps=160, **settings))
    finished(trainer(spec, demos, env_steps=100, **settings)).save_snapshot(tmp_path / "snapshot")
    resumed = trainer(spec, demos, env_steps=160, **settings)
    resumed.load_snapshot(tmp_path / "snapshot")
    assert same_state(whole, finished(resumed))


def test_a_saved_policy_sees_what_the_replay_holds(tmp_path):
    spec = seen()
    demos = recorded(spec)
    trained = finished(trainer(spec, demos, history=2))
    trained.policy().save(tmp_path)
    trained.reward().save(tmp_path)
    policy, agent, episode = copt.Policy.load(tmp_path), trained.learner, demos.episodes[0]
    rows = policy.spaces.join(episode.obs, episode.frames)
    batch = agent.replay[agent.replay.demo_index()[:, :LIMIT]]
    with torch.no_grad():
        actions, rewards = agent.nets.average(batch.obs).mode[0], agent.method.reward(agent.nets, batch)[0]
    np.testing.assert_allclose([policy.act(row) for row in rows[:-1]], actions, atol=1e-4)
    np.testing.assert_allclose(LearnedReward.load(tmp_path)(rows[:-1], episode.action, rows[1:]), rewards, atol=1e-3)


def test_frames_are_stored_once_as_bytes():
    spec = seen(parts="front")
    demos = recorded(spec)
    replay = finished(trainer(spec, demos, seeds=(0, 1), env_steps=10 * LIMIT)).learner.replay
    assert replay.frames.shown.data_ptr() == demos.episodes.frames.ctypes.data
    stored = replay.state()["0.1.newer_frames"]
    assert stored.dtype == np.uint8
    assert len(stored) == 10 * (LIMIT + 1)


def test_a_run_starts_from_a_saved_camera_policy(tmp_path):
    spec = seen()
    demos = recorded(spec)
    policy = finished(trainer(spec, demos, "bc")).policy()
    policy.save(tmp_path)
    again = finished(trainer(spec, demos, env_steps=0, init=tmp_path)).policy()
    obs = observation([0.3, -0.4], ("front", "position", "wrist", "joints"))
    np.testing.assert_array_equal(again.act(obs), policy.act(obs))


@pytest.mark.parametrize("keys", [["front", "joints"], ["joints"]])
def test_parts_outside_policy_keys_reach_no_action(keys):
    spec = seen(policy_keys=keys)
    policy = finished(trainer(spec, recorded(spec), derived_inputs=True, history=2)).policy()
    spaces = policy.spaces
    rows = torch.randint(0, 255, (3, policy.architecture.window, spaces.row_dim)).float()
    corrupted = rows.clone()
    for name in spaces.hidden:
        corrupted[..., spaces.row_columns[name]] = 7
    assert torch.equal(policy.predict(rows), policy.predict(corrupted))
    assert not torch.equal(policy.predict(rows), policy.predict(rows + 1))


def test_missing_actions_and_parts_are_inferred():
    """The point moves by a fifth of the action, and `joints` is its first coordinate."""
    spec = seen(parts=["position", "joints"])
    true, demos = recorded(spec), recorded(spec, actions=False, missing=("joints",))
    trained = trainer(spec, demos, env_steps=520, learning_starts=500, random_steps=500, completion_steps=300)
    replay = finished(trained).learner.replay
    inferred, (_, action, next_obs, *_) = replay.stored(replay.demo_index()[0]), true.transitions()
    assert abs(inferred.action.numpy() - action).mean() < 0.1
    assert abs(inferred.obs.numpy() - next_obs).mean() < 0.05
    assert trained.progress.pretrain_updates == QUICK["pretrain_steps"]


def test_the_reward_reads_only_the_recorded_parts():
    spec = seen(parts=["position", "joints"])
    reward = finished(trainer(spec, recorded(spec, missing=("joints",)))).reward()
    obs, action = np.random.default_rng(0).uniform(-1, 1, (2, 5, 3)), np.zeros((5, 2))
    assert np.array_equal(reward(obs[0], action, obs[1]), reward(obs[0] * [1, 1, 9], action, obs[1] * [1, 1, 9]))
    assert not np.array_equal(reward(obs[0], action, obs[1]), reward(obs[0] * [9, 1, 1], action, obs[1]))


def test_cloning_alone_refuses_what_it_cannot_infer():
    spec = seen(parts=["position", "joints"])
    with pytest.raises(InputError, match=r"lack actions.*bc takes none"):
        trainer(spec, recorded(spec, actions=False), "bc")
    with pytest.raises(InputError, match=r"lack the parts.*joints"):
        trainer(spec, recorded(spec, missing=("joints",)), "bc")
    finished(trainer(replace(spec, policy_keys=("position",)), recorded(spec, missing=("joints",)), "bc"))


def test_shifting_equals_cropping_a_padded_image():
    image = np.random.default_rng(0).integers(0, 255, (5, 7, 3), np.uint8)
    moved = shifted(torch.tensor(image).view(1, 1, -1), image.shape, torch.tensor([[[1, -2]]]))
    expected = np.pad(image, ((2, 2), (2, 2), (0, 0)), "edge")[3:8, 0:7]
    np.testing.assert_array_equal(moved.view(image.shape), expected)
