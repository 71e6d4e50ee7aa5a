"""`copt run` and `copt resume` with real processes, on a tiny environment of the user's own."""

import json
import resource
import shutil
import signal
import sys

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from copt.demos.dataset import Demos
from copt_service.cli import main
from copt_service.tracking import open_client

COPT = [sys.executable, "-P", "-m", "copt_service"]
BUDGET = 1000
STEPS = range(0, BUDGET + 1, 200)
FAULTY = """
import time
from slider import Slider

class Faulty(Slider):
    '''Fails on a step that the check of the demonstrations does not reach.'''
    steps = 0

    def __init__(self, fault, **kwargs):
        super().__init__(**kwargs)
        self.fault = fault

    def step(self, action):
        self.steps += 1
        if self.steps > 300 and self.fault == "raise":
            raise RuntimeError("the rail has snapped")
        if self.steps > 300:
            time.sleep(3600)
        return super().step(action)
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Project:
    """An experiment file, and the folder that it runs into."""

    def __init__(self, file, machines, uri):
        self.file, self.machines, self.uri = file, machines, uri
        self.out, self.trace = file.parent / "out", file.parent.with_name("trace")
        self.env = {"MLFLOW_TRACKING_URI": uri}
        (file.parent / "faulty.py").write_text(FAULTY)

    def envs(self, *faults):
        """An override for the sound environment's faulty twins; None stands for itself."""
        sound = {"id": "slider:Slider", "kwargs": {"width": 2, "trace": str(self.trace)}, "max_episode_steps": 20}
        faulty = {"id": "faulty:Faulty", "max_episode_steps": 400}
        twins = {fault: faulty | {"kwargs": sound["kwargs"] | {"fault": fault}} for fault in faults if fault}
        return "env=" + json.dumps([twins.get(fault, sound) for fault in faults])

    def start(self, *overrides):
        return self.machines.start(*COPT, "run", self.file, "--out", self.out, *overrides, **self.env)

    def start_slowly(self, *overrides):
        """Returns in mid-training, after a checkpoint. Training crawls until `hurry`."""
        (self.trace / "slow").touch()
        self.command = self.start("checkpoints.every_s=0", *overrides)
        self.until(lambda: self.runs and self.runs[0]["checkpoint_steps"])
        return self.command

    def until(self, condition):
        def checked():
            assert self.command.process.poll() is None, self.command.log.read_text()
            return condition()

        return self.machines.until(checked)

    def hurry(self):
        (self.trace / "slow").unlink()

    def finish(self, command, status=0):
        assert command.process.wait() == status, command.log.read_text()
        assert "Traceback" not in command.log.read_text()
        return command.log.read_text()

    def run(self, *overrides, status=0):
        return self.finish(self.start(*overrides), status)

    def resume(self, *overrides, status=0):
        return self.finish(self.machines.start(*COPT, "resume", self.out, *overrides, **self.env), status)

    def process(self, title):
        return next(p for p in self.command.family() if p.name().startswith(f"ray::{title}"[:15]))

    @property
    def results(self):
        return json.loads((self.out / "results.json").read_text())

    @property
    def runs(self):
        return self.results["runs"] if (self.out / "results.json").exists() else []

    @property
    def outcome(self):
        """The first run's curve and every bit of its weights."""
        folder = self.out / self.runs[0]["policy"]
        weights = {(f.name, k): w.tobytes() for f in folder.glob("*.safetensors") for k, w in load_file(f).items()}
        return self.runs[0]["curve"], weights


@pytest.fixture(scope="module")
def new_project(slider, machines, mlflow_store):
    def make(**keys):
        tiny = {"hyperparameters": {"round_steps": 20, "updates_per_step": 0.1}, "resources": {"cpus": 1}}
        return Project(slider(**tiny | {"env_steps": BUDGET} | keys), machines, mlflow_store.tracking_uri)

    return make


@pytest.fixture
def project(new_project):
    return new_project()


@pytest.fixture(scope="module")
def undisturbed(new_project):
    project = new_project()
    project.printed = project.run("name=it's $(here); [bold]")
    return project


