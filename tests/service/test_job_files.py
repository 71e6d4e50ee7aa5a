"""A job's folder and its copy in a real MLflow server with several accounts. Only the last test needs Ray."""

import http.client
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests

from copt.errors import InputError
from copt_service.jobs import Jobs, stored
from copt_service.jobs.mirror import MISSING, Mirror, Superseded
from copt_service.tracking import Tracker, open_client
from copt_service.tracking.files import Denied, Files
from copt_service.tracking.journal import Journal
from copt_service.tracking.naming import experiment_id

pytestmark = pytest.mark.slow
LIMIT = 20_000


@pytest.fixture(autouse=True)
def as_ann(accounts, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", accounts.uri)
    with accounts.login("ann"):
        yield


@pytest.fixture
def proxy(accounts, monkeypatch):
    """Puts a proxy before MLflow that refuses large bodies, and fails uploads whose name is in the set it returns."""
    failing = set()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = 413, b"<html>Request Entity Too Large</html>"
            if self.path.rpartition("/")[2] in failing:
                status = 502
            elif len(body) <= LIMIT:
                server = http.client.HTTPConnection(accounts.uri.removeprefix("http://"))
                server.request(self.command, self.path, body, dict(self.headers))
                status, content = (reply := server.getresponse()).status, reply.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_DELETE = relay

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        yield failing
        server.shutdown()


def train(folder, steps, size=10):
    """Leave `folder` as a job does after this many steps, with only its latest checkpoint."""
    shutil.rmtree(trial := folder / "out" / "checkpoints" / "trial", ignore_errors=True)
    trial.mkdir(parents=True)
    (trial / f"{steps:08d}.ckpt").write_bytes(b"x" * size)
    (folder / "out" / "settings.json").write_text("{}")
    run = {"env_steps": steps, "updates": 0, "mlflow_run_id": None}
    (folder / "out" / "results.json").write_text(json.dumps({"mlflow_run_id": None, "runs": [run]}))


def attempt(folder, job_id, *, resume=True, digests=()):
    (folder / "inputs" / "copt-job").mkdir(parents=True, exist_ok=True)
    (folder / "inputs" / "copt-job" / "request.json").write_text("{}")
    mirror = Mirror(folder, job_id, digests)
    mirror.take_over() if resume else mirror.open()
    return mirror


def steps_in(out):
    return json.loads((out / "results.json").read_text())["runs"][0]["env_steps"]


def in_store(job_id, tmp_path):
    shutil.rmtree(folder := tmp_path / "fetched", ignore_errors=True)
    folder.mkdir()
    out = stored.download_out(Files().of_job(job_id), folder)
    return steps_in(out), sorted(int(file.stem) for file in out.rglob("*.ckpt"))


@pytest.mark.parametrize("unsent", [100, 900], ids=["finished", "further but never sent"])
def test_an_older_folder_never_replaces_the_results_of_another_head(tmp_path, unsent):
    a, b, job = tmp_path / "a", tmp_path / "b", f"heads-{unsent}"
    first = attempt(a, job, resume=False)
    train(a, 100)
    first.sync()
    train(a, unsent)
    second = attempt(b, job)
    assert steps_in(b / "out") == 100
    train(b, 200)
    second.sync()

    attempt(a, job).sync()
    assert in_store(job, tmp_path) == (200, [200])
    assert (steps_in(a / "out"), steps_in(a / "out-superseded")) == (200, unsent)


def test_unsent_results_survive_an_attempt_elsewhere_that_changed_nothing(tmp_path):
    first = attempt(tmp_path / "a", "unsent", resume=False)
    train(tmp_path / "a", 100)
    first.sync()
    train(tmp_path / "a", 300)
    attempt(tmp_path / "b", "unsent").sync()
    attempt(tmp_path / "a", "unsent").sync()
    assert in_store("unsent", tmp_path) == (300, [300])


def test_a_folder_from_a_backup_gives_way_to_the_store(tmp_path):
    mirror = attempt(tmp_path / "a", "backup", resume=False)
    for steps in (100, 200):
        train(tmp_path / "a", steps)
        mirror.sync()
    train(tmp_path / "a", 100)
    attempt(tmp_path / "a", "backup").sync()
    assert in_store("backup", tmp_path) == (200, [200])


def test_an_attempt_that_is_still_running_uploads_nothing_after_a_later_one_has_begun(tmp_path):
    first = attempt(tmp_path / "a", "both", resume=False)
    train(tmp_path / "a", 100)
    first.sync()
    attempt(tmp_path / "b", "both")
    train(tmp_path / "a", 150)
    with pytest.raises(Superseded):
        first.sync()
    assert in_store("both", tmp_path) == (100, [100])


def test_a_refused_checkpoint_costs_neither_the_results_nor_the_checkpoint_before_it(proxy, tmp_path, capsys):
    mirror = attempt(tmp_path, "large", resume=False)
    for steps, size in ((100, 10), (200, LIMIT + 1)):
        train(tmp_path, steps, size)
        mirror.sync()
    assert in_store("large", tmp_path) == (200, [100])
    assert Files().of_job("large").tags()[MISSING] == "out/checkpoints/trial/00000200.ckpt"
    assert "413" in capsys.readouterr().out


def test_a_refused_or_failing_upload_holds_up_no_other_file_and_no_metric(proxy, machines, tmp_path, caplog):
    (report := tmp_path / "report").mkdir()
    (report / "a.gif").write_bytes(b"x" * (LIMIT + 1))
    (report / "b.html").write_text("page")
    (tmp_path / "late.txt").write_text("late")
    proxy.add("late.txt")
    tracker = Tracker(tmp_path, "uploads")
    tracker.start("run", "run")
    tracker.artifact("run", report)
    tracker.artifact("run", tmp_path / "late.txt")
    tracker.metrics("run", 1, {"eval/return": 3})
    journal, client = Journal(tmp_path), open_client()
    machines.until(lambda: journal.progress().offset == journal.events.stat().st_size)
    assert client.get_run(run_id := tracker.run_id("run")).data.metrics == {"eval/return": 3}
    assert not tracker.flush(0)
    proxy.clear()
    assert tracker.close()
    assert [file.path for file in client.list_artifacts(run_id)] == ["late.txt", "report"]
    assert [file.path for file in client.list_artifacts(run_id, "report")] == ["report/b.html"]
    assert "refused report/a.gif" in caplog.text


@pytest.mark.parametrize("readable", [False, True])
def test_a_name_that_a_colleague_has_taken_gets_the_account_added(accounts, readable):
    client, name = open_client(), f"walker-{readable}"
    anns = experiment_id(client, name)
    if readable:
        with accounts.login("admin"):
            accounts.admin.grant_user_permission("bob", "experiment", anns, "READ")
    with accounts.login("bob"):
        bobs = experiment_id(client, name)
        assert client.get_experiment(bobs).name == f"{name} (bob)"
        assert experiment_id(client, name) == bobs
    assert experiment_id(client, name) == anns


def test_a_colleague_can_neither_take_a_job_over_nor_pass_off_code_as_its(accounts, tmp_path):
    attempt(tmp_path / "ann", "private", resume=False).sync()
    anns = experiment_id(open_client(), "copt-jobs")
    with accounts.login("admin"):
        accounts.admin.grant_user_permission("bob", "experiment", anns, "READ")
    with accounts.login("bob"):
        with pytest.raises(Denied, match="does not let the account 'bob'"):
            attempt(tmp_path / "bob", "private")
        Files().create("private")
        with pytest.raises(InputError, match="each claim to hold the job"):
            Files().of_job("private")
    with accounts.login("admin"):
        accounts.admin.revoke_user_permission("bob", "experiment", anns)


def test_deleting_frees_the_files_and_the_demonstrations_that_no_other_job_uses(accounts, tmp_path):
    files = Files()
    (demos := tmp_path / "abc123.npz").write_text("demonstrations")
    files.upload_once("abc123", demos)
    for job in ("one", "two"):
        mirror = attempt(tmp_path / job, job, resume=False, digests=["abc123"])
        train(tmp_path / job, 777)
        mirror.sync()
    for job, left in (("one", 1), ("two", 0)):
        stored.delete(files, files.of_job(job), with_demos=True)
        assert files.of_job(job) is None
        assert len(list(accounts.artifacts.rglob("00000777.ckpt"))) == left
        assert len(list(accounts.artifacts.rglob("abc123.npz"))) == left


def test_two_accounts_each_submit_resume_and_fetch_a_job_of_the_same_name(
    accounts, machines, slider, assert_tracked, tmp_path
):
    """The head has no login of its own."""
    for module in ("slider", "slider_sensors"):  # an earlier test's, whose folder may be gone
        sys.modules.pop(module, None)
    head = machines.head("--cpus=2", "--tracking-uri", accounts.uri, MLFLOW_TRACKING_PASSWORD="")
    file, jobs, ids = slider(name="same", env_steps=200), {}, {}
    for name in ("ann", "bob"):
        with accounts.login(name):
            jobs[name] = Jobs(head["Ray Jobs"], tracking_uri=accounts.uri, pass_env=["MLFLOW_TRACKING_PASSWORD"])
            ids[name] = jobs[name].submit(file)
    for name in ids:
        with accounts.login(name):
            assert jobs[name].wait(ids[name]).status == "finished", jobs[name].logs(ids[name])
            jobs[name].resume(ids[name], ["env_steps=400"])
    for name, other in (("ann", "bob"), ("bob", "ann")):
        with accounts.login(name):
            assert jobs[name].wait(ids[name]).status == "finished", jobs[name].logs(ids[name])
            assert_tracked(jobs[name].fetch(ids[name], tmp_path / name), accounts.uri, [0, 200, 400])
            with pytest.raises(InputError, match="that this account can see"):
                jobs[name].fetch(ids[other], tmp_path / "theirs")
    login = {"Authorization": f"Bearer {Path(head['Token: +in'].rstrip(',')).read_text()}"}
    listing = requests.get(f"{head['Ray Jobs']}/api/jobs/", headers=login).text
    assert ids["bob"] in listing and "password-of" not in listing
