"""Planning for nodes that do not exist yet, and jobs beside Ray's own autoscaler with its fake node provider."""

import json
import re
import secrets
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import yaml

from copt.rllib.embedded import ray_folder
from copt_service.experiment import Resources
from copt_service.jobs import Jobs
from copt_service.serving.network import LOCALHOST, usable_port
from copt_service.serving.ray_node import Node
from copt_service.tuning import autoscaler, resources
from copt_service.tuning.resources import GIB, Cluster

MANIFEST = Path(__file__).parents[2] / "deploy" / "kuberay" / "ray-cluster.yaml"
HEAD = {"memory": GIB, "node:__internal_head__": 1}


def survey(monkeypatch, nodes, workers=None, gpus=(), **asked):
    monkeypatch.setattr(resources, "live_nodes", lambda: nodes)
    monkeypatch.setattr(resources, "possible_workers", lambda: workers)
    monkeypatch.setattr(resources, "_try_gpus", lambda: gpus)
    return Cluster.survey(Resources(**asked))


def test_auto_takes_a_gpu_only_if_torch_can_use_every_one(monkeypatch, caplog):
    nodes, works, old = [{"CPU": 4, "GPU": 1}] * 2, (None, 80 * GIB), ("The driver is too old.", None)
    cluster = survey(monkeypatch, nodes, gpus=[works, works])
    assert (cluster.device(Resources()), cluster.gpu_bytes) == ("cuda", 80 * GIB)
    assert survey(monkeypatch, nodes, gpus=[works, old]).device(Resources()) == "cpu"
    assert "The driver is too old. Training on CPUs." in caplog.text


def test_a_cluster_that_grows_sees_every_waiting_trial(monkeypatch):
    fixed, growing = survey(monkeypatch, [HEAD | {"CPU": 2}]), survey(monkeypatch, [HEAD], [{"CPU": 2}] * 3)
    assert [fixed.most_pending(Resources(), adaptive=adaptive) for adaptive in (False, True)] == [3, 1]
    assert growing.most_pending(Resources(), adaptive=True) == resources.MOST_PENDING
    assert fixed.most_pending(Resources(wait_s=60), adaptive=False) == resources.MOST_PENDING


def test_the_limit_on_all_workers_holds_beside_those_of_each_type():
    kinds = {"head": {}, "cpu": {"resources": {"CPU": 8}}, "gpu": {"resources": {"CPU": 4, "GPU": 1}, "max_workers": 1}}
    settings = {"available_node_types": kinds, "head_node_type": "head", "max_workers": 3}
    assert autoscaler.workers_in(settings) == [{"CPU": 4, "GPU": 1}, {"CPU": 8}, {"CPU": 8}]


def test_under_kuberay_the_workers_are_those_of_the_raycluster(monkeypatch, caplog):
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    (manifest,) = [each for each in yaml.safe_load_all(MANIFEST.read_text()) if each["kind"] == "RayCluster"]
    manifest["metadata"]["namespace"] = "lab"
    monkeypatch.setattr(KubernetesHttpApiClient, "get", lambda _, path: {"rayclusters/copt": manifest}[path])
    monkeypatch.setattr(autoscaler.ray, "get_runtime_context", lambda: SimpleNamespace(gcs_address="head:6379"))
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start --head --block --no-monitor --num-cpus=0")
    for name, value in {"RAY_CLUSTER_NAME": "copt", "RAY_CLUSTER_NAMESPACE": "lab", "RAY_PORT": "6379"}.items():
        monkeypatch.setenv(name, value)
    cluster = survey(monkeypatch, [HEAD], autoscaler.possible_workers())
    assert (cluster.total("CPU"), cluster.total("GPU"), cluster.device(Resources())) == (16 * (64 + 8), 8, "cuda")

    monkeypatch.setenv("RAY_CLUSTER_NAME", "unreadable")
    assert autoscaler.possible_workers()[0] == {"CPU": 1}
    assert "Cannot read the autoscaler's settings" in caplog.text


