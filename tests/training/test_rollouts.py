"""Training in simulators that misbehave or come in batches."""

from dataclasses import replace

import numpy as np
import pytest
from odd_tasks import Point, TensorPoints, point, point_demos
from toy_tasks import finish, tiny, tiny_plan

from copt.core.batch import Rows
from copt.demos.dataset import Demos, Episode
from copt.demos.record import record_demos
from copt.errors import InputError
from copt.local import train, trainer_for
from copt.methods import build_method
from copt.training.parallel import build_for_envs
from copt.training.plan import Plan, Run
from copt_service.experiment import Experiment

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]


def plan_in(spec, method=None, seeds=(0,), **options):
    return tiny_plan([method or tiny("sqil")] * len(seeds), seeds, spec, point_demos(spec), **options)


def rows_learned(plan):
    """The finished trainer, and every row that reached its learner."""
    trainer, rounds = trainer_for(plan), []
    learn = trainer.learner.learn
    trainer.learner.learn = lambda rows, env_steps: rounds.append(rows) or learn(rows, env_steps)
    return finish(trainer), Rows.join(rounds)


def assert_true_steps(rows, envs):
    """Each row obeys the dynamics, final observations included, and follows on from its environment's last."""
    np.testing.assert_allclose(rows.next_obs, rows.obs + 0.1 * rows.action, atol=1e-6)
    assert set(rows.env) == set(range(envs))
    for env in range(envs):
        own = rows.take((rows.env == env) & (rows.run == 0))
        assert ((own.next_obs[:-1] == own.obs[1:]).all(1) != own.last[:-1]).all()


@pytest.mark.parametrize("factory", ["singleton", "GlobalClient"])
def test_a_shared_simulator_trains_a_stack_as_private_ones_do(factory):
    (shared, rows), (private, expected) = (
        rows_learned(plan_in(spec, seeds=(0, 1), envs_per_run=2, eval_every=50)) for spec in (point(factory), point())
    )
    np.testing.assert_equal(rows, expected)
    assert [[x["mean_return"] for x in curve] for curve in shared.evaluations] == [
        [x["mean_return"] for x in curve] for curve in private.evaluations
    ]


def test_training_leaves_no_simulator_open():
    Point.unclosed.clear()
    finish(trainer_for(plan_in(point(), eval_episodes=3)))
    assert not Point.unclosed


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("nan_reset", "non-finite observation from reset()"),
        ("nan_reward", "non-finite reward"),
        ("quit", "called sys.exit('licence server lost')"),
        ("assert", 'AssertionError: `assert not (self.mode == "assert" and self.steps == 130)` at odd_tasks.py'),
    ],
)
def test_a_simulator_s_fault_fails_the_run_with_its_cause(mode, cause, monkeypatch):
    trainer = finish(trainer_for(plan_in(point(mode=mode), seeds=(0, 1))))
    assert all(cause in error for error in trainer.errors)
    assert np.isfinite(trainer.learner.replay.rows().obs).all()


def test_rewards_that_are_not_finite_leave_the_success_rate():
    trainer = finish(trainer_for(plan_in(point(mode="nan_reward", goal=2))))
    assert trainer.errors == [None] and "only its success rate" in trainer.notices[-1]
    assert [(x["mean_return"], x["success_rate"]) for x in trainer.evaluations[0]] == [(None, 1)] * 3


@pytest.mark.parametrize(
    ("kind", "autoreset"),
    [*(("sync", mode) for mode in MODES), ("wrapped", "DISABLED"), ("async", "NEXT_STEP"), ("async", "SAME_STEP")],
)
def test_a_vector_environment_gives_the_rows_of_its_environments_stepped_one_by_one(kind, autoreset):
    options = {"envs_per_run": 4, "eval_every": 160}
    _, rows = rows_learned(plan_in(point("vector", autoreset=autoreset, kind=kind, wall=1.1), **options))
    _, expected = rows_learned(plan_in(point(wall=1.1), **options))
    assert expected.terminated.any() and (expected.last & ~expected.terminated).any()
    np.testing.assert_equal(rows, expected)


@pytest.mark.parametrize("autoreset", ["NEXT_STEP", "SAME_STEP"])
@pytest.mark.parametrize(("limit", "seeds"), [(20, (0, 1)), (6, (0,))])
def test_one_that_resets_only_by_itself_gives_true_steps_and_exactly_the_budget(autoreset, limit, seeds):
    spec = replace(point("vector", autoreset=autoreset, wall=1.0), max_episode_steps=limit)
    _, rows = rows_learned(
        plan_in(spec, tiny("sqil", cut_share=0), seeds=seeds, envs_per_run=3, env_steps=250, eval_every=250)
    )
    assert np.bincount(rows.run).tolist() == [250] * len(seeds)
    assert (rows.terminated == (abs(rows.next_obs).max(1) > 1)).all() and rows.terminated.any()
    assert_true_steps(rows.take(rows.run == 0), 3)


def test_one_that_cannot_reset_singly_is_cut_short_all_at_once():
    spec = point("vector", autoreset="NEXT_STEP")
    _, rows = rows_learned(plan_in(spec, tiny("sqil", cut_share=1), envs_per_run=2, env_steps=60, eval_every=60))
    for own in rows.take(rows.env == 0), rows.take(rows.env == 1):
        assert np.flatnonzero((own.next_obs[:-1] != own.obs[1:]).any(1)).tolist() == [6, 13, 20, 27]


