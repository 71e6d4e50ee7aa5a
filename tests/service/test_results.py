"""What an entry of results.json says about a run, and what the screen shows of it."""

import pytest

from copt_service.display import Display
from copt_service.results import add_evaluation, decline, headline, is_extended, new_run
from copt_service.tracking.journal import Journal
from copt_service.tuning.curves import SentCurves, points_of


def evaluated(returns, success=None, lengths=None, distances=None, **facts):
    run = new_run(name="r", env="arm", method="m", seed=0, settings={}, budget=900) | facts
    for i, value in enumerate(returns):
        metrics = {"eval/episode_steps": lengths and lengths[i], "diagnostics/end_distance": distances and distances[i]}
        evaluation = {"env_steps": 100 * i, "mean_return": value, "success_rate": success and success[i], "wall_s": i}
        add_evaluation(run, evaluation | {"metrics": {name: y for name, y in metrics.items() if y is not None}})
    return run


def summary(capsys, tmp_path, *runs):
    results = {"search_metric": None, "selected_by_true_return": False, "best_settings": {}}
    Display(list(runs), 0).summarise(results | {"tracking_uri": "uri", "status": "finished"}, tmp_path)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("recorded", "ended", "played", "success", "scored"),
    [
        pytest.param(200, True, [200, 200], None, True, id="whole episodes"),
        pytest.param(200, True, [20, 90], None, True, id="a policy that falls over"),
        pytest.param(100, True, [200, 200], None, True, id="too slow for a goal that ends the episode"),
        pytest.param(100, True, [200, 130], [0, 0.7], True, id="success ends the episode"),
        pytest.param(50, False, [50, 50], None, True, id="the environment truncates before its stated limit"),
        pytest.param(25, False, [200, 200], [0, 0.7], False, id="recordings stop at success"),
        pytest.param(25, True, [200, 200], [0, 0.7], False, id="and call that a termination"),
        pytest.param(25, False, [200, 200], None, False, id="clips"),
        pytest.param(400, True, [200, 200], None, False, id="recordings outlast the time limit"),
    ],
)
def test_there_is_a_score_only_where_returns_are_comparable(recorded, ended, played, success, scored):
    facts = {"expert_return": 10, "expert_steps": recorded, "expert_ended": ended, "episode_limit": 200}
    run = evaluated([2, 5], success, played, **facts)
    assert (run["score"], run["why_no_score"] is None) == (0.5 if scored else None, scored)
    assert ("eval/score" in points_of(run)[100]) == scored


def test_the_headline_is_success_then_return_then_end_distance():
    assert headline([evaluated([1], [0.0], distances=[3]), evaluated([])]) == "success_rate"
    assert headline([evaluated([1], [0.5]), evaluated([1], distances=[3])]) == "return"
    assert headline([evaluated([0, 0], distances=[3, 2])]) == "end_distance"
    assert headline([evaluated([0, 0], distances=[3, 2], expert_return=9)]) == "return"  # a sparse reward


@pytest.mark.parametrize(
    ("by", "values", "worse"),
    [
        ("success_rate", [0.9, 0.8], True),
        ("success_rate", [0.9, 0.85], False),
        ("return", [-100, -120], True),
        ("return", [100, 95], False),
        ("end_distance", [1, 1.5], True),
        ("end_distance", [0, 0], False),
    ],
)
def test_only_a_clearly_worse_last_policy_is_called_so(by, values, worse):
    assert bool(decline(evaluated(values, values, distances=values, best_by=by, best_env_steps=0))) == worse


def test_the_summary_leads_with_success_and_says_what_the_table_cannot(capsys, tmp_path):
    facts = {"expert_return": -10, "expert_steps": 25, "expert_ended": False, "episode_limit": 50}
    facts |= {"best_by": "success_rate", "best_env_steps": 0, "best_policy": "best/r", "used_task_reward": True}
    run = evaluated([-20, -29], [0.9, 0.74], [50, 50], doubts=["Column 3 never moves."], **facts)
    _, heading, row, *rest = summary(capsys, tmp_path, run).splitlines()
    assert (heading.split()[-2:], row.split()[-2:]) == (["success", "return"], ["0.74", "-29.0"])
    said = ("worse than its best: success rate 0.74, against 0.90", "No score for arm", "never moves", "task_weight")
    assert all(words in " ".join(rest) for words in said) and str(tmp_path / "best/r") in " ".join(rest)


def test_the_summary_of_a_task_without_any_signal_shows_the_end_distance(capsys, tmp_path):
    _, heading, row, *_ = summary(capsys, tmp_path, evaluated([0, 0], distances=[3, 0.25])).splitlines()
    assert heading.endswith("steps  end distance") and row.endswith("0.250")


def test_a_run_that_met_its_stop_goes_on_only_under_another():
    run = new_run() | {"status": "finished", "env_steps": 200, "stopped_at": 200, "stop": {"score": 0.5}}
    assert [is_extended(run, 900, stop) for stop in ({"score": 0.5}, {"score": 0.9}, None)] == [False, True, True]


def test_mlflow_is_contradicted_only_by_other_values_for_a_step_that_it_has(tmp_path):
    (journal := Journal(tmp_path)).folder.mkdir()
    for step, values in points_of(evaluated([1, 2, 3])).items():
        journal.append({"kind": "metrics", "key": "r", "step": step, "values": values | {"time/wall_s": 77}})
    sent = SentCurves(tmp_path)
    assert not sent.contradict("r", points_of(evaluated([1, 2])), final=False)
    assert sent.contradict("r", points_of(evaluated([1, 2])), final=True)
    assert list(sent.take_unsent("r", points_of(evaluated([1, 2, 3, 4])))) == [300]
    assert sent.contradict("r", other := points_of(evaluated([1, 9])), final=False)
    sent.start_anew("r")
    assert (sent.key("r"), sent.take_unsent("r", other)) == ("r#2", other)
