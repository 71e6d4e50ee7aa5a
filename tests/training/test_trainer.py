from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_tasks import demonstrations, finish, slide, tiny, tiny_plan

from copt.core.programs import can_compile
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
    replay = trainer.learner.replay
    rows = replay[replay.starts[0, :, None] + torch.arange(160)]
    assert (rows.discount == 1).all()
    restarts = (rows.next_obs[0, :-1] != rows.obs[0, 1:]).any(-1)
    assert restarts.sum() >= 8
    assert (rows.ahead[0, :-1][restarts] == 0).all()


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
    shared = finish(Trainer(plan, plan.agent(torch.device("cpu")), pool, pool)).learner.state()["replay.0.0"]
    np.testing.assert_allclose(shared, finish(trainer_for(plan)).learner.state()["replay.0.0"], atol=1e-3)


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


@pytest.mark.parametrize("name", ["sqil", pytest.param("copt-ail", marks=pytest.mark.slow)])
def test_the_fast_paths_match_the_plain_one(name):
    """Compiled, and on a GPU also captured as a graph, against eager updates on the same draws."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not can_compile(device):
        pytest.skip("needs a C++ compiler")
    plan = tiny_plan([tiny(name), tiny(name, actor_rate=3e-4)], seeds=(0, 1), env_steps=80)
    fast, plain = (plan_.agent(device) for plan_ in (replace(plan, compile=True), plan))
    plain.capture = False
    worker = Worker()
    states = [finish(Trainer(plan, agent, worker, worker)).learner.state() for agent in (fast, plain)]
    for key, value in states[1].items():
        if key.startswith("nets.") and value.size >= 16:
            assert np.median(abs(states[0][key] - value)) < (1e-5 if device.type == "cpu" else 2e-4), key


@pytest.mark.parametrize(
    ("name", "apart"),
    [
        ("sqil", True),
        pytest.param("copt-ail", True, marks=pytest.mark.slow),
        pytest.param("hype-paper", False, marks=pytest.mark.slow),
    ],
)
def test_a_second_core_changes_no_result(name, apart):
    """HyPE's batches depend on the count of updates, so they must not be drawn ahead."""
    if not can_compile(torch.device("cpu")):
        pytest.skip("needs a C++ compiler")
    plan = replace(tiny_plan([tiny(name), tiny(name, actor_rate=3e-4)], seeds=(0, 1), env_steps=80), compile=True)
    alone, helped = trainer_for(plan), trainer_for(plan)
    alone.learner.spare_core, helped.learner.spare_core = False, True
    np.testing.assert_equal(finish(helped).learner.state(), finish(alone).learner.state())
    assert helped.progress.concurrent and helped.learner._update_loop.threaded == apart


def test_an_environment_that_raises_fails_only_its_own_run_of_a_stack():
    demos = demonstrations(slide())
    demos = replace(demos, episodes=replace(demos.episodes, state=demos.episodes.state + 100))
    methods = [tiny("filter", expert_resets=resets) for resets in (1, 0)]
    plan = tiny_plan(methods, seeds=(0, 0), spec=slide(breaks_above=50), demos=demos)
    trainer = finish(trainer_for(plan))
    assert trainer.errors == ["RuntimeError: the puck broke", None]
    assert trainer.evaluations[1][-1]["env_steps"] == 160
    with pytest.raises(RuntimeError, match="the puck broke"):
        finish(trainer_for(replace(plan, runs=plan.runs[:1])))
