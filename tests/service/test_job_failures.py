"""Jobs that outlive a stop, a lost node, a lost head and an outage of MLflow."""

import json
import shutil
import time
from pathlib import Path

import pytest

from copt.cache import cache_dir
from copt.demos.dataset import Demos
from copt.errors import InputError
from copt.rllib.embedded import kill
from copt_service.jobs import Jobs
from copt_service.serving.network import answers, usable_port
from copt_service.tracking import open_client

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
EVERY_CALL = {"every_s": 0}


@pytest.fixture(autouse=True)
def fresh_machines(machines):
    yield
    machines.stop_all()


def first_run(machines, job_id):
    """The job's first run, read from the head's disk."""
    files = machines.folder.glob(f"head-*/jobs/{job_id}/out/results.json")
    return next((run for file in files for run in json.loads(file.read_text())["runs"]), {})


def until_run(machines, jobs, job_id, condition):
    def reached():
        done = jobs.get(job_id).done
        if (run := first_run(machines, job_id)) and condition(run):
            return run
        assert not done, jobs.logs(job_id)

    return machines.until(reached)


def finish(jobs, job_id, out):
    assert jobs.wait(job_id).status == "finished", jobs.logs(job_id)
    return jobs.fetch(job_id, out)


def test_a_job_finishes_by_itself_after_its_worker_node_is_lost(machines, slider, assert_tracked, tmp_path):
    head = machines.head("--cpus=0")  # so the trial and its runner are on the node that goes
    worker = machines.worker(head, "--cpus=2", NODE="lost")
    file = slider(env_steps=2000, resources={"runners": 1}, checkpoints=EVERY_CALL)
    (slow := file.parents[1] / "trace" / "slow").touch()
    jobs = Jobs(head["Ray Jobs"])
    job_id = jobs.submit(file)
    before = until_run(machines, jobs, job_id, lambda run: run["checkpoint_steps"])
    worker.kill()
    slow.unlink()
    machines.worker(head, "--cpus=2", NODE="spare")

    (run,) = assert_tracked(finish(jobs, job_id, tmp_path / "out"), head["MLflow"], range(0, 2001, 200))["runs"]
    assert run["curve"][: len(before["curve"])] == before["curve"]
    assert {"lost ray::ImitationR", "spare ray::ImitationR"} <= {file.name for file in slow.parent.iterdir()}


def test_a_job_resumes_after_its_driver_is_killed_and_after_the_service_is_stopped(
    machines, slider, assert_tracked, tmp_path
):
    head = machines.head("--cpus=1", f"--dir=head-{tmp_path.name}")
    file = slider(env_steps=3000, checkpoints=EVERY_CALL)
    (slow := file.parents[1] / "trace" / "slow").touch()
    jobs = Jobs(head["Ray Jobs"])
    job_id = jobs.submit(file)
    before = until_run(machines, jobs, job_id, lambda run: run["checkpoint_steps"] and run["mlflow_run_id"])
    kill(
        [
            p
            for p in head.family()
            if {"copt_service.jobs.driver", "uvicorn"} & {*(p.as_dict(["cmdline"])["cmdline"] or [])}
        ]
    )
    assert jobs.wait(job_id).status == "failed"
    head.wait_for("Starting it again")
    machines.until(lambda: answers("127.0.0.1", int(head["MLflow"].rpartition(":")[2]), "/health"))
    killed_at = first_run(machines, job_id)["env_steps"]
    jobs.resume(job_id)
    until_run(machines, jobs, job_id, lambda run: run["env_steps"] > killed_at)
    assert head.interrupt() == (0, [])
    stopped = first_run(machines, job_id)
    assert (stopped["status"], stopped["checkpoint_steps"]) == ("stopped", stopped["env_steps"])
    slow.unlink()

    head = machines.head("--cpus=1", f"--dir=head-{tmp_path.name}")
    jobs = Jobs(head["Ray Jobs"])
    jobs.resume(job_id)
    (run,) = assert_tracked(finish(jobs, job_id, tmp_path / "out"), head["MLflow"], range(0, 3001, 200))["runs"]
    assert run["mlflow_run_id"] == before["mlflow_run_id"]


def test_a_stopped_job_resumes_on_a_new_cluster_that_shares_only_mlflow(machines, slider, assert_tracked, tmp_path):
    uri = machines.ui("--port=0", f"--store=sqlite:///{tmp_path}/mlflow.db")["MLflow"]
    head = machines.head("--cpus=1", "--tracking-uri", uri)  # like a cluster that is not ours, it advertises no MLflow
    file = slider(env_steps=2000, checkpoints={"every_s": 3600})
    (slow := file.parents[1] / "trace" / "slow").touch()
    with pytest.raises(InputError, match="--tracking-uri"):
        Jobs(head["Ray Jobs"]).submit(file)
    jobs = Jobs(head["Ray Jobs"], tracking_uri=uri)
    job_id = jobs.submit(file)
    shutil.rmtree(file.parent)
    until_run(machines, jobs, job_id, lambda run: run["env_steps"])
    with pytest.raises(InputError, match="still running"):
        jobs.resume(job_id)
    assert jobs.stop(job_id).status == "stopped"
    (stopped,) = json.loads((jobs.fetch(job_id, tmp_path / "stopped") / "results.json").read_text())["runs"]
    assert (stopped["status"], stopped["checkpoint_steps"]) == ("stopped", stopped["env_steps"])
    assert head.interrupt() == (0, [])
    shutil.rmtree(next(machines.folder.glob(f"head-*/jobs/{job_id}")))
    slow.unlink()

    jobs = Jobs(machines.head("--cpus=1", "--tracking-uri", uri)["Ray Jobs"], tracking_uri=uri)
    assert jobs.resume(job_id, ["env_steps=2400"]) == job_id
    (run,) = assert_tracked(finish(jobs, job_id, tmp_path / "out"), uri, range(0, 2401, 200))["runs"]
    assert run["mlflow_run_id"] == stopped["mlflow_run_id"]


