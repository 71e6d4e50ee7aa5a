import json
import math
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from copt.errors import InputError
from copt.redaction import redact
from copt_service.tracking import Tracker, open_client
from copt_service.tracking.journal import Journal


def history(client, run_id, name="eval/return"):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run_id, name))


def runs_of(client, experiment):
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    assert len({run.info.run_name for run in found}) == len(found)
    return {run.info.run_name: run for run in found}


def test_runs_arrive_with_their_text_intact_and_without_secrets(mlflow_store, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-very-secret-token")
    name = """it's "$(x)" `y`; % --"""
    (tmp_path / "report").mkdir()
    (tmp_path / "report" / "page.html").write_text("page")
    (tmp_path / "walk.gif").write_text("film")
    tracker = Tracker(tmp_path, name, mlflow_store.tracking_uri)
    tracker.start("experiment", name)
    settings = {"kwargs": {"api_key": "k", "url": "http://me:pw@host/", "a(b)": 1}}
    tracker.start(name, "child", settings, {"demos_hash": "abc"}, parent="experiment")
    tracker.metrics(name, 0, {"eval/return": 1.5, "eval/score": None, "loss/critic": math.nan})
    tracker.metrics(name, 5, {"not a legal name!": 1, "../up": 2, "eval/return": 2})
    tracker.artifact(name, tmp_path / "missing.txt")
    tracker.model(name, tmp_path / "missing")
    tracker.metrics(name, 10, {"eval/return": 2.5})
    tracker.artifact("experiment", tmp_path / "report")
    tracker.artifact(name, tmp_path / "walk.gif", "videos/last.gif")
    tracker.end(name, "failed", "no luck with a-very-secret-token")
    tracker.end("experiment", "stopped")
    assert tracker.close()

    runs = runs_of(mlflow_store, name)
    parent, child = runs[name], runs["child"]
    assert (parent.info.status, child.info.status) == ("KILLED", "FAILED")
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id == tracker.run_id("experiment")
    assert child.data.params == {"kwargs.api_key": "***", "kwargs.url": "http://host/", "kwargs.a_b_": "1"}
    assert child.data.tags["copt.error"] == "no luck with ***"
    assert child.data.tags["version.python"] == sys.version.split()[0]
    assert history(mlflow_store, child.info.run_id) == [(0, 1.5), (5, 2), (10, 2.5)]
    assert (child.data.metrics["not a legal name_"], child.data.metrics["___up"]) == (1, 2)
    assert Path(mlflow_store.download_artifacts(parent.info.run_id, "report/page.html")).read_text() == "page"
    assert Path(mlflow_store.download_artifacts(child.info.run_id, "videos/last.gif")).read_text() == "film"
    assert "a-very-secret-token" not in (tmp_path / "tracking" / "events.jsonl").read_text()


KILLED = """
import os, sys, psutil
from copt_service.tracking import Tracker
tracker = Tracker(sys.argv[1], "killed", sys.argv[2])
tracker.start("a", "a", {"env_steps": 20, "seed": 0})
tracker.metrics("a", 0, {"eval/return": 0})
assert tracker.flush()
tracker.metrics("a", 10, {"eval/return": 1})
tracker.metrics("a", 20, {"eval/return": 2})
assert "mlflow" not in sys.modules
print(psutil.Process().children()[0].pid, flush=True)
os.kill(os.getpid(), 9)
"""


def test_after_a_kill_the_same_run_goes_on_with_no_step_repeated_or_missing(mlflow_store, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path, mlflow_store.tracking_uri], capture_output=True)
    assert killed.returncode == -9, killed.stderr
    while psutil.pid_exists(sender := int(killed.stdout)) and psutil.Process(sender).status() != "zombie":
        time.sleep(0.05)
    (run,) = runs_of(mlflow_store, "killed").values()
    assert (run.info.status, run.data.metrics) == ("FAILED", {"eval/return": 2})
    assert "killed" in run.data.tags["copt.error"]
    journal = Journal(tmp_path)
    with journal.events.open("a") as file:
        file.write('\0\0\n{"kind": "metr')
    progress = journal.progress()
    progress.offset, progress.run_ids = 0, {}  # as if MLflow's replies had been lost
    journal.save(progress)

    tracker = Tracker(tmp_path, "killed")
    tracker.start("a", "a", {"env_steps": 30, "seed": 0})
    tracker.metrics("a", 20, {"eval/return": 99})
    tracker.metrics("a", 30, {"eval/return": 3})
    tracker.end("a", "finished")
    assert tracker.close()

    (run,) = runs_of(mlflow_store, "killed").values()
    assert history(mlflow_store, run.info.run_id) == [(0, 0), (10, 1), (20, 2), (30, 3)]
    assert (run.info.status, run.data.params["env_steps"], run.data.tags["resumed.env_steps"]) == (
        "FINISHED",
        "20",
        "30",
    )