def test_a_run_writes_its_results_settings_and_mlflow_runs(undisturbed, assert_tracked):
    results = assert_tracked(undisturbed.out, undisturbed.uri, STEPS)
    (run,) = results["runs"]
    demos = Demos.load(undisturbed.file.with_name("demos.npz"))
    assert (run["env"], run["method"], run["seed"], run["settings"]) == ("slider:Slider", "copt-ail", 0, {})
    assert (run["env_steps"], run["updates"], run["eval_steps"]) == (BUDGET, BUDGET // 10, 20 * len(STEPS))
    assert run["score"] == pytest.approx(run["curve"][-1][1] / demos.mean_return)
    assert results["name"] == "it's $(here); [bold]" and not results["selected_by_true_return"]

    (trial,) = json.loads((undisturbed.out / "settings.json").read_text())["trials"]
    assert trial["runs"][0]["hyperparameters"]["width"] == 16 and "gamma" in trial["runs"][0]["hyperparameters"]
    params = open_client(undisturbed.uri).get_run(run["mlflow_run_id"]).data.params
    assert (params["hyperparameters.width"], params["demos_hash"]) == (
        "16",
        Demos.load(undisturbed.out / run["demos"]).digest(),
    )


def test_piped_output_is_our_own_plain_lines(undisturbed):
    asides = ("Slider: ", "Curves: ", "Waiting for a trial")  # notices, the link, and a slow start on a busy machine
    first, *lines = [line for line in undisturbed.printed.splitlines() if not line.startswith(asides)]
    assert first.startswith("it's $(here); [bold]: 1 run in 1 trial of 1 CPU")
    assert all(line.startswith("[") and "Slider-copt-ail-seed0" in line for line in lines[: lines.index("")])
    assert "finished at 1,000 steps  score" in undisturbed.printed and "\x1b" not in undisturbed.printed
    assert str(undisturbed.out / "results.json") in undisturbed.printed


def test_stopping_and_resuming_equals_not_stopping_and_leaves_nothing_behind(
    project, undisturbed, assert_tracked, tmp_path
):
    project.env["HOME"] = str(tmp_path)
    (project.trace / "slow").touch()
    project.command = project.start("checkpoints.every_s=1e6")
    project.until(lambda: project.runs and project.runs[0]["env_steps"])
    assert project.command.interrupt() == (130, [])
    (run,) = project.runs
    assert run["status"] == "stopped" and 0 < run["checkpoint_steps"] == run["env_steps"] < BUDGET
    assert open_client(project.uri).get_run(run["mlflow_run_id"]).info.status == "KILLED"

    project.hurry()
    project.out = project.out.rename(project.out.with_name("moved"))
    assert "restored" in project.resume()
    assert project.outcome == undisturbed.outcome
    assert assert_tracked(project.out, project.uri, STEPS)["runs"][0]["mlflow_run_id"] == run["mlflow_run_id"]
    assert not list(tmp_path.iterdir())


def test_failures_are_marked_while_the_rest_finish_and_a_larger_budget_continues(project):
    sweep = ["method=copt-ail,bc", "search.space.density_decay=0,1e9"]
    printed = project.run(project.envs(None, "raise"), *sweep, "stack=true", "resources.max_concurrent=1", status=1)
    before = {run["name"]: run for run in project.runs}
    assert "4 trials" in printed and "Best for copt-ail, chosen by true return" in printed
    assert project.results["selected_by_true_return"]
    assert project.results["best_settings"] == {"copt-ail": {"density_decay": 0}}
    assert [name for name, run in before.items() if run["status"] == "finished"] == [
        "Slider-copt-ail-c0-seed0",
        "Slider-bc-seed0",
    ]
    assert before["Slider-copt-ail-c1-seed0"]["error"].startswith("diverged")
    assert before["Faulty-copt-ail-c0-seed0"]["error"] == "RuntimeError: the rail has snapped"
    assert "faulty.py" in (project.out / "errors/Faulty-bc-seed0.txt").read_text()
    client = open_client(project.uri)
    assert all(client.get_run(run["mlflow_run_id"]).info.status == run["status"].upper() for run in before.values())

    project.resume("tasks.Slider.env_steps=1400", status=1)
    after = {run["name"]: run for run in project.runs}
    longer, shorter = after["Slider-copt-ail-c0-seed0"], before["Slider-copt-ail-c0-seed0"]
    assert (longer["status"], longer["curve"][:-2]) == ("finished", shorter["curve"])
    logged = client.get_metric_history(shorter["mlflow_run_id"], "eval/return")
    assert sorted(metric.step for metric in logged) == [*STEPS, 1200, 1400]
    assert all(after[name] == before[name] for name in ("Slider-bc-seed0", "Slider-copt-ail-c1-seed0"))


@pytest.mark.slow
def test_after_kill_9_of_the_driver_resuming_equals_not_stopping(project, undisturbed, assert_tracked):
    command = project.start_slowly()
    family = command.family()
    command.process.kill()
    command.process.wait()
    project.hurry()
    assert "restored" in project.resume()
    assert project.outcome == undisturbed.outcome
    assert_tracked(project.out, project.uri, STEPS)
    project.machines.until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))


