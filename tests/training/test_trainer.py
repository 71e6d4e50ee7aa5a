from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_tasks import demonstrations, finish, slide, tiny, tiny_plan

from copt.demos.marks import mark_checked
from copt.errors import InputError
from copt.local import train, trainer_for
from copt.training.trainer import Trainer
from copt.training.workers import Worker

SMALL = {"width": 32, "batch_size": 64, "pretrain_steps": 300, "updates_per_step": 0.5, "gamma": 0.9, "tau": 0.1}


def test_interaction_learns_what_cloning_cannot():
    """The demonstrations start at rest on the goal, so they never show how to get there."""
    demos, spec = demonstrations(slide(start=(-0.01, 0.01))), slide()
    options = {"hyperparameters": SMALL, "eval_episodes": 30, "device": "cpu"}
    cloned, adversarial = (train(spec, demos, method=name, env_steps=7000, **options) for name in ("bc", "copt-ail"))
    expert = demonstrations(spec, 30).mean_return
    assert cloned.evaluations[0][-1]["mean_return"] < 0.8 * expert
    assert adversarial.evaluations[0][-1]["mean_return"] > 0.9 * expert
    assert adversarial.policy().act(np.array([0, 5])) == pytest.approx(70, abs=3)


def test_a_method_from_another_package_trains_and_keeps_its_reward(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "examples")
    trainer = train(
        slide(), demonstrations(slide()), method="least_squares:LeastSquares", hyperparameters=SMALL, env_steps=1000
    )
    metrics = trainer.evaluations[0][0]["metrics"], trainer.evaluations[0][-1]["metrics"]
    assert abs(metrics[0]["diagnostics/expert_reward"]) < 0.2 < metrics[1]["diagnostics/expert_reward"]


def test_time_limits_and_cuts_are_never_stored_as_terminations():
    trainer = finish(trainer_for(tiny_plan([tiny("copt-ail", absorbing=False)], spec=slide())))
    rows = trainer.learner.replay.rows()
    assert len(rows.obs) == 160 and not rows.terminated.any()
    restarts = (rows.next_obs[:-1] != rows.obs[1:]).any(-1)
    assert restarts.sum() >= 8
    assert (rows.last[:-1] == restarts).all()


def test_resuming_to_a_larger_budget_equals_not_stopping():
    plan = tiny_plan([tiny("copt-ail")])
    resumed = trainer_for(plan)
    resumed.load_snapshot(finish(trainer_for(replace(plan, env_steps=80))).snapshot())
    np.testing.assert_equal(finish(resumed).learner.state(), finish(trainer_for(plan)).learner.state())
    assert [point["env_steps"] for point in resumed.evaluations[0]] == [0, 80, 160]


def test_sharing_environments_among_workers_changes_nothing():
    class Pool(Worker):
        count = 3

    plan, pool = tiny_plan([tiny("copt-ail")], envs_per_run=3), Pool()
    shared = finish(Trainer(plan, plan.agent(torch.device("cpu")), pool, pool)).learner.replay.rows().next_obs
    np.testing.assert_allclose(shared, finish(trainer_for(plan)).learner.replay.rows().next_obs, atol=1e-3)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:900] + b"x" + data[901:], lambda _: b""]
)
def test_a_damaged_snapshot_is_refused(damage):
    trainer = trainer_for(tiny_plan([tiny("sqil")]))
    with pytest.raises(InputError, match="damaged"):
        trainer.load_snapshot(damage(trainer.snapshot()))


@pytest.mark.parametrize(("method", "seed"), [(tiny("sqil"), 1), (tiny("sqil", width=8), 0)])
def test_another_runs_snapshot_is_refused(method, seed):
    with pytest.raises(InputError, match="checkpoint"):
        trainer_for(tiny_plan([method], [seed])).load_snapshot(trainer_for(tiny_plan([tiny("sqil")])).snapshot())


def test_an_environment_that_raises_fails_only_its_own_run_of_a_stack():
    demos, spec = demonstrations(slide()), slide(breaks_above=50)
    demos = replace(demos, episodes=replace(demos.episodes, state=demos.episodes.state + 100))
    methods = [tiny("filter", expert_resets=resets) for resets in (1, 0)]
    plan = tiny_plan(methods, seeds=(0, 0), spec=spec, demos=mark_checked(demos, spec))
    trainer = finish(trainer_for(plan))
    assert trainer.errors == ["RuntimeError: the puck broke", None]
    assert "toy_tasks.py" in trainer.tracebacks[0]
    assert trainer.evaluations[1][-1]["env_steps"] == 160
    with pytest.raises(RuntimeError, match="the puck broke"):
        finish(trainer_for(replace(plan, runs=plan.runs[:1])))
