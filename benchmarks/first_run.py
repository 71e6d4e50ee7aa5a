"""How long the quickstart takes with empty caches, in turn with another checkout's if one is named.

    python -m benchmarks.first_run --against ../another-checkout --repeats 2

Both run in this Python environment, so the other checkout's dependencies have to be among its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from copt_service.bench import machine

ROOT = Path(__file__).parents[1]
TARGET = 0.95
POLL_S = 0.25


def time_quickstart(checkout: Path) -> dict[str, Any]:
    """Seconds until results.json shows the target score, and until the command has ended with report and video."""
    with tempfile.TemporaryDirectory(prefix="copt-") as folder:
        packages = os.pathsep.join(str(checkout.resolve() / part) for part in ("algorithms", "service", "tune_configs"))
        env = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "TORCHINDUCTOR_"))}
        env |= {"PYTHONPATH": packages, "XDG_CACHE_HOME": f"{folder}/cache", "TMPDIR": folder}  # torch's headers too
        results, log = Path(folder, "out/results.json"), Path(folder, "log")
        command = [sys.executable, "-P", "-m", "copt_service", "run", "quickstart", "--out=out"]
        started, reached_s = time.monotonic(), None
        with log.open("w") as output, subprocess.Popen(command, cwd=folder, env=env, stdout=output) as process:
            while process.poll() is None:
                time.sleep(POLL_S)
                runs = json.loads(results.read_bytes())["runs"] if results.exists() else []
                if reached_s is None and runs and (runs[0]["score"] or 0) >= TARGET:
                    reached_s = time.monotonic() - started
        total_s = time.monotonic() - started
        print(log.read_text(), file=sys.stderr)
        if process.returncode:
            raise RuntimeError(f"The quickstart of {checkout} ended with status {process.returncode}.")
        [run] = json.loads(results.read_bytes())["runs"]
        return {"target_s": reached_s, "total_s": total_s, "env_steps": run["env_steps"], "score": run["score"]}


def measure(quick: bool) -> dict[str, Any]:
    """This checkout alone."""
    return time_quickstart(ROOT)


def main() -> None:
    """Print each timing, and this checkout's median as a share of the other's."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_run", description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    checkouts = {"this": ROOT} | ({"other": args.against} if args.against else {})
    rounds = [{name: time_quickstart(path) for name, path in checkouts.items()} for _ in range(args.repeats)]
    figures: dict[str, Any] = {"machine": machine(), "rounds": rounds}
    for key in ("target_s", "total_s") if args.against else ():
        if all(each[name][key] for each in rounds for name in checkouts):
            ours, theirs = (median(each[name][key] for each in rounds) for name in checkouts)
            figures[f"share_of_{key}"] = ours / theirs
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
