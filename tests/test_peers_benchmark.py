"""The clock and the scores of the comparison with the `imitation` library, which these tests do not need."""

import numpy as np
import pytest
from toy_tasks import TINY, demonstrations, slide, tiny

import copt
from benchmarks.peers import curve, ours
from benchmarks.peers.__main__ import main
from copt.rollout.play import play


def stand_still(obs):
    return np.zeros((len(obs), 1), np.float32)


def test_evaluation_is_off_the_clock_and_the_table_shows_where_a_run_ended(tmp_path, monkeypatch, capsys):
    clock = [5.0]
    monkeypatch.setattr(curve, "cpu_seconds", lambda: clock[0])

    def slow(obs):
        clock[0] += 1
        return stand_still(obs)

    returns = [episode.reward.sum() for episode in play(stand_still, slide(), curve.EPISODES, curve.EVALUATION_SEED)]
    run = curve.Curve(slide(), 2 * float(np.mean(returns)), tmp_path / "slide.gail.1.jsonl")
    run.evaluate(slow, 0)
    clock[0] += 7
    run.evaluate(slow, 2000)
    assert clock[0] > 20 and not run.reached
    assert curve.read_curve(run.file) == [(5, 0, 0.5, None), (12, 2000, 0.5, None)]

    monkeypatch.setattr("sys.argv", ["peers", "--out", str(tmp_path)])
    main()
    assert capsys.readouterr().out.splitlines()[-1] == "| slide | gail | 1 | no | 12 | 2,000 | 0.50 | 0.50 |"


@pytest.mark.parametrize(
    ("task", "message"), [("dor", "unknown task"), ("door", "--data"), ("walker-walk", "--python")]
)
def test_it_refuses_before_any_run(tmp_path, monkeypatch, capsys, task, message):
    (tmp_path / "walker-walk.npz").touch()
    monkeypatch.setattr("sys.argv", ["peers", task, "--data", str(tmp_path), "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit):
        main()
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_our_run_learns_what_copt_train_does(tmp_path, monkeypatch):
    method, demos = tiny("copt-ail"), demonstrations(slide())
    monkeypatch.setattr(ours, "build_method", lambda name: method)
    monkeypatch.setattr(ours, "EVALUATE_EVERY", 40)
    monkeypatch.setattr(curve, "TARGET", np.inf)
    monkeypatch.setattr("copt.training.plan.default_env_steps", lambda envs: 80)
    policies = []
    monkeypatch.setattr(curve, "play", lambda act, *args: policies.append(act) or play(act, *args))
    ours.train(slide(), demos, 1, tmp_path / "curve")
    assert [point.steps for point in curve.read_curve(tmp_path / "curve")] == [0, 40, 80]

    settings = {key: value for key, value in TINY.items() if key in method.names()}
    expected = copt.train(slide(), demos, hyperparameters=settings, seeds=[1], device="cpu").policy()
    obs = demos.transitions().obs
    np.testing.assert_allclose(policies[-1](obs), expected.act(obs), atol=1e-4)