@pytest.fixture
def growing(machines, tmp_path):
    """Starts a head of no CPUs whose autoscaler may add the given types of node, as processes on loopback.

    Ray's own `AutoscalingCluster` is not used, since it runs `ray stop` and listens beyond loopback.
    """
    from ray.autoscaler._private.fake_multi_node.node_provider import (
        FAKE_HEAD_NODE_ID,
        FAKE_HEAD_NODE_TYPE,
        FakeMultiNodeProvider,
    )

    def start(version, uri, **kinds):
        port, ray_port, token = usable_port(LOCALHOST, 0, ""), usable_port(LOCALHOST, 0, ""), secrets.token_hex(16)
        kinds[FAKE_HEAD_NODE_TYPE] = ({"CPU": 0}, 0)
        # By its own type name, the provider wants a file of defaults that Ray's wheels leave out.
        provider = {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
        provider |= {"gcs_address": f"{LOCALHOST}:{ray_port}", "launch_multiple": True}
        provider |= dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True)
        settings = {
            "cluster_name": "test",
            "provider": provider,
            "head_node_type": FAKE_HEAD_NODE_TYPE,
            "available_node_types": {
                name: {"resources": amounts | {"object_store_memory": 10**8}, "max_workers": most, "node_config": {}}
                for name, (amounts, most) in kinds.items()
            },
            "max_workers": 8,
            "idle_timeout_minutes": 0.2,
            "upscaling_speed": 1000,
            "auth": {},
            "file_mounts": {},
        }
        lists = "cluster_synced_files initialization_commands setup_commands head_setup_commands worker_setup_commands"
        settings |= {key: [] for key in [*lists.split(), "head_start_ray_commands", "worker_start_ray_commands"]}
        (file := tmp_path / "autoscaler.yaml").write_text(json.dumps(settings))
        env = {
            "MLFLOW_TRACKING_URI": uri,
            "COPT_JOBS_DIR": str(tmp_path / "jobs"),
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_METRIC_PORT": "0",
            "RAY_enable_autoscaler_v2": str(version - 1),
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        }
        node = Node(token=token, scratch=stack.enter_context(ray_folder()), cpus=0, gpus=0)
        head = stack.enter_context(node.head(LOCALHOST, port, ray_port, None, env, [f"--autoscaling-config={file}"]))
        head.wait_until_ready()

        def state(kind):
            assert head.running()  # which notes the nodes' processes, so that they end with the head
            if kind == "log":
                return (node.scratch / "session_latest" / "logs" / "monitor.log").read_text()
            url, login = f"http://{LOCALHOST}:{port}/api/v0/{kind}?detail=1", {"Authorization": f"Bearer {token}"}
            return requests.get(url, headers=login).json()["data"]["result"]["result"]

        return Jobs(f"{LOCALHOST}:{port}", token=token, tracking_uri=uri), state

    with ExitStack() as stack:
        yield start
    machines.stop_all()


@pytest.mark.slow
def test_a_head_of_no_cpus_gets_nodes_for_all_trials_at_once_and_gives_them_back(
    growing, machines, slider, assert_tracked, tmp_path
):
    port = usable_port(LOCALHOST, 0, "")
    mlflow = machines.ui(f"--port={port}", f"--store=sqlite:///{tmp_path}/mlflow.db")
    jobs, state = growing(2, f"http://{LOCALHOST}:{port}", cpu=({"CPU": 1}, 4))
    mlflow["MLflow"]
    job_id = jobs.submit(slider(seeds=[0, 1]), ["resources={compile: false}"])

    def workers():
        time.sleep(2)
        return [node for node in state("nodes") if not node["is_head_node"]]

    assert jobs.wait(job_id).status == "finished", jobs.logs(job_id)
    assert_tracked(jobs.fetch(job_id, tmp_path / "out"), jobs.tracking_uri, [0, 200, 400])
    assert re.search(r"Adding (\d+) node", state("log"))[1] == "2"
    machines.until(lambda: {node["state"] for node in workers()} == {"DEAD"})


@pytest.mark.slow
def test_with_a_gpu_group_the_plan_asks_for_gpus(growing, machines, slider):
    unused = f"http://{LOCALHOST}:{usable_port(LOCALHOST, 0, '')}"  # a new job does not wait for MLflow
    jobs, state = growing(1, unused, cpu=({"CPU": 2}, 4), gpu=({"CPU": 2, "GPU": 1}, 1))
    job_id = jobs.submit(slider(), ["resources={compile: false}"])

    def started():
        time.sleep(2)
        done, nodes = jobs.get(job_id).done, [node for node in state("nodes") if not node["is_head_node"]]
        assert nodes or not done, jobs.logs(job_id)
        return nodes

    assert any(node["resources_total"].get("GPU") for node in machines.until(started))
    assert state("placement_groups")[0]["bundles"][0]["unit_resources"]["GPU"] == 1
