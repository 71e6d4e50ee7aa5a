"""Time and memory to import a million transitions from each binary format, and how quickly `inspect` answers."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.demo_files import EVEN_ONLY, WRITERS, random_episodes

_CHILD = """
import re, sys, time
from copt_service.cli import main
status = main(sys.argv[1:])
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def measure(quick: bool) -> dict[str, Any]:
    """Memory is the whole process's peak, the interpreter and its libraries included."""
    names: Iterable[str] = ("npz", "d4rl", "lerobot_v3") if quick else WRITERS
    sizes = {"million": (1000, 1000)}
    if not quick:
        sizes |= {f"million_in_{steps}_step_episodes": (10**6 // steps, steps) for steps in (200, 50)}
    imports = {size: {name: run_case(name, *counts) for name in names} for size, counts in sizes.items()}
    return {"inspect_small": {name: run_case(name, 2, 100, "inspect") for name in names}, **imports}


def run_case(name: str, episodes: int, steps: int, command: str = "import") -> dict[str, float]:
    """Write random episodes in one format, and run the command on them in a new process."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "demos")
        WRITERS[name](path, random_episodes(episodes, steps, uneven=name not in EVEN_ONLY))
        file_mb = sum(file.stat().st_size for file in Path(scratch).rglob("*")) / 1e6
        out = ["--out", f"{scratch}/out.npz"] if command == "import" else []
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-c", _CHILD, "demos", command, str(path), "--json", *out])
        wall = time.perf_counter() - start
    facts, usage = printed.splitlines()
    if json.loads(facts)["steps"] != episodes * steps:
        raise RuntimeError(f"{name} was misread: {facts!r}")
    cpu, peak_kb = map(float, usage.split())
    return {
        "wall_s": round(wall, 2),
        "cpu_s": round(cpu, 2),
        "peak_mb": round(peak_kb * 1024 / 1e6),
        "file_mb": round(file_mb),
    }
