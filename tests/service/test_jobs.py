"""One `copt serve` with a second node and nothing set up, used as its users would."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import requests

from copt.cache import cache_dir
from copt.core.policy import Policy
from copt.errors import InputError
from copt.local import train
from copt_service.experiment import load_experiment
from copt_service.jobs import Jobs
from copt_service.serving.network import LOCALHOST, usable_port
from copt_service.tracking import open_client

KEY = "key-to-the-simulator"
PASSED = "a-token-from-the-client"
NAME = """it's "$(touch pwned)"; `touch pwned` & <b>bold</b> ${HOME}"""


@pytest.fixture(scope="module")
def service(machines):
    (library := machines.folder / "only-on-the-head").mkdir()
    (library / "rare_library.py").touch()
    (temporary := machines.folder / "a-temporary-folder-with-a-long-path-as-on-macos").mkdir()
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(library)]))
    head = machines.head("--cpus=2", PYTHONPATH=path, TMPDIR=str(temporary))
    return SimpleNamespace(
        head=head,
        worker=machines.worker(head, "--cpus=1", TMPDIR=str(temporary)),
        address=head["Ray Jobs"],
        token_file=Path(head["Token: +in"].rstrip(",")),
        password_file=Path(head["with the password in"]),
        path=path,
    )


@pytest.fixture(scope="module")
def job(machines, service, slider):
    """Two seeds on two runners, from two files and a policy, submitted and fetched through the command line."""
    resources = {"runners": 2, "cpus": 1, "cpus_per_runner": 1}
    file = slider(seeds=[0, 1], stack=True, resources=resources, demos=["demos.npz", "more.npz"], init="start")
    shutil.copy(slider(episodes=2, steps=10).with_name("demos.npz"), file.with_name("more.npz"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(file.parent)
        spec = load_experiment(file).env[0].spec
        small = {"width": 16, "batch_size": 16, "pretrain_steps": 1}
        start = train(spec, file.with_name("demos.npz"), hyperparameters=small, env_steps=0, compile=False).policy()
    start.save(file.with_name("start"))
    for secret in cache_dir("secrets").glob("*.json"):  # of other modules' jobs, in the tests' own cache
        secret.unlink()
    arguments = [f"name={NAME}", f"env.kwargs.api_key={KEY}", "--pass-env=ROBOT_TOKEN", "--address", service.address]
    sent = machines.copt("submit", file, *arguments, ROBOT_TOKEN=PASSED)
    assert sent.returncode == 0, sent.stderr
    shutil.rmtree(file.parent)  # the cluster shares no disk with its client
    job_id, out = sent.stdout.strip(), machines.folder / "fetched"
    followed = machines.copt("jobs", "logs", "--follow", job_id, "--address", service.address)
    assert followed.returncode == 0, followed.stdout + followed.stderr
    fetched = machines.copt("jobs", "fetch", job_id, "--out", out, "--address", service.address)
    assert fetched.returncode == 0, fetched.stderr
    printed = sent.stdout + sent.stderr + followed.stdout + followed.stderr
    results = json.loads((out / "results.json").read_text())
    return SimpleNamespace(id=job_id, out=out, results=results, printed=printed, trace=file.parents[1] / "trace")


def test_a_job_uses_runners_on_both_nodes_and_its_runs_reach_mlflow(service, job, assert_tracked):
    assert {"head ray::ImitationR", "worker ray::ImitationR"} <= {file.name for file in job.trace.iterdir()}
    assert len(assert_tracked(job.out, service.head["MLflow"], [0, 200, 400])["runs"]) == 2
    assert list(job.out.rglob("*.ckpt"))
    assert (job.trace / "home").read_text() == os.environ["HOME"]


def test_a_job_carries_its_files_of_demonstrations_and_its_starting_policy(job):
    assert [run["num_demos"] for run in job.results["runs"]] == [3 + 2] * 2
    assert len(list(job.out.glob("init/*/policy.safetensors"))) == 1


def test_a_name_full_of_shell_characters_stays_text(machines, service, job):
    listed = json.loads(machines.copt("jobs", "list", "--json", "--address", service.address).stdout)["jobs"]
    assert [(entry["name"], entry["status"]) for entry in listed if entry["id"] == job.id] == [(NAME, "finished")]
    assert job.results["name"] == NAME
    assert open_client(service.head["MLflow"]).get_run(job.results["mlflow_run_id"]).info.run_name == NAME
    assert not [file for folder in (machines.folder, Path(service.head["Logs"])) for file in folder.rglob("pwned")]


LOAD_MODEL = """
import json, sys
sys.modules["ray"] = sys.modules["copt"] = None
import mlflow, numpy as np
mlflow.set_tracking_uri(sys.argv[1])
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[2]).predict(np.float32(json.loads(sys.argv[3]))).tolist()))
"""


def test_the_logged_model_acts_like_the_policy_without_ray_or_copt(service, job):
    run, obs = job.results["runs"][1], [[0.1, 0.2], [-0.3, 0.4], [0.9, -0.9]]
    arguments = [service.head["MLflow"], f"runs:/{run['mlflow_run_id']}/policy", json.dumps(obs)]
    login = {"MLFLOW_TRACKING_USERNAME": "admin", "MLFLOW_TRACKING_PASSWORD": service.password_file.read_text()}
    command = [sys.executable, "-c", LOAD_MODEL, *arguments]
    loaded = subprocess.run(command, env=os.environ | login, capture_output=True, text=True)
    assert loaded.returncode == 0, loaded.stderr
    expected = Policy.load(job.out / run["policy"]).act(np.float32(obs))
    np.testing.assert_allclose(json.loads(loaded.stdout), expected, atol=1e-6)


def test_the_parent_holds_the_outcome_and_every_run_names_its_demonstrations(service, job):
    client, runs = open_client(service.head["MLflow"]), job.results["runs"]
    parent = client.get_run(job.results["mlflow_run_id"])
    assert parent.data.metrics["eval/return"] == pytest.approx(np.mean([run["mean_return"] for run in runs]))
    for tracked in (parent, client.get_run(runs[0]["mlflow_run_id"])):
        [used] = tracked.inputs.dataset_inputs
        assert runs[0]["demos_hash"].startswith(used.dataset.digest)
        assert json.loads(used.dataset.profile)["num_rows"] == 3 * 20 + 2 * 10


def test_a_registered_policy_is_the_chosen_runs(machines, service, job):
    refused = machines.copt("register", job.out, "slider")
    assert refused.returncode == 2 and "--run" in refused.stderr
    run = job.results["runs"][1]
    assert machines.copt("register", job.out, "slider", "--run", run["name"]).stdout == "models:/slider/1\n"
    assert open_client(service.head["MLflow"]).get_model_version("slider", "1").run_id == run["mlflow_run_id"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_mlflow_ui_shows_the_parent_its_children_and_the_curve(service, job, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    url, parent, runs = service.head["MLflow"], job.results["mlflow_run_id"], job.results["runs"]
    experiment = f"{url}/#/experiments/{open_client(url).get_run(parent).info.experiment_id}"
    [table] = set(re.findall(r"Runs: +(\S+)", job.printed))  # the client's link is also the job's
    expect.set_options(timeout=180_000)
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        login = {"username": "admin", "password": service.password_file.read_text()}
        page = browser.new_page(http_credentials=login, viewport={"width": 1500, "height": 1000})
        page.set_default_timeout(180_000)
        page.goto(table)
        expect(page.get_by_text("Slider demonstrations").first).to_be_visible()
        page.goto(re.search(r"Curves: (\S+)", job.printed)[1])
        for run in runs:
            expect(page.get_by_role("link", name=run["name"]).first).to_be_visible()
        page.screenshot(path=tmp_path / "curves.png")
        page.goto(f"{experiment}/runs/{parent}")
        expect(page.get_by_text(NAME).first).to_be_visible()
        expect(page.get_by_text("2 finished").first).to_be_visible()
        for run in runs:
            expect(page.get_by_role("link", name=run["name"]).first).to_be_visible()
        page.screenshot(path=tmp_path / "parent.png")
        page.goto(f"{experiment}/runs/{runs[0]['mlflow_run_id']}/model-metrics")
        page.get_by_placeholder("Search metric charts").fill("eval/return")
        charts = page.locator(".js-plotly-plot")
        expect(charts).to_have_count(1)
        page.wait_for_function("document.querySelector('.js-plotly-plot')?.data?.[0]?.y?.length === 3")
        drawn = charts.evaluate("plot => [[...plot.data[0].x], [...plot.data[0].y]]")
        page.screenshot(path=tmp_path / "curve.png")
    np.testing.assert_allclose(np.transpose(drawn), runs[0]["curve"])


def test_another_account_can_neither_read_nor_change_anything(machines, service, job, tmp_path, monkeypatch):
    mlflow, address = service.head["MLflow"], service.address
    assert requests.get(f"{address}/api/jobs/").status_code == 401
    assert requests.get(f"{mlflow}/api/2.0/mlflow/experiments/get?experiment_id=0").status_code == 401
    assert requests.put(f"{mlflow}/api/2.0/mlflow-artifacts/artifacts/1/slider.py", b"").status_code == 401
    above_logs = Path(service.head["Logs"]).resolve().parent
    private = [service.token_file, service.password_file, above_logs, machines.folder / "head-0"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in private] == [0o600, 0o600, 0o700, 0o700]
    with pytest.raises(InputError, match="refused the token"):
        Jobs(address, token="wrong").submit("quickstart")
    jobs = Jobs(address)
    monkeypatch.setenv("HOME", str(tmp_path))  # another user of this machine
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(InputError, match="MLFLOW_TRACKING_PASSWORD"):
        jobs.fetch(job.id, tmp_path / "out")
    with pytest.raises(InputError, match="needs a token"):
        Jobs(service.address).list()


def test_no_secret_reaches_a_log_a_result_a_store_or_a_command_line(machines, service, job):
    token = service.token_file.read_text()
    files = list(machines.folder.rglob("*"))  # the nodes' temporary folders among them
    texts = {file: file.read_bytes() for file in files if file.is_file()}
    assert {"mlflow.db", "results.json", "request.json", "raylet.out", "mlflow.log"} <= {file.name for file in texts}
    texts["printed"] = job.printed.encode()
    texts["jobs"] = requests.get(f"{service.address}/api/jobs/", headers={"Authorization": f"Bearer {token}"}).content
    texts["commands"] = repr([process.as_dict(["cmdline"]) for process in service.head.family()]).encode()
    for secret in (token, service.password_file.read_text(), KEY):
        assert not [name for name, text in texts.items() if secret.encode() in text]
    # Ray logs its workers' variables on each node, in a folder that only the node's account can read.
    assert not [name for name, text in texts.items() if PASSED.encode() in text and "/logs/" not in str(name)]


def test_everything_listens_on_loopback_only(service):
    ours = {process.pid for process in service.head.family() + service.worker.family()}
    hosts = {c.laddr.ip for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN and c.pid in ours}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


def test_mistaken_requests_are_explained(service, job, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")  # Ray's own client would prefer this to its argument
    jobs = Jobs(service.address)
    with pytest.raises(InputError, match=f"Did you mean '{job.id}'"):
        jobs.logs(job.id[:-1])
    with pytest.raises(InputError, match="never overwritten"):
        jobs.fetch(job.id, job.out)
    with pytest.raises(InputError, match="env_steps"):
        jobs.submit("quickstart", ["env_step=5"])
    with pytest.raises(InputError, match="cannot change on resuming"):
        jobs.resume(job.id, ["method=bc"])
    with pytest.raises(InputError, match="No usable answer"):
        Jobs(f"127.0.0.1:{usable_port(LOCALHOST, 0, '')}").list()


def test_an_import_missing_on_a_worker_is_named(machines, service, slider):
    arguments = [slider(), "env.kwargs.needs=rare_library", "--follow", "--address", service.address]
    failed = machines.copt("submit", *arguments, PYTHONPATH=service.path)
    assert failed.returncode == 1, failed.stderr
    assert "On node" in failed.stdout and "rare_library" in failed.stdout and "Traceback" not in failed.stdout


@pytest.mark.slow
def test_of_two_resumes_at_once_one_is_refused_and_the_other_is_pending_while_it_waits(machines, service, job):
    def resume(_):
        try:
            return Jobs(service.address).resume(job.id, ["env_steps=1e6", "resources.cpus=9", "resources.wait_s=900"])
        except InputError as error:
            return error

    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(resume, range(2)))
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["InputError", "str"]
    jobs = Jobs(service.address)
    with pytest.raises(InputError, match="still running"):
        jobs.delete(job.id)
    machines.until(lambda: jobs.get(job.id).done or "Waiting up to" in jobs.logs(job.id))
    assert jobs.get(job.id).status == "pending", jobs.logs(job.id)  # no node has nine CPUs
    assert jobs.stop(job.id).status == "stopped"


@pytest.mark.slow
def test_deleting_a_job_removes_its_files_and_keeps_its_curves(machines, service, job, tmp_path):
    deleted = machines.copt("jobs", "delete", job.id, "--address", service.address)
    assert deleted.returncode == 0, deleted.stderr
    jobs = Jobs(service.address)
    assert job.id not in [listed.id for listed in jobs.list()]
    assert not (machines.folder / "head-0" / "jobs" / job.id).exists()
    assert not list((machines.folder / "head-0").rglob("*.ckpt"))
    assert not [file for file in cache_dir("secrets").iterdir() if KEY in file.read_text()]
    with pytest.raises(InputError, match="Neither"):
        jobs.fetch(job.id, tmp_path / "out")
    assert open_client(service.head["MLflow"]).get_metric_history(
        job.results["runs"][0]["mlflow_run_id"], "eval/return"
    )


def test_ctrl_c_leaves_no_process_and_no_token(service):
    assert service.worker.interrupt() == (0, [])
    assert service.head.interrupt() == (0, [])
    assert not service.token_file.exists() and not service.password_file.exists()
