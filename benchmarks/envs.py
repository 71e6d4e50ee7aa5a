"""One environment step: ours, stock dm_control's, and the physics alone. Also the cost of checking demonstrations."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from copt.demos.check import check_demos
from copt.demos.record import record_demos
from copt.envs import EnvSpec, make_env

TASKS = ("cartpole-swingup", "cheetah-run", "finger-spin", "hopper-hop", "walker-run", "quadruped-walk", "humanoid-run")


def measure(quick: bool) -> dict[str, Any]:
    steps, rounds = (200, 3) if quick else (1000, 7)
    return {"step": {task: _step_costs(task, steps, rounds) for task in TASKS}, "check_walker_run": _check_costs()}


def _step_costs(task: str, steps: int, rounds: int) -> dict[str, float]:
    """Each contender takes the same actions from the same state. They take turns, and the best round counts."""
    ours, rewardless = make_env(f"dm_control/{task}"), make_env(f"dm_control/{task}", rewards=False)
    import mujoco  # only now, so that no renderer is loaded
    from dm_control import suite

    stock, inner = suite.load(*task.split("-")), vars(ours.unwrapped)
    model, data, ctrl, substeps = inner["model"], inner["data"], inner["data"].ctrl, inner["substeps"]

    def physics_alone(action: np.ndarray) -> None:
        ctrl[:] = action
        mujoco.mj_step(model, data, substeps)

    contenders = {
        "mj_step": physics_alone,
        "ours_without_reward": rewardless.step,
        "ours": ours.step,
        "dm_control": stock.step,
    }
    actions = np.random.default_rng(0).uniform(ours.spaces.low, ours.spaces.high, (steps, len(ctrl))).astype(np.float32)
    best = dict.fromkeys(contenders, np.inf)
    for _ in range(rounds):
        for name, step in contenders.items():
            stock.task.random.seed(0)
            stock.reset(), ours.reset(seed=0), rewardless.reset(seed=0)
            best[name] = min(best[name], _cpu_s(partial(list, map(step, actions))))
    return {f"{name}_cpu_us": 1e6 * seconds / steps for name, seconds in best.items()}


def _check_costs() -> dict[str, float]:
    spec, rng = EnvSpec("dm_control/walker-run"), np.random.default_rng(0)
    demos = record_demos(lambda obs: rng.uniform(-1, 1, (len(obs), 6)).astype(np.float32), spec, 10)
    stateless = replace(demos.episodes, state=None)
    cases = {
        "with_states": demos.episodes,
        "without_states": stateless,
        "unexplained_without_states": replace(stateless, action=-stateless.action),
    }
    return {
        f"{name}_cpu_s": _cpu_s(partial(check_demos, replace(demos, episodes=episodes), spec))
        for name, episodes in cases.items()
    }


def _cpu_s(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start