@pytest.mark.usefixtures("ray_cluster")
class TestBadInput:
    @pytest.mark.parametrize(
        ("overrides", "message"),
        [
            (["sedes=1"], "Did you mean 'seeds'"),
            (["method=copt"], "Unknown method 'copt'"),
            (["env=dm_control/walker-rnu"], "walker-run"),
            (["demos=nowhere.npz"], "nowhere.npz"),
            (["env.kwargs.width=3"], "shape"),
            (["num_demos=4"], "there are 3"),
            (["resources.runners=64"], "does not fit"),
            (["checkpoints.path=/dev/null/x"], "Cannot write checkpoints"),
            (["demos={expert: {env_steps: 1, method: bc}}"], "needs demonstrations itself"),
            (["env_steps"], "Write key=value"),
            (["stop.success_rate=0.9"], "needs a success rate"),
            (["search={space: {gamma: [0.9]}, metric: success_rate}"], "needs a success rate"),
            (["stop.score=0.9", "env.max_episode_steps=60"], "60 steps and the recordings 20"),
            (["init=nowhere"], "holds no policy.json"),
            (["env.kwargs.needs=absent"], 'slider.py", line'),
            (["num_demos=4", "--dry-run"], "there are 3"),
            (["checkpoints.path=/dev/null/x", "--dry-run"], "Check checkpoints.path"),
        ],
    )
    def test_it_ends_in_status_2_before_anything_is_written(self, project, capsys, overrides, message):
        assert main(["run", str(project.file), "--out", str(project.out), *overrides]) == 2
        assert message in capsys.readouterr().err and not project.out.exists()

    def test_a_dry_run_describes_the_runs_and_writes_nothing(self, project, capsys, monkeypatch):
        monkeypatch.chdir(project.file.parent)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setattr("copt_service.tuning.preview.SAMPLE_S", 0)
        before = contents(project.file.parent)
        assert main(["run", "slide.yaml", "--dry-run", "method=copt-ail,bc", "checkpoints.path=store"]) == 0
        printed = capsys.readouterr().out
        assert all(words in printed for words in ("Slider-bc-seed0", "2 trials of 1 CPU; 2 at a time", "time: about"))
        assert contents(project.file.parent) == before

    def test_an_existing_folder_is_never_overwritten(self, undisturbed, capsys):
        before = undisturbed.results
        assert main(["run", str(undisturbed.file), "--out", str(undisturbed.out)]) == 2
        assert "copt resume" in capsys.readouterr().err and undisturbed.results == before

    @pytest.mark.parametrize(
        ("removed", "overrides", "message"),
        [
            ("settings.json", [], "Name the folder"),
            ("checkpoints", ["env_steps=2000"], "has no checkpoint"),
            (None, ["env_steps=500"], "already taken 1,000"),
            (None, ["seeds=5"], "seeds cannot change"),
            (None, ["env.kwargs.token=abc"], "not a masked secret"),
            (None, ["env_steps=2000", "resources.envs_per_runner=2"], "began with 1 env"),
        ],
    )
    def test_resuming_refuses_what_would_not_continue_the_run(
        self, undisturbed, tmp_path, capsys, removed, overrides, message
    ):
        out = shutil.copytree(undisturbed.out, tmp_path / "out", ignore=lambda *_: [removed])
        assert main(["resume", str(out), *overrides]) == 2
        assert message in capsys.readouterr().err

    @pytest.mark.parametrize("fault", ["damaged", "has changed since", "Make room"])
    def test_a_finished_run_stays_as_it_is_if_it_cannot_be_extended(
        self, undisturbed, tmp_path, capsys, monkeypatch, fault
    ):
        out = shutil.copytree(undisturbed.out, tmp_path / "out")
        if fault == "damaged":
            (file,) = out.glob("checkpoints/*/*.ckpt")
            file.write_bytes(file.read_bytes()[:-9])
        before = contents(out)
        if fault == "has changed since":
            monkeypatch.syspath_prepend(undisturbed.file.parent)
            monkeypatch.setattr("slider.sense", lambda x, width: np.full(width, x / 2, np.float32))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100 if fault == "Make room" else limits[0], limits[1]))
            assert main(["resume", str(out), "env_steps=2000"]) == 2
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert fault in capsys.readouterr().err and contents(out) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "overrides", "restarts"),
    [
        ("ImitationTrial", [], True),
        ("ImitationRunner", ["resources.runners=1"], False),
        ("_WrappedExecutable", ["resources.learners=1"], True),
    ],
    ids=["trial", "runner", "learner"],
)
def test_kill_9_of_a_worker_changes_nothing(project, undisturbed, assert_tracked, victim, overrides, restarts):
    command = project.start_slowly(*overrides)
    project.process(victim).kill()
    project.hurry()
    printed = project.finish(command)
    assert ("Restarting from the last checkpoint" in printed) == ("restored" in printed) == restarts
    assert project.outcome == undisturbed.outcome
    assert_tracked(project.out, project.uri, STEPS)


