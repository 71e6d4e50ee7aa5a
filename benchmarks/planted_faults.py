"""How often the check names a fault that was planted in sound demonstrations, with replay switched off.

    python -m benchmarks.planted_faults DATA [--seed S] [--faults N] [--tasks NAME...]

DATA holds the files that `FILES` lists. Meta-World's are recorded on the spot, from its scripted experts. A task whose
file or simulator is missing is skipped, and named.
"""

import argparse
import re
import time
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from copt.demos import check
from copt.demos.conversions import Conversion
from copt.demos.dataset import Demos
from copt.demos.experts.scripted import scripted_demos
from copt.demos.options import ReadOptions, parse_order
from copt.demos.probing import probe
from copt.demos.readers import read_demos
from copt.envs import EnvSpec, make_env
from copt.errors import InputError
from copt.spaces import Spaces

CONTROL: tuple[str, ...] = ("cartpole-swingup", "finger-spin", "hopper-stand", "hopper-hop")
CONTROL += ("walker-stand", "walker-walk", "walker-run", "cheetah-run")
LOG = ReadOptions(obs="state_*", action="action_command", episode="episode")
FILES: dict[str, tuple[Any, ...]] = {
    **{task: (f"demos/{task}.npz", EnvSpec(f"dm_control/{task}")) for task in CONTROL},
    "pendulum": ("samples/imitation_pendulum.npz", EnvSpec("Pendulum-v1")),
    "hopper": ("samples/cs285_hopper.pkl", EnvSpec("Hopper-v4")),
    "cartpole": ("samples/rllib_cartpole.json", EnvSpec("CartPole-v0")),
    "cartpole-log": ("samples/cartpole_log.csv", EnvSpec("CartPole-v1"), LOG),
    "door": (
        "demos/human/door-v0_demos.pickle",
        EnvSpec("gymnasium_robotics:AdroitHandDoor-v1", max_episode_steps=300),
    ),
    "pusht": ("demos/human/pusht.zarr", EnvSpec("gym_pusht:gym_pusht/PushT-v0")),
    "fetch": ("cases/fetch_teleop.pkl", EnvSpec("gymnasium_robotics:FetchPickAndPlace-v4", max_episode_steps=100)),
}
METAWORLD = ("pick-place", "drawer-open", "peg-insert-side")


class Planted(NamedTuple):
    """Faulty demonstrations, and the one option that would repair them."""

    demos: Demos
    option: str
    value: Any


def swapped(demos: Demos, spaces: Spaces, rng: np.random.Generator) -> Planted:
    """Any two observation columns that differ."""
    obs, order = demos.episodes.obs, np.arange(demos.obs_dim)
    while np.allclose(obs, obs[:, order], atol=1e-3):
        order, pair = np.arange(demos.obs_dim), rng.choice(demos.obs_dim, 2, replace=False)
        order[pair] = pair[::-1]
    return Planted(_changed(demos, obs=obs[:, order]), "column_order", order)