def test_a_tensor_simulator_trains_evaluates_and_resumes_though_built_once():
    TensorPoints.built = 0
    plan = plan_in(point("TensorPoints", name="once"), envs_per_run=8, env_steps=400, eval_every=40, eval_episodes=10)
    first = trainer_for(plan)
    while first.advance(seconds=0)["env_steps"] < 100:
        pass
    assert len(first.evaluations[0]) == 1  # the others wait, so that training can finish an episode
    second = trainer_for(plan)
    second.load_snapshot(first.snapshot())
    assert [x["env_steps"] for x in finish(second).evaluations[0]] == list(range(0, 401, 40))
    rows = second.learner.replay.rows()
    np.testing.assert_allclose(rows.next_obs, rows.obs + 0.1 * rows.action, atol=1e-6)
    assert len(rows.obs) == 400 and TensorPoints.built == 1 and second.evaluations[0][-1]["success_rate"] is not None


def test_every_environment_steps_though_there_are_more_than_a_round_has_steps():
    trainer, rows = rows_learned(plan_in(point(), tiny("sqil", cut_share=0), envs_per_run=40))
    assert_true_steps(rows, 40)
    assert (~trainer.learner.replay.rows().last).sum() == 160 - 40


def test_many_environments_change_the_defaults_but_not_what_the_user_set():
    plain, many = build_method("copt-ail"), build_for_envs("copt-ail", envs=256)
    assert build_for_envs("copt-ail", envs=1) == plain
    assert (
        many.round_steps == 256 and many.updates_per_step * many.batch_size < plain.updates_per_step * plain.batch_size
    )
    own = {name: getattr(plain, name) for name in ("round_steps", "updates_per_step", "batch_size")}
    assert build_for_envs("copt-ail", own, envs=256) == plain


@pytest.mark.parametrize(("given", "budget"), [({}, 256_000), ({"env_steps": 50_000}, 50_000)])
def test_the_default_budget_gives_each_of_many_environments_a_thousand_steps(given, budget):
    spec, runs = point(), [Run(tiny("sqil"), 0)]
    experiment = Experiment.model_validate({"env": "Pendulum-v1", "resources": {"envs_per_runner": 256}} | given)
    assert (
        experiment.env_steps == Plan.make(runs, spec, point_demos(spec), envs_per_run=256, **given).env_steps == budget
    )


def test_history_and_queued_actions_survive_a_resume():
    plan = plan_in(point(), tiny("copt-ail", history=2, chunk=3, round_steps=10, cut_share=0), envs_per_run=2)
    first, second = trainer_for(plan), trainer_for(plan)
    while first.advance(seconds=0)["env_steps"] < 50:
        pass
    assert all(cursor.memory[0] == 2 for cursor in first.collector.cursors.values())  # in the middle of a chunk
    second.load_snapshot(first.snapshot())
    np.testing.assert_equal(finish(second).learner.state(), finish(trainer_for(plan)).learner.state())


def test_demonstrations_given_as_an_object_are_checked():
    narrow = Demos([Episode(e.obs, e.action[:, :1]) for e in point_demos(point()).episodes])
    with pytest.raises(InputError, match="do not fit"):
        tiny_plan([tiny("bc")], spec=point(), demos=narrow)


@pytest.mark.parametrize("mode", ["unbounded", "branches"])
def test_unbounded_and_multi_discrete_actions_are_learned(mode):
    def expert(obs):
        return 1 - np.sign(obs).astype(int) * (abs(obs) > 0.06) if mode == "branches" else np.float32(-3 * obs)

    demos = record_demos(expert, spec := point(mode=mode), 20)
    unmarked = Demos([Episode(e.obs, e.action, e.reward) for e in demos.episodes])
    settings = tiny("copt-ail", pretrain_steps=300, pretrain_rate=0.01, batch_size=32).settings()
    trainer = train(spec, unmarked, hyperparameters=settings, env_steps=60, device="cpu")
    assert trainer.errors == [None] and trainer.evaluations[0][-1]["mean_return"] > 0.9 * demos.mean_return
    assert (trainer.policy().info["env"]["action_bounds"] is None) == (mode == "branches")


def test_unbounded_actions_without_demonstrations_need_bounds():
    with pytest.raises(InputError, match="action_bounds"):
        plan_in(point(mode="unbounded"), tiny("expert"))


@pytest.mark.parametrize("goal", [None, 0.7])
def test_a_task_weight_lets_success_or_else_the_reward_into_the_rows(goal):
    method = tiny("sqil")
    assert not rows_learned(plan_in(point(goal=goal), method))[1].reward.any()
    object.__setattr__(method, "task_weight", 1.0)
    _, rows = rows_learned(plan_in(point(goal=goal), method))
    if goal:
        assert set(rows.reward) == {0, 1} and (abs(rows.next_obs[rows.reward == 1]) < goal).all()
    else:
        np.testing.assert_allclose(rows.reward, 2 - abs(rows.next_obs).sum(1), atol=1e-6)
