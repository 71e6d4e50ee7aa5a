"""Two settings for which `ray start` has no flag. It passes them to the function that `RAY_START_HOOK` names."""

import os
from typing import Any

REAL_HOME = "COPT_REAL_HOME"


def configure(parameters: Any, head: bool) -> None:
    """Give jobs the user's own home folder, which the daemons do not see, and open no port for Ray Client."""
    parameters.env_vars = (parameters.env_vars or {}) | {"HOME": os.environ[REAL_HOME]}
    parameters.ray_client_server_port = None