def test_a_running_job_outlives_its_head_with_the_disk_and_keeps_its_secret(machines, slider, assert_tracked, tmp_path):
    uri = machines.ui("--port=0", f"--store=sqlite:///{tmp_path}/mlflow.db")["MLflow"]
    head = machines.head("--cpus=1", "--tracking-uri", uri)
    file = slider(env_steps=20_000, evaluation={"every": 1000}, hyperparameters={"updates_per_step": 0.01})
    (slow := file.parents[1] / "trace" / "slow").touch()
    jobs = Jobs(head["Ray Jobs"], tracking_uri=uri)
    job_id = jobs.submit(file, ["env.kwargs.api_key=key-to-the-simulator"])
    before = until_run(machines, jobs, job_id, lambda run: list(tmp_path.glob("artifacts/**/*.ckpt")))
    kill([p for p in head.family() if "copt_service.jobs.driver" in (p.as_dict(["cmdline"])["cmdline"] or [])])
    machines.until(lambda: open_client(uri).get_run(before["mlflow_run_id"]).info.status == "FAILED")
    head.kill()
    shutil.rmtree(next(machines.folder.glob(f"head-*/jobs/{job_id}")))
    slow.unlink()

    head = machines.head("--cpus=1", "--tracking-uri", uri)
    shutil.rmtree(cache_dir("secrets"))  # neither this head nor this client has seen the secret
    jobs = Jobs(head["Ray Jobs"], tracking_uri=uri)
    jobs.resume(job_id, ["env.kwargs.api_key=key-to-the-simulator"])
    (run,) = assert_tracked(finish(jobs, job_id, tmp_path / "out"), uri, range(0, 20_001, 1000))["runs"]
    assert run["wall_curve"][0] == before["wall_curve"][0]  # a run that began again would have taken another time
    assert len(list(tmp_path.glob("artifacts/**/*.ckpt"))) == 1
    files = filter(Path.is_file, tmp_path.rglob("*"))
    assert not [file for file in files if b"key-to-the-simulator" in file.read_bytes()]


def test_training_goes_on_while_mlflow_is_down_and_every_metric_arrives(machines, slider, assert_tracked, tmp_path):
    """MLflow is down when the job is submitted, and again for two minutes in the middle."""
    port = usable_port("127.0.0.1", 0, "")
    uri, options = f"http://127.0.0.1:{port}", [f"--port={port}", f"--store=sqlite:///{tmp_path}/mlflow.db"]
    jobs = Jobs(machines.head("--cpus=1", "--tracking-uri", uri)["Ray Jobs"], tracking_uri=uri)
    file = slider(env_steps=16_000, evaluation={"every": 500})
    (slow := file.parents[1] / "trace" / "slow").touch()
    job_id = jobs.submit(file)
    assert until_run(machines, jobs, job_id, lambda run: run["env_steps"])["mlflow_run_id"] is None

    mlflow = machines.ui(*options)
    before = until_run(machines, jobs, job_id, lambda run: run["mlflow_run_id"])
    mlflow.kill()
    time.sleep(120)
    assert before["env_steps"] + 500 <= first_run(machines, job_id)["env_steps"]
    machines.ui(*options)["MLflow"]
    slow.unlink()
    assert_tracked(finish(jobs, job_id, tmp_path / "out"), uri, range(0, 16_001, 500))


def test_a_gigabyte_of_demonstrations_reaches_a_worker_with_no_shared_disk(machines, slider, assert_tracked, tmp_path):
    head = machines.head("--cpus=0")
    machines.worker(head, "--cpus=1")
    file = slider(width=1024, episodes=1250, steps=200)
    assert file.with_name("demos.npz").stat().st_size > 10**9
    digest = Demos.load(file.with_name("demos.npz")).digest()
    jobs = Jobs(head["Ray Jobs"])
    job_id = jobs.submit(file)
    shutil.rmtree(file.parent)

    (run,) = assert_tracked(finish(jobs, job_id, tmp_path / "out"), head["MLflow"], [0, 200, 400])["runs"]
    assert (run["num_demos"], run["demos_hash"]) == (1250, digest)
    assert Demos.load(tmp_path / "out" / run["demos"]).digest() == digest
    for large in [*tmp_path.rglob("*.npz"), *machines.folder.rglob("*.npz")]:
        large.unlink()
