"""Ray's own command line, with three changes for which it has no flag."""

import os
import site
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from ray._private import ray_constants
from ray._private.node import Node
from ray.scripts import scripts

_start_api_server = Node.start_api_server


def _start_api_server_offline(node: Node, **options: Any) -> None:
    """The API server queries cloud metadata addresses unless it finds this file in its home folder."""
    home = Path(node.get_session_dir_path(), "home")
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    with patch.dict(os.environ, PYTHONUSERBASE=site.getuserbase(), HOME=str(home)):
        _start_api_server(node, **options)


if __name__ == "__main__":
    # The setting that keeps Ray on loopback also makes this command, and nothing else, refuse to start a worker.
    allowing_workers = SimpleNamespace(**vars(ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    with (
        patch.object(scripts, "ray_constants", allowing_workers),
        patch.object(Node, "start_api_server", _start_api_server_offline),
        patch.object(Node, "start_ray_client_server"),  # a port that nothing of ours uses
    ):
        scripts.main()
