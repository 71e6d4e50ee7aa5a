"""A worker node for a head on loopback, started as Ray's own `cluster_utils` starts one.

`ray start` cannot do that: it either refuses to start a worker, or replaces 127.0.0.1 with the machine's address.
"""

import argparse
import time

from ray._private.node import Node
from ray._private.parameter import RayParams


def main() -> None:
    """Take the options that `ray start` would be given, and block while the node lives."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--address", dest="gcs_address")
    for name in ("node-ip-address", "temp-dir"):
        parser.add_argument(f"--{name}")
    for name in ("num-cpus", "num-gpus", "dashboard-agent-listen-port", "min-worker-port", "max-worker-port"):
        parser.add_argument(f"--{name}", type=int)
    node = Node(RayParams(**vars(parser.parse_args())), head=False, shutdown_at_exit=True, spawn_reaper=True)
    print("Ray runtime started.", flush=True)
    while not (dead := node.dead_processes()):
        time.sleep(1)
    raise SystemExit(f"These processes have ended: {', '.join(name for name, _ in dead)}.")


if __name__ == "__main__":
    main()
