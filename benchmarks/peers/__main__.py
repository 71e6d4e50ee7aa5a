"""The time to a score of 0.9: `python -m benchmarks.peers TASK... --data FOLDER --python PEERS/bin/python`.

It times `copt-ail`, gives GAIL and SQIL ten times as long, and prints a table. Each run is a process with one thread,
and leaves its curve in the folder `--out`. docs/peers.md says how to make the peers' virtual environment.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.peers.curve import TARGET, TASKS, Point, read_curve
from copt.demos.check import prepare_demos

LEARNERS = ("copt-ail", "gail", "sqil")
FACTOR = 10
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), "1"
)
ROOT = Path(__file__).parents[2]


def launch(python: str, module: str, arguments: Sequence[object], **variables: str) -> None:
    """Run a module of this package on one thread and without a GPU."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), str(ROOT / "algorithms")]))
    environment = os.environ | ONE_THREAD | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""} | variables
    subprocess.run([python, "-m", f"benchmarks.peers.{module}", *map(str, arguments)], env=environment, check=True)


def write_transitions(task: str, source: Path, file: Path) -> None:
    """The demonstrations as our check leaves them, under the library's names."""
    demos, _ = prepare_demos(source, TASKS[task].spec)
    obs, action, next_obs, terminated, _ = demos.transitions()
    assert demos.mean_return is not None
    np.savez(file, obs=obs, acts=action, next_obs=next_obs, dones=terminated, expert_return=demos.mean_return)


def curve_file(out: Path, task: str, learner: str, seed: int) -> Path:
    """Where one run's curve is kept."""
    return out / f"{task}.{learner}.{seed}.jsonl"


def run(task: str, args: argparse.Namespace) -> None:
    """Our first seed starts with no compiled kernels, and sets the peers' time. The other seeds reuse its kernels."""
    source, first = next(args.data.rglob(TASKS[task].demos)), args.seeds[0]
    with tempfile.TemporaryDirectory() as folder:
        for seed in args.seeds if "copt-ail" in args.learners else ():
            arguments = [task, source, curve_file(args.out, task, "copt-ail", seed), "--seed", seed]
            launch(sys.executable, "ours", arguments, TORCHINDUCTOR_CACHE_DIR=folder)
        for peer in (learner for learner in args.learners if learner != "copt-ail"):
            seconds = args.seconds or FACTOR * read_curve(curve_file(args.out, task, "copt-ail", first))[-1].seconds
            write_transitions(task, source, transitions := Path(folder, "transitions.npz"))
            options = ["--seconds", seconds, "--seed", first, "--tuned-on", args.tuned_on or TASKS[task].tuned_on]
            launch(args.python, "library", [peer, task, transitions, curve_file(args.out, task, peer, first), *options])


def row(name: Sequence[str], curve: Sequence[Point]) -> str:
    """One run as a row of the table. A run ends at its first evaluation that reaches the target."""
    last = curve[-1]
    figures = [f"{last.seconds:,.0f}", f"{last.steps:,}", f"{last.score:.2f}", f"{max(p.score for p in curve):.2f}"]
    return "| " + " | ".join([*name, "yes" if last.score >= TARGET else "no", *figures]) + " |"


def main() -> None:
    """Make the runs that the command line asks for, and print a row for every curve in the folder."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; none prints the table")
    parser.add_argument("--data", type=Path, default=Path(), help="the folder that holds the recordings, at any depth")
    parser.add_argument("--python", help="the interpreter of the virtual environment that holds `imitation`")
    parser.add_argument("--out", type=Path, default=Path("copt-runs/peers"))
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=LEARNERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="ours; the peers take the first")
    parser.add_argument("--seconds", type=float, help="each peer's CPU time, in place of ten times ours")
    parser.add_argument("--tuned-on", choices=["ant", "half_cheetah", "hopper", "swimmer", "walker"], help="for GAIL")
    args = parser.parse_args()
    for task in args.tasks:
        if task not in TASKS:
            parser.error(f"unknown task {task!r}: choose from {', '.join(TASKS)}")
        if not any(args.data.rglob(TASKS[task].demos)):
            parser.error(f"{TASKS[task].demos} is not under {args.data}: name its folder with --data")
        if set(args.learners) != {"copt-ail"} and not args.python:
            parser.error("GAIL and SQIL need --python; docs/peers.md says how to make their virtual environment")
    args.out.mkdir(parents=True, exist_ok=True)
    for task in args.tasks:
        run(task, args)
    print(f"| Task | Learner | Seed | Reached {TARGET} | CPU seconds | Steps | Last score | Best score |")
    print("|---|---|--:|---|--:|--:|--:|--:|")
    for file in sorted(args.out.glob("*.jsonl")):
        if curve := read_curve(file):
            print(row(file.stem.split("."), curve))


if __name__ == "__main__":
    main()
