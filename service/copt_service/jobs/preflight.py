"""Finds what a node lacks before training starts, when the error can still name the node."""

from importlib.util import find_spec

import ray
from ray.exceptions import NodeDiedError, TaskUnschedulableError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from copt.errors import InputError

_PACKAGES = ("numpy", "torch", "gymnasium", "safetensors")


def check_nodes(specs: list[dict]) -> None:
    """Build each environment, given as the fields of its EnvSpec, on every node that can take a trial."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    check = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_problem)
    answers = [
        check.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(specs)
        for node in nodes
    ]
    for node, answer in zip(nodes, answers, strict=True):
        try:
            problem = ray.get(answer)
        except (NodeDiedError, TaskUnschedulableError, WorkerCrashedError):
            continue  # a node that has just left needs nothing
        if problem:
            raise InputError(
                f"On node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {node['NodeID'][:8]}): "
                f"{problem} Every node needs it: install it there, or send it with `copt submit --include`."
            )


def _problem(specs: list[dict]) -> str | None:
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        return f"The module {missing[0]!r} cannot be imported."
    from copt.envs import EnvSpec, make_env

    try:
        for fields in specs:
            make_env(EnvSpec(**fields)).close()
    except InputError as error:
        return str(error).partition(" Install it")[0]
    return None
