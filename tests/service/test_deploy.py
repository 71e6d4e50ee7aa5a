"""deploy/, checked by each format's own tool, and its topology run as plain processes."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import requests
import yaml
from packaging.version import Version

from copt_service.jobs import Jobs
from copt_service.serving.network import usable_port
from copt_service.serving.ray_node import MLFLOW_PORT_LABEL

DEPLOY = Path(__file__).parents[2] / "deploy"
SECRETS = ["RAY_AUTH_TOKEN", "MLFLOW_TRACKING_PASSWORD", "PGPASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
POSTGRES = next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None) or shutil.which("initdb")


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"needs {tool} on PATH")


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs("hadolint")
def test_the_dockerfile_passes_hadolint():
    assert output("hadolint", DEPLOY / "Dockerfile") == ""


@needs("docker-compose")
def test_compose_has_no_default_password_and_publishes_only_on_loopback(tmp_path):
    deploy = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns(".env"))
    command = ["docker-compose", "-f", deploy / "compose.yaml", "--profile", "gpu", "config", "--format", "json"]
    bare = {name: value for name, value in os.environ.items() if name not in SECRETS}
    output(deploy / "make-secrets")
    lines = (deploy / ".env").read_text().splitlines()
    assert subprocess.run([deploy / "make-secrets"], capture_output=True).returncode != 0
    assert len({line.split("=")[1] for line in lines}) == len(SECRETS)

    services = json.loads(output(*command, env=bare))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    for missing in SECRETS:
        (deploy / ".env").write_text("\n".join(line for line in lines if not line.startswith(missing)))
        assert missing in subprocess.run(command, env=bare, capture_output=True, text=True).stderr


def test_compose_builds_each_image_once():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    built = [service["image"] for service in services if "build" in service]
    assert sorted(built) == sorted({service["image"] for service in services if service["image"].startswith("copt:")})


def test_the_raycluster_keeps_the_rules_of_kuberays_validation():
    """The rules that bear on our fields, from `ValidateRayClusterSpec` and the types in `raycluster_types.go`."""
    *_, cluster = yaml.safe_load_all((DEPLOY / "kuberay" / "ray-cluster.yaml").read_text())
    spec = cluster["spec"]
    assert spec["headGroupSpec"]["labels"] == {MLFLOW_PORT_LABEL: "5000"}
    assert Version(spec["rayVersion"]) >= Version("2.52")  # for token authentication
    for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
        assert "labels" not in group["rayStartParams"] and "resources" not in group
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
        assert "restartPolicy" not in group["template"]["spec"]
        assert 0 <= group.get("minReplicas", 0) <= group.get("maxReplicas", 0)


@needs("kubectl")
def test_the_kuberay_manifests_fit_the_kubernetes_schemas_and_rays_autoscaler():
    from kubernetes_validate import validate
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    manifests = list(yaml.safe_load_all(output("kubectl", "kustomize", DEPLOY / "kuberay")))
    (cluster,) = [manifest for manifest in manifests if manifest["kind"] == "RayCluster"]
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"] for group in groups]
    for manifest in [*pods, *(manifest for manifest in manifests if manifest is not cluster)]:
        validate(manifest, "1.34", strict=True)
    assert all(pod["spec"]["containers"][0]["image"].startswith("registry.example.com/") for pod in pods)

    cluster["metadata"]["namespace"] = "default"
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    sizes = [(kind["resources"].get("CPU", 0), kind["resources"].get("GPU", 0), kind["max_workers"]) for kind in kinds]
    assert sorted(sizes) == [(0, 0, 0), (16, 0, 64), (16, 1, 8)]


@pytest.fixture
def postgres(machines, monkeypatch):
    """The address of a PostgreSQL server, whose password is in PGPASSWORD. PostgreSQL refuses to run as root."""
    tools, port = Path(POSTGRES).parent, usable_port("127.0.0.1", 0, "")
    user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.geteuid() == 0 else []
    monkeypatch.setenv("PGPASSWORD", password := secrets.token_hex(12))
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        Path(folder, "password").write_text(password)
        data = f"{folder}/data"
        output(*user, tools / "initdb", data, "-U", "mlflow", "-A", "scram-sha-256", "--pwfile=password", cwd=folder)
        server = machines.start(*user, tools / "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "")
        server.wait_for("ready to accept connections")
        yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"
        machines.stop_all()


@pytest.mark.slow
@pytest.mark.skipif(not POSTGRES, reason="needs PostgreSQL")
def test_a_job_runs_on_the_compose_topology(machines, postgres, s3, slider, assert_tracked, monkeypatch, tmp_path):
    for name in ("RAY_AUTH_TOKEN", "MLFLOW_TRACKING_PASSWORD"):
        monkeypatch.setenv(name, secrets.token_hex(12))
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
    uri = machines.ui("--port=0", "--store", postgres, "--artifacts", "s3://copt/artifacts")["MLflow"]
    head = machines.head("--cpus=0", "--tracking-uri", uri, "--mlflow-port", uri.rpartition(":")[2])
    machines.worker(head, "--cpus=1")
    values = [os.environ[name] for name in SECRETS if not name.endswith("_ID")]  # SeaweedFS logs the id
    assert requests.get(f"{os.environ['AWS_ENDPOINT_URL']}/copt").status_code == 403
    for name in ("PGPASSWORD", "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)  # a client needs neither store

    jobs = Jobs(head["Ray Jobs"])
    job_id = jobs.submit(slider(checkpoints={"path": "s3://copt/checkpoints"}, report=True, video=False))
    assert jobs.wait(job_id).status == "finished", jobs.logs(job_id)
    jobs.resume(job_id, ["env_steps=600"])
    assert jobs.wait(job_id).status == "finished", jobs.logs(job_id)
    out = jobs.fetch(job_id, tmp_path / "out")
    assert_tracked(out, uri, [0, 200, 400, 600])

    keys = [item["Key"] for item in s3.list_objects_v2(Bucket="copt")["Contents"]]
    assert any(key.startswith("checkpoints/") and key.endswith(".ckpt") for key in keys)
    assert {"model.pt2", "report.html"} <= {Path(key).name for key in keys if key.startswith("artifacts/")}
    files = [file for folder in (out, machines.folder, Path(head["Logs"])) for file in folder.rglob("*")]
    assert not [file for file in files if file.is_file() and any(v.encode() in file.read_bytes() for v in values)]
