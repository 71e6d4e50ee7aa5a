"""The nodes that Ray's autoscaler may start. Ray does not publish them, so this reads the autoscaler's own settings."""

import logging
import os
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

log = logging.getLogger(__name__)
Node = dict[str, float]
MOST_NODES = 1000  # of one type; KubeRay's default limit is 2**31 - 1
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def possible_workers() -> list[Node] | None:
    """The resources of each worker of the cluster at its largest, or None without an autoscaler. Call it on the head.

    Where an autoscaler does not say what its nodes hold, they are taken to have one CPU each.
    """
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]  # tells the cluster from a private Ray beside it
    try:
        settings = _kuberay_settings(port) or _launcher_settings(port)
    except (OSError, ValueError, KeyError, yaml.YAMLError) as error:
        log.warning("Cannot read the autoscaler's settings (%s), so each trial asks for one CPU and no GPU.", error)
        return [{"CPU": 1}] * MOST_NODES
    if not settings or settings.get("provider", {}).get("type") == "readonly":
        return None
    return workers_in(settings)


def workers_in(settings: dict[str, Any]) -> list[Node]:
    """The workers that an autoscaler's configuration allows. Under a limit on all types together, GPUs come first."""
    overall, workers = settings.get("max_workers", MOST_NODES), []
    for name, kind in settings["available_node_types"].items():
        most = kind.get("max_workers", 0 if name == settings.get("head_node_type") else overall)
        stated = {key: float(n) for key, n in kind.get("resources", {}).items() if key in ("CPU", "GPU", "memory")}
        workers += [{"CPU": 1.0} | stated] * min(most, MOST_NODES)
    return sorted(workers, key=lambda node: (node.get("GPU", 0), node["CPU"]), reverse=True)[:overall]


def _kuberay_settings(port: str) -> dict[str, Any] | None:
    """KubeRay runs the autoscaler beside the head in place of Ray's monitor, and lets that pod read its RayCluster."""
    if "--no-monitor" not in os.environ.get("KUBERAY_GEN_RAY_START_CMD", "") or os.environ.get("RAY_PORT") != port:
        return None
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    namespace = os.environ.get("RAY_CLUSTER_NAMESPACE") or _NAMESPACE_FILE.read_text().strip()
    return AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], namespace)()


def _launcher_settings(port: str) -> dict[str, Any] | None:
    """The file of `ray start --autoscaling-config`, which `ray up` uses too. It is named to this cluster's monitor."""
    for process in psutil.process_iter(["cmdline", "uids"]):
        options = dict(word.split("=", 1) for word in process.info["cmdline"] or [] if "=" in word)
        ours = options.get("--gcs-address", "").endswith(f":{port}") and process.info["uids"].real == os.getuid()
        if ours and (file := options.get("--autoscaling-config")):
            return yaml.safe_load(Path(process.cwd(), os.path.expanduser(file)).read_text())
    return None
