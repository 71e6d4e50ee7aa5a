"""Frames on their way from the simulator to the learner, into a snapshot and out to a user's commands."""

import json
from dataclasses import replace

import numpy as np
import pytest
from camera_tasks import QUICK, Seen, demos_in, frames_at, seen
from PIL import Image
from toy_tasks import finish, tiny, tiny_plan

from copt.core.batch import Rows
from copt.envs import make_env
from copt.local import trainer_for
from copt.rollout.evaluation import Reference, evaluate
from copt.rollout.play import play
from copt.rollout.reward_wrapper import LearnedRewardWrapper
from copt.rollout.sampler import ExpertStarts
from copt.training import snapshot_format, snapshots
from copt.training.plan import rows_of
from copt_service.cli import main


def plan_in(spec, method="sqil", **options):
    options = {"env_steps": 60, "eval_every": 20, "eval_episodes": 2} | options
    return tiny_plan([tiny(method, **QUICK)], spec=spec, demos=demos_in(spec), **options)


@pytest.fixture(scope="module")
def trained():
    return finish(trainer_for(plan_in(seen(policy_keys=("wrist", "joints")), "copt-ail", env_steps=20)))


@pytest.mark.parametrize("spec", [seen(), seen("vector", tensors=True)])
def test_each_sampled_row_has_the_frames_of_its_two_observations(spec):
    trainer = trainer_for(plan_in(spec, envs_per_run=2))
    rounds = [trainer.collector.start(trainer.acting, {0}, at, at + 15, for_reward=False).result() for at in (0, 15)]
    rows = Rows.join(rounds)
    assert rows.obs.shape == (30, 3) and rows.last.any()
    np.testing.assert_array_equal(rows.frames, frames_at(rows.obs[:, :2]), strict=True)
    np.testing.assert_array_equal(rows.next_frames, frames_at(rows.next_obs[:, :2]), strict=True)


def test_an_episode_that_starts_at_a_demonstration_sees_its_frame():
    env, positions = make_env(seen()), np.float32([[0.1, 0.2], [0.5, -0.5]])
    starts = ExpertStarts(positions, positions[:, [0, 1, 0]], np.array([0, 4]), frames_at(positions))
    env.reset(seed=0)
    np.testing.assert_array_equal(starts.enter(env, 1), env.flatten(env.unwrapped.observe()))


def test_resuming_from_a_mapped_file_equals_not_stopping(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot_format, "PIECE_BYTES", 10_000)  # so that even these frames stay in the file
    plan = plan_in(seen())
    whole, resumed = finish(trainer_for(plan)), trainer_for(plan)
    snapshots.capture(finish(trainer_for(replace(plan, env_steps=40)))).save(tmp_path / "snapshot")
    resumed.load_snapshot(tmp_path / "snapshot")
    np.testing.assert_equal(finish(resumed).learner.state(), whole.learner.state())


def test_diagnostics_use_only_what_the_recordings_hold(trained):
    played, policy = play(trained.policy(), trained.plan.spec, 2, 0), trained.policy()
    demos = rows_of(trained.plan.demos)._replace(action=np.zeros((36, 0), np.float32))
    spoilt = demos._replace(obs=demos.obs * [1, 1, 0], next_obs=demos.next_obs * [1, 1, 0])

    def found(rows, columns):
        metrics = evaluate(played, policy, trained.reward(), Reference.of(rows, None, columns)).metrics
        return {name.removeprefix("diagnostics/"): value for name, value in metrics.items() if "diagnostics/" in name}

    assert found(spoilt, [0, 1]) == pytest.approx(found(demos, [True, True, False]))
    assert set(found(demos, [0, 1])) == {"state_distance", "end_distance", "policy_reward"}
    assert set(found(demos, [])) == {"policy_reward"}


def test_the_wrapper_pays_the_reward_of_the_whole_episode_so_far(trained):
    env, steps = LearnedRewardWrapper(Seen(), trained.reward()), []
    obs, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (8, 2)):
        steps.append((obs, action, *env.step(action)[:2]))
        obs = steps[-1][2]
    *columns, paid = map(list, zip(*steps, strict=True))
    np.testing.assert_allclose(paid, trained.reward()(*columns), atol=1e-4)


def test_a_policy_is_evaluated_and_filmed_where_only_its_parts_exist(trained, tmp_path, capsys):
    trained.policy().save(tmp_path)
    expected = [episode.reward.sum() for episode in play(trained.policy(), trained.plan.spec, 2, 0)]
    command = ["evaluate", str(tmp_path), "--episodes", "2", "--json", "--env"]
    only = ["--env-kwargs", '{"parts": ["joints", "wrist"]}']
    for flags in ["camera_tasks:Seen", *only], ["camera_tasks:without_render", *only, "--video", f"{tmp_path}/a.gif"]:
        assert main([*command, *flags]) == 0
        assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(expected)
    assert Image.open(tmp_path / "a.gif").size == (300, 240)  # the wrist camera's 20 by 16
    assert main([*command, "camera_tasks:Seen", "--env-kwargs", '{"parts": ["joints", "front"]}']) == 2
    assert "'wrist'" in capsys.readouterr().err
