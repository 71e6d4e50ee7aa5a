"""An output folder that release 0.1.0 wrote still opens. `answers.json` holds what that release computed from it."""

import json
import shutil
import time
from pathlib import Path

import numpy as np

from copt import migrations
from copt.core.policy import Policy
from copt.methods.learned_reward import LearnedReward
from copt_service.reports.groups import group_runs
from copt_service.reports.sources import read_results
from copt_service.reports.tables import final_scores
from copt_service.tuning import resume_experiment

FOLDER = Path(__file__).parent / "stored/version1"


def test_its_policy_and_reward_give_the_same_answers():
    [folder] = (FOLDER / "policies").iterdir()
    answers = json.loads((FOLDER / "answers.json").read_text())
    obs, action = np.array(answers["obs"]), np.array(answers["action"])
    np.testing.assert_allclose(Policy.load(folder).act(obs), action, atol=1e-6)
    np.testing.assert_allclose(LearnedReward.load(folder)(obs, action, obs), answers["reward"], atol=1e-5)


def test_it_resumes_from_its_checkpoint_with_its_own_settings(ray_cluster, mlflow_store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_store.tracking_uri)
    out = shutil.copytree(FOLDER, tmp_path / "out")
    [before] = json.loads((out / "results.json").read_text())["runs"]
    called = time.monotonic()
    results = resume_experiment(out, ["env_steps=200"])
    assert 0 < results["startup_s"] < time.monotonic() - called  # not the age of this process
    [after] = results["runs"]
    assert (after["status"], after["env_steps"]) == ("finished", 200)
    assert after["wall_curve"][:2] == before["wall_curve"]
    [[stored]] = [trial["runs"] for trial in json.loads((out / "settings.json").read_text())["trials"]]
    assert stored["hyperparameters"] == migrations.hyperparameters(before["hyperparameters"])
    assert stored["hyperparameters"]["early_bias"] == 0
    assert (results["version"], after["success_curve"], after["used_task_reward"]) == (2, [], False)


def test_its_results_give_a_report():
    [run] = json.loads((FOLDER / "results.json").read_text())["runs"]
    [row] = final_scores(group_runs(read_results(FOLDER).runs)).rows
    assert (row[3].value, row[5].value) == (run["mean_return"], run["score"])