def test_a_fork_sends_its_history_to_new_runs_and_a_discarded_run_is_deleted(mlflow_store, tmp_path):
    tracker = Tracker(tmp_path, "forks", mlflow_store.tracking_uri)
    for key in ("kept", "wrong"):
        tracker.start(key, key)
        tracker.metrics(key, 0, {"eval/return": 1})
    tracker.discard("wrong")
    tracker.discard("wrong")
    assert tracker.close()
    assert runs_of(mlflow_store, "forks").keys() == {"kept"}

    fork = Tracker(tmp_path, "forks", fork=True)
    fork.metrics("kept", 1, {"eval/return": 2})
    assert fork.close()
    assert history(mlflow_store, tracker.run_id("kept")) == [(0, 1)]
    assert history(mlflow_store, fork.run_id("kept")) == [(0, 1), (1, 2)]
    assert mlflow_store.get_run(fork.run_id("wrong")).info.lifecycle_stage == "deleted"


def test_two_trackers_may_create_one_store_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    trackers = {name: Tracker(tmp_path / name, "shared") for name in "ab"}
    for name, tracker in trackers.items():
        tracker.start("run", name)
    assert all(tracker.close() for tracker in trackers.values())
    assert runs_of(open_client(), "shared").keys() == {"a", "b"}
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b", "copt-runs"}


def test_a_deleted_experiment_does_not_swallow_new_runs(mlflow_store, tmp_path):
    mlflow_store.delete_experiment(mlflow_store.create_experiment("deleted"))
    tracker = Tracker(tmp_path, "deleted", mlflow_store.tracking_uri)
    tracker.start("a", "a")
    assert tracker.close()
    assert runs_of(mlflow_store, "deleted (2)").keys() == {"a"}


@pytest.mark.slow
def test_a_policy_is_logged_once_and_a_later_one_takes_its_place(mlflow_store, tmp_path, monkeypatch):
    import mlflow

    from copt.local import train

    policies = train("CartPole-v1", method="expert", seeds=[0, 1], env_steps=0)
    tracker = Tracker(tmp_path, "models", mlflow_store.tracking_uri)
    tracker.start("a", "a")
    for seed in (0, 0, 1):
        policies.policy(seed).save(tmp_path / str(seed))
        tracker.model("a", tmp_path / str(seed))
    assert tracker.close()

    assert len(mlflow_store.get_run(tracker.run_id("a")).outputs.model_outputs) == 2
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_store.tracking_uri)
    obs = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    first, last = (policies.policy(seed).act(obs).tolist() for seed in (0, 1))
    assert mlflow.pyfunc.load_model(f"runs:/{tracker.run_id('a')}/policy").predict(obs).tolist() == last != first


def test_a_full_disk_only_delays_events(tmp_path):
    journal = Journal(tmp_path)
    journal.open_for_writing("full")
    events, journal.events = journal.events, Path("/dev/full")
    journal.append({"n": 1})
    assert not journal.write_pending()
    journal.events = events
    journal.append({"n": 2})
    assert [event for event, _ in journal.read(0)][1:] == [{"n": 1}, {"n": 2}]


def test_a_journal_of_another_version_is_refused(tmp_path):
    (tmp_path / "tracking").mkdir()
    (tmp_path / "tracking" / "events.jsonl").write_text(json.dumps({"version": 99}) + "\n")
    with pytest.raises(InputError, match="another version"):
        Tracker(tmp_path, "future")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://me:p@ss@db:5432/mlflow", "postgresql://db:5432/mlflow"),
        ("postgresql://db/mlflow?password=abc&sslmode=require", "postgresql://db/mlflow?password=***&sslmode=require"),
        ("sqlite:////home/me@work/mlflow.db", "sqlite:////home/me@work/mlflow.db"),
    ],
)
def test_addresses_are_shown_without_their_logins(text, shown):
    assert redact(text) == shown