@pytest.mark.slow
def test_two_learners_go_on_after_one_is_killed(new_project, assert_tracked):
    project = new_project(resources={"learners": 2})
    command = project.start_slowly()
    project.process("_WrappedExecutable").kill()
    project.hurry()
    assert "restored" in project.finish(command)
    assert_tracked(project.out, project.uri, STEPS)


@pytest.mark.slow
def test_on_a_full_disk_training_goes_on_and_the_last_checkpoint_stays_usable(project, undisturbed):
    command = project.start_slowly()
    size = next(project.out.glob("checkpoints/*/*.ckpt")).stat().st_size
    project.process("ImitationTrial").rlimit(resource.RLIMIT_FSIZE, (size // 2, size // 2))
    command.wait_for("Could not write a checkpoint")
    command.process.send_signal(signal.SIGTERM)
    project.finish(command, 130)
    assert project.runs[0]["checkpoint_steps"] < project.runs[0]["env_steps"]
    project.hurry()
    project.resume()
    assert project.outcome == undisturbed.outcome


@pytest.mark.slow
def test_resuming_from_s3_equals_not_stopping(project, undisturbed, s3):
    assert project.start_slowly("checkpoints.path=s3://copt/runs").interrupt() == (130, [])
    assert len(s3.list_objects_v2(Bucket="copt")["Contents"]) == 2 and not (project.out / "checkpoints").exists()
    project.hurry()
    assert "restored" in project.resume()
    assert project.outcome == undisturbed.outcome


@pytest.mark.slow
def test_a_runner_that_yields_nothing_ends_in_a_clear_error(project):
    watch = ["resources.runners=1", "resources.retries=0", "resources.stall_s=60"]
    assert "yields nothing" in project.run(project.envs("hang"), "env.max_episode_steps=20", *watch, status=1)
    assert project.runs[0]["status"] == "failed" and project.runs[0]["env_steps"] < BUDGET


@pytest.mark.slow
def test_trials_with_runners_take_turns_in_one_process(project, assert_tracked):
    project.run("seeds=0..2", "resources.runners=1", "evaluation.runners=1")
    assert len(assert_tracked(project.out, project.uri, STEPS)["runs"]) == 3


@pytest.mark.slow
def test_nodes_are_awaited_with_a_message_but_not_for_ever(project):
    printed = project.run("resources.runners=4096", "resources.wait_s=8", status=1)
    assert "Waiting up to 8 s for the cluster to grow" in printed and "No nodes" in project.runs[0]["error"]


@pytest.mark.slow
def test_optuna_with_asha_prunes_and_resumes(project):
    search = {"space": {"actor_rate": {"log_uniform": [1e-6, 1e-2]}}, "algorithm": "optuna", "samples": 5}
    search["asha"] = {"grace_steps": 200, "reduction": 4}
    command = project.start_slowly(f"search={json.dumps(search)}", "resources.max_concurrent=1")
    assert command.interrupt()[0] == 130
    project.resume()
    assert len({run["settings"]["actor_rate"] for run in project.runs}) == len(project.runs) == 5
    assert {run["status"] for run in project.runs} == {"finished", "pruned"}
    assert all((run["env_steps"] == BUDGET) == (run["status"] == "finished") for run in project.runs)


@pytest.mark.slow
def test_an_expert_is_trained_first_and_that_too_resumes(project, assert_tracked):
    expert = {"env_steps": BUDGET, "episodes": 4, "hyperparameters": {"width": 16, "batch_size": 16, "round_steps": 20}}
    (project.trace / "slow").touch()
    command = project.start(f"demos={json.dumps({'expert': expert})}", "num_demos=2")
    command.wait_for("expert-seed0 .* steps")
    assert command.interrupt() == (130, [])
    assert project.runs[0]["status"] == "pending"
    project.hurry()
    assert "restored" in project.resume()
    (run,) = assert_tracked(project.out, project.uri, STEPS)["runs"]
    recorded = Demos.load(project.out / run["demos"])
    assert (len(recorded.episodes), run["num_demos"], run["expert_return"]) == (4, 2, recorded.mean_return)
    assert_tracked(project.out / "experts", project.uri, [0, BUDGET])
