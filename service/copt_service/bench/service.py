"""What the layers around training cost: starting the embedded Ray, leaving it idle, and tracking runs in MLflow."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from copt.local import train
from copt_service.cluster import local_ray
from copt_service.tracking import Tracker

METRICS = 20
EVALUATIONS = 10


def measure(quick: bool) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        return {
            "embedded_ray": _ray_costs(2 if quick else 10),
            "tracking": _tracking_costs(Path(folder), 5 if quick else 50),
        }


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)


def _started_by(call: Callable[[], Any]) -> tuple[Any, list[psutil.Process]]:
    before = set(psutil.Process().children(recursive=True))
    return call(), [*set(psutil.Process().children(recursive=True)) - before]


def _ray_costs(idle_s: float) -> dict[str, float]:
    import ray  # noqa: F401 (so that its import is not timed)

    with ExitStack() as stack:
        started = time.perf_counter()
        _, daemons = _started_by(lambda: stack.enter_context(local_ray()))
        start_s = time.perf_counter() - started
        time.sleep(2)  # its agents finish starting
        start_cpu_s = _cpu_s(daemons)
        time.sleep(idle_s)
        return {
            "start_s": start_s,
            "start_cpu_s": start_cpu_s,
            "idle_share_of_a_core": (_cpu_s(daemons) - start_cpu_s) / idle_s,
            "rss_mb": sum(process.memory_info().rss for process in daemons) / 1e6,
        }


def _tracking_costs(folder: Path, runs: int) -> dict[str, float]:
    """CPU time of the sending process, to a new SQLite store, and of the calls that the driver makes."""
    train("Pendulum-v1", None, method="expert", env_steps=0).policy().save(folder / "policy")
    tracker, sender = _started_by(lambda: Tracker(folder, "bench", f"sqlite:///{folder}/mlflow.db"))
    values = {f"loss/{number}": 0.5 for number in range(METRICS)}

    def costs(calls: Callable[[str], None], keys: range) -> tuple[float, float]:
        sender_s, caller_s = _cpu_s(sender), time.process_time()
        for key in keys:
            calls(str(key))
        caller_s = time.process_time() - caller_s
        if not tracker.flush():
            raise RuntimeError("The benchmark's own MLflow store did not answer.")
        return (_cpu_s(sender) - sender_s) / len(keys), caller_s / len(keys)

    def start(key: str) -> None:
        tracker.start(key, key, values)

    def evaluations(key: str) -> None:
        for step in range(EVALUATIONS):
            tracker.metrics(key, step, values)

    def model(key: str) -> None:
        tracker.model(key, folder / "policy")

    try:
        first, rest = range(1), range(1, 1 + runs)
        figures = {"first_run_cpu_s": costs(start, first)[0], "run_cpu_ms": 1e3 * costs(start, rest)[0]}
        sent, queued = (1e3 * cost / EVALUATIONS for cost in costs(evaluations, rest))
        figures |= {"evaluation_cpu_ms": sent, "evaluation_caller_cpu_ms": queued}
        figures["rss_mb"] = sender[0].memory_info().rss / 1e6
        figures |= {"first_model_cpu_s": costs(model, first)[0], "model_cpu_ms": 1e3 * costs(model, rest)[0]}
        return figures | {"rss_with_torch_mb": sender[0].memory_info().rss / 1e6}
    finally:
        tracker.close(0)
