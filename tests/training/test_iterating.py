"""The best policy, stopping early, starting from a saved policy, and what a snapshot insists on."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from odd_tasks import homing, point, point_demos
from toy_tasks import finish, tiny, tiny_plan

from copt import migrations
from copt.demos.dataset import Demos
from copt.demos.marks import mark_checked
from copt.demos.record import record_demos
from copt.envs import EnvSpec
from copt.errors import InputError
from copt.local import trainer_for
from copt.methods import build_method
from copt.rollout.evaluation import Reference, end_distance
from copt.training.plan import Plan, Run, rows_of
from copt.training.snapshot_format import Snapshot
from copt.training.trainer import Trainer
from copt.training.workers import Worker

OBS = np.float32([[0.3, -0.8], [-0.5, 0.1]])
CLONES = {"pretrain_steps": 150, "pretrain_rate": 0.01}
UNLEARNS = CLONES | {"actor_rate": 0.05, "bc_weight": 0, "average_rate": 0}


def plan_in(spec, *methods, **options):
    return tiny_plan(methods, range(len(methods)), spec, point_demos(spec, 10), **{"eval_episodes": 4} | options)


def resumed(plan, trainer):
    again = trainer_for(plan)
    again.load_snapshot(trainer.snapshot())
    return again


@pytest.mark.parametrize(
    ("spec", "by"),
    [(point(goal=0.1), "success_rate"), (point(), "mean_return"), (point(mode="no_reward"), "end_distance")],
)
def test_the_best_policy_is_kept_when_training_makes_it_worse(spec, by):
    plan = plan_in(spec, tiny("copt-ail", task="gait", **UNLEARNS))
    trainer, cloned = finish(trainer_for(plan)), finish(trainer_for(replace(plan, env_steps=0)))
    for each in trainer, resumed(plan, trainer):
        assert each.best() == {"env_steps": 0, "by": by}
        np.testing.assert_array_equal(each.best_policy().act(OBS), cloned.policy().act(OBS))
        assert not np.allclose(each.policy().act(OBS), cloned.policy().act(OBS), atol=0.1)


def test_the_end_distance_is_zero_at_any_recording_s_end_and_ignores_the_way_there():
    rows = rows_of(record_demos(lambda obs: homing(obs - np.sign(obs)), point(), 8))
    reference = Reference.of(rows, None)
    assert end_distance(rows.next_obs[rows.last], reference) == pytest.approx(0, abs=1e-3)
    assert end_distance(rows.obs[::20], reference) > 0.1


def test_a_run_of_a_stack_stops_once_confirmed_and_the_others_train_on_unchanged():
    methods = tiny("copt-ail", **CLONES), tiny("copt-ail", **CLONES | {"pretrain_rate": 0})
    plan = plan_in(point(goal=0.2), *methods, stop={"success_rate": 0.9})
    trainer, endless = finish(trainer_for(plan)), finish(trainer_for(replace(plan, stop=None)))
    for each in trainer, resumed(plan, trainer):
        assert [(run["stopped_at"], run["error"]) for run in each.advance(0)["runs"]] == [(0, None), (None, None)]
        assert each.policy(0).info["env_steps"] == 0 and len(each.evaluations[0]) == 1
        np.testing.assert_array_equal(each.policy(1).act(OBS), endless.policy(1).act(OBS))


def test_a_lucky_evaluation_does_not_stop_a_run():
    plan = plan_in(
        point(goal=0.8), tiny("sqil", actor_rate=0), stop={"success_rate": 1}, eval_episodes=1, eval_every=40
    )
    trainer = finish(trainer_for(plan))
    assert trainer.env_steps == 160
    assert all(x["success_rate"] == 1 > x["metrics"]["eval/confirming_success_rate"] for x in trainer.evaluations[0])


def test_a_run_that_stopped_on_its_score_trains_on_without_the_condition():
    plan = plan_in(point(), tiny("copt-ail", **CLONES), stop={"score": 0.9})
    stopped, endless = finish(trainer_for(plan)), replace(plan, stop=None)
    assert stopped.env_steps == 0
    np.testing.assert_equal(
        finish(resumed(endless, stopped)).learner.state(), finish(trainer_for(endless)).learner.state()
    )


@pytest.mark.parametrize(
    ("stop", "message"),
    [({"success_rate": 0.9}, "reports success"), ({"success_rate": 90}, "cannot be 90"), ({"scor": 1}, "'score'")],
)
def test_a_condition_that_cannot_be_judged_is_refused(stop, message):
    with pytest.raises(InputError, match=message):
        plan_in(point(), tiny("bc"), stop=stop)


def test_init_starts_from_the_saved_policy_and_reward_beside_other_demonstrations(tmp_path):
    first = finish(trainer_for(plan_in(point(), tiny("copt-ail"))))
    first.policy().save(tmp_path), first.reward().save(tmp_path)
    second = finish(
        trainer_for(tiny_plan([tiny("copt-ail")], [7], point(), point_demos(point(), 2), init=tmp_path, env_steps=0))
    )
    np.testing.assert_array_equal(second.policy().act(OBS), first.policy().act(OBS))
    np.testing.assert_array_equal(second.reward()(OBS, OBS, OBS), first.reward()(OBS, OBS, OBS))


def test_evaluation_shared_among_workers_gives_the_same_curve():
    class Pool(Worker):
        count = 3

    plan, pool = plan_in(point(goal=0.5), tiny("sqil"), env_steps=0), Pool()
    [[shared]] = finish(Trainer(plan, plan.agent(torch.device("cpu")), pool, pool)).evaluations
    [[alone]] = finish(trainer_for(plan)).evaluations
    assert shared | {"wall_s": 0} == alone | {"wall_s": 0}


def test_a_snapshot_refuses_other_settings_and_keeps_its_scaling_beside_other_demonstrations():
    trainer = finish(trainer_for(plan_in(point(), tiny("sqil"))))
    for plan, message in (
        (plan_in(point(), tiny("sqil", gamma=0.5)), "gamma=0.99, not 0.5"),
        (plan_in(point(wall=5), tiny("sqil")), "kwargs={}, not {'wall': 5}"),
        (plan_in(point(), tiny("sqil"), envs_per_run=2), "envs_per_run=1, not 2"),
    ):
        with pytest.raises(InputError, match=message):
            resumed(plan, trainer)
    other = resumed(tiny_plan([tiny("sqil")], [0], point(), point_demos(point(), 1)), trainer)
    np.testing.assert_array_equal(other.policy().act(OBS), trainer.policy().act(OBS))


def test_a_version_1_snapshot_trains_on_but_not_under_options_added_since():
    folder, spec = Path(__file__).parents[1] / "service/stored/version1", EnvSpec("Pendulum-v1")
    [[run]] = [trial["runs"] for trial in json.loads((folder / "settings.json").read_text())["trials"]]
    demos = mark_checked(Demos.load(folder / "demos/Pendulum-v1.npz"), spec)
    data = next(folder.glob("checkpoints/*/*.ckpt")).read_bytes()

    def load(**changes):
        method = build_method("copt-ail", migrations.hyperparameters(run["hyperparameters"]) | changes)
        trainer = trainer_for(Plan.make([Run(method, 0)], spec, demos, env_steps=200, eval_episodes=1))
        trainer.load_snapshot(data)
        return trainer

    assert Snapshot.read(data).facts["version"] == 1
    assert [x["env_steps"] for x in finish(load()).evaluations[0]] == [0, 100, 200]
    with pytest.raises(InputError, match="history=1, not 2"):
        load(history=2)


def test_no_secret_reaches_a_policy_or_a_snapshot(tmp_path):
    trainer = finish(trainer_for(plan_in(point(token="hunter2-hunter2"), tiny("sqil"))))
    trainer.policy().save(tmp_path)
    assert b"hunter2" not in trainer.snapshot() + (tmp_path / "policy.json").read_bytes()
    assert resumed(plan_in(point(token="rotated-since"), tiny("sqil")), trainer).env_steps == 160
