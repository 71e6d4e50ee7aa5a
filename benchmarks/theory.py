"""How long the exact algorithms take, and the memory that the largest promised run needs."""

import time
import tracemalloc
from collections.abc import Callable
from typing import Any

from copt.exact import benchmarks
from copt.exact.ogapi import run_ogapi
from copt.exact.pgapi import run_pgapi
from copt.exact.settings import Ogapi, Pgapi, Tabular
from copt.exact.tabular import run_tabular


def measure(quick: bool) -> dict[str, Any]:
    table = (benchmarks.cliff, benchmarks.grid, benchmarks.random)
    figures = {
        "table": _timed(lambda: [run_tabular(build(), Tabular(control=True)) for build in table]),
        "ogapi": _timed(lambda: run_ogapi(benchmarks.linear_mixture(), Ogapi())),
        "pgapi": _timed(lambda: run_pgapi(benchmarks.linear_mixture(), Pgapi())),
    }
    if not quick:
        figures["500_states"] = _timed(lambda: _large(iterations=100))
        # Tracing slows a run, and its memory stops growing after the second step.
        tracemalloc.start()
        _large(iterations=4)
        figures["500_states"]["peak_allocated_mb"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return figures


def _large(iterations: int) -> None:
    run_tabular(benchmarks.random(horizon=50, states=500, actions=10), Tabular(iterations=iterations, draws=1))


def _timed(work: Callable[[], object]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return {"wall_s": time.perf_counter() - wall, "cpu_s": time.process_time() - cpu}