def late(demos: Demos, spaces: Spaces, rng: np.random.Generator) -> Planted:
    """Each action one row late, in a random half or more of the episodes, with the others left out."""
    count = len(demos.episodes)
    kept = demos.episodes.take(rng.permutation(count)[: rng.integers((count + 1) // 2, count + 1)])
    episodes = [replace(each, action=np.concatenate([each.action[:1], each.action[:-1]])) for each in kept]
    return Planted(Demos(episodes), "action_offset", 1)


def degrees(demos: Demos, spaces: Spaces, rng: np.random.Generator) -> Planted:
    """A run of neighbouring columns that are not all zero, from one to half of them, whether angles or not."""
    columns, scale = np.flatnonzero(np.abs(demos.episodes.obs).max(0) > 1e-3), np.ones(demos.obs_dim)
    count = rng.integers(1, max(len(columns) // 2, 1) + 1)
    scale[columns[rng.integers(len(columns) - count + 1) :][:count]] = np.pi / 180
    return Planted(_changed(demos, obs=demos.episodes.obs / scale), "obs_scale", scale)


def inverted(demos: Demos, spaces: Spaces, rng: np.random.Generator) -> Planted:
    """One action column that is not always at the middle of its range, mirrored about that middle."""
    plain, action = Conversion.of(ReadOptions(), spaces), demos.episodes.action.reshape(-1, demos.action_dim).copy()
    k = int(rng.choice(np.flatnonzero((2 * action != plain.low + plain.high).any(0))))
    action[:, k] = plain.low[k] + plain.high[k] - action[:, k]
    return Planted(_changed(demos, action=action), "action_range", {k: (plain.high[k], plain.low[k])})


FAULTS: tuple[Callable[..., Planted], ...] = swapped, late, degrees, inverted


def grade(planted: Planted, report: check.Report, spaces: Spaces) -> tuple[bool, bool]:
    """Whether the fault was named, with no sound column blamed and nothing else; and whether the repair is complete."""
    proposed = dict(re.findall(r"Set `(\w+): (\S+)`", " ".join(problem.message for problem in report.problems)))
    if len(report.problems) != 1 or list(proposed) != [planted.option]:
        return False, False
    text = proposed[planted.option]
    if planted.option == "obs_scale":
        scale = Conversion.of(ReadOptions(obs_scale=text), spaces).obs_scale
        return np.allclose(scale[scale != 1], planted.value[scale != 1]), np.allclose(scale, planted.value)
    if planted.option == "column_order":
        obs = planted.demos.episodes.obs
        right = np.allclose(obs[:, parse_order(text)], obs[:, planted.value], atol=1e-3)
    elif planted.option == "action_range":
        right = Conversion.of(ReadOptions(action_range=text), spaces).action_range == planted.value
    else:
        right = int(text) == planted.value
    return right, right


def load(task: str, data: Path, seed: int) -> tuple[Demos, EnvSpec]:
    """A task's sound demonstrations. Meta-World's are ten, each stopped five steps after its success."""
    if task in FILES:
        path, spec, *options = FILES[task]
        return read_demos(data / path, *options), spec
    spec = EnvSpec(f"metaworld/{task}")
    return Demos(scripted_demos(spec, 10, seed).episodes), spec


def try_task(task: str, demos: Demos, spec: EnvSpec, seed: int, faults: int) -> Counter[tuple[str, str]]:
    """Check the sound file with and without replay, and then each planted fault."""
    started = time.process_time()
    usual = check.check_demos(demos, spec)
    seconds = time.process_time() - started
    probes: dict[bytes, Any] = {}

    def probe_once(env: Any, spaces: Spaces, recorded: Any) -> Any:
        """A probe depends on the recorded actions alone, so faults in the observations can share one."""
        if (key := recorded.action.tobytes()) not in probes:
            probes[key] = probe.run_probe(env, spaces, recorded)
        return probes[key]

    tally: Counter[tuple[str, str]] = Counter()
    with patch.object(check, "run_probe", probe_once), make_env(spec) as env:
        sound = check.check_demos(demos, spec, replay=False)
        alarms = [*usual.problems, *usual.doubts, *sound.problems, *sound.doubts]
        print(f"{task}: {seconds:.1f} CPU seconds; problems and doubts on sound data: {alarms or 'none'}", flush=True)
        rng = np.random.default_rng([seed, zlib.crc32(task.encode())])
        for fault in FAULTS * faults if sound.ok else ():
            planted = fault(sound.demos, env.spaces, rng)
            report = check.check_demos(planted.demos, spec, replay=False)
            named, repaired = grade(planted, report, env.spaces)
            outcomes = {"planted": True, "stopped": not report.ok, "named": named, "repaired": repaired}
            tally.update((fault.__name__, outcome) for outcome, happened in outcomes.items() if happened)
            if not repaired:
                changed = np.flatnonzero((planted.demos.episodes.obs[:99] != sound.demos.episodes.obs[:99]).any(0))
                where = changed.tolist() if fault in (swapped, degrees) else planted.value
                print(f"  {fault.__name__} {where}: {[problem.message for problem in report.problems]}", flush=True)
    return tally


def _changed(demos: Demos, **arrays: np.ndarray) -> Demos:
    return replace(demos, episodes=replace(demos.episodes, **arrays))


def main() -> None:
    """Print each miss as it happens, and then the rates."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planted_faults", description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA", help="the folder with demos/, samples/ and cases/")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=5, help="how many of each kind to plant in each task")
    parser.add_argument("--tasks", nargs="+", default=[*FILES, *METAWORLD], help="any Meta-World task will do too")
    args = parser.parse_args()
    probe.MAX_SECONDS = np.inf  # only CPU time limits a probe, so that a busy machine gives the same rates
    tally: Counter[tuple[str, str]] = Counter()
    for task in args.tasks:
        try:
            tally += try_task(task, *load(task, args.data, args.seed), args.seed, args.faults)
        except (ImportError, InputError) as error:
            print(f"{task}: skipped. {error}")
    for name in (fault.__name__ for fault in FAULTS):
        counts = ", ".join(
            f"{tally[name, outcome]} {outcome}" for outcome in ("planted", "stopped", "named", "repaired")
        )
        print(f"{name}: {counts}")


if __name__ == "__main__":
    main()
