"""Fixed rows through an agent. It uses only what release 0.1.0 had too, so that release can record its answers:

PYTHONPATH=RELEASE/algorithms:tests python tests/fixed_rounds.py
"""

import json
from pathlib import Path

import numpy as np
from toy_tasks import tiny

from copt.core.agent import Agent, Run
from copt.core.batch import Rows
from copt.methods import hyperparameters, names
from copt.spaces import Spaces

ANSWERS = Path(__file__).parent / "methods/version1/updates.json"
SPACES = {"box": Spaces(obs_dim=3, low=(0.0, -1.0), high=(100.0, 0.5)), "discrete": Spaces(obs_dim=3, choices=3)}
CASES = [f"{name} {kind}" for name in names() for kind in SPACES if (name, kind) != ("expert-paper", "discrete")]


def fragment(rng, spaces, count, run):
    """A random walk in which some episodes terminate and some are cut."""
    obs = (3 + rng.normal(size=(count + 1, 3)).cumsum(0)).astype(np.float32)
    terminated = rng.random(count) < 0.1
    last = terminated | (rng.random(count) < 0.1) | (np.arange(count) == count - 1)
    action = (
        rng.integers(3, size=count) if spaces.choices else np.float32(rng.uniform(spaces.low, spaces.high, (count, 2)))
    )
    next_obs = obs[1:] + last[:, None]
    return Rows(obs[:-1], action, next_obs, rng.random(count, np.float32), terminated, last, np.full(count, run))


def trained(case):
    name, kind = case.split()
    spaces, rng = SPACES[kind], np.random.default_rng(0)
    released = {"expert_share": 0} if name == "filter" else {}
    since = {"pretrain_decay": False, "pretrain_likelihood": 1, "pretrain_early_bias": 0, "distance_weight": 0}
    released |= {key: value for key, value in since.items() if key in hyperparameters(name)}
    released |= {"density_weight": 1, "alpha": 0.01} if "density_weight" in hyperparameters(name) else {}
    released |= {} if "paper" in name else {"pretrain_rate": 1e-3}
    method = tiny(name, width=8, policy_width=8, updates_per_step=0.25, **released).for_spaces(spaces)
    demos = fragment(rng, spaces, 40, 0) if method.needs_demos else None
    agent = Agent([Run(method, 0), Run(method, 1)], spaces, demos, env_steps=80)
    while not agent.pretrain().pretrained:
        pass
    steps = 0
    while method.interacts and steps < 80:
        start, steps = steps, agent.schedule.round_end(steps)
        agent.learn(Rows.join([fragment(rng, spaces, steps - start, run) for run in range(2)]), steps)
    return agent


def summary(agent):
    """Each network's weights along one fixed random direction."""
    sums = {}
    for key, value in sorted(agent.state().items()):
        if key.startswith("nets."):
            along = float(value.ravel() @ np.random.default_rng(0).normal(size=value.size))
            sums[key.split(".")[1]] = sums.get(key.split(".")[1], 0) + along
    return {name: round(value, 6) for name, value in sums.items()}


if __name__ == "__main__":
    ANSWERS.write_text(json.dumps({case: summary(trained(case)) for case in CASES}).replace("}, ", "},\n ") + "\n")
