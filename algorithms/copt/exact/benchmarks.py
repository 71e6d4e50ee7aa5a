"""The built-in MDPs."""

import math
from collections.abc import Callable

import numpy as np

from copt.exact.linear_mdp import LinearMdp
from copt.exact.mdp import Mdp, check_entries, check_size
from copt.exact.settings import check_count


def cliff(horizon: int = 10, states: int = 6, actions: int = 3) -> Mdp:
    """Action 0 pays 1 and moves to a random good state; any other falls into the last state for good."""
    check_size(horizon, states, actions)
    check_count("states", states, 2)
    good = np.append(np.full(states - 1, 1 / (states - 1)), 0)
    kernel, reward = np.zeros((states, actions, states)), np.zeros((states, actions))
    kernel[..., -1] = 1
    kernel[:-1, 0], reward[:-1, 0] = good, 1
    return Mdp(kernel, reward, good, horizon)


def grid(horizon: int = 10) -> Mdp:
    """Cross a 4×4 grid to an absorbing corner that pays 1 a step. One move in ten is redrawn; walls block."""
    side, slip = 4, 0.1
    cells = np.stack(np.divmod(np.arange(side**2), side), axis=-1)
    reached = np.clip(cells[:, None] + [(-1, 0), (1, 0), (0, -1), (0, 1)], 0, side - 1) @ (side, 1)
    reached[-1] = side**2 - 1
    intended = np.eye(side**2)[reached]
    reward = np.zeros(reached.shape)
    reward[-1] = 1
    return Mdp((1 - slip) * intended + slip * intended.mean(1, keepdims=True), reward, np.eye(side**2)[0], horizon)


def random(horizon: int = 10, states: int = 10, actions: int = 4, instance: int = 0) -> Mdp:
    """Dirichlet(0.2) kernel rows and uniform rewards. Errors do not compound here."""
    check_size(horizon, states, actions)
    rng = _generator(instance)
    kernel = rng.dirichlet(np.full(states, 0.2), (states, actions))
    return Mdp(kernel, rng.random((states, actions)), np.full(states, 1 / states), horizon)


def linear_mixture(horizon: int = 5, states: int = 6, actions: int = 3, instance: int = 0) -> LinearMdp:
    """A random mixture of four random kernels, with a random linear reward whose μ has norm R."""
    dimension = 4
    check_size(horizon, states, actions)
    check_entries("features", states * actions * states * dimension)
    rng = _generator(instance)
    kernels = np.moveaxis(rng.dirichlet(np.full(states, 0.1), (dimension, states, actions)), 0, -1)
    kernel = kernels @ rng.dirichlet(np.ones(dimension))
    psi = rng.dirichlet(np.full(dimension, 0.3), (states, actions))
    mu = rng.normal(size=dimension)
    reward = psi @ mu * math.sqrt(dimension) / np.linalg.norm(mu)
    mdp = Mdp(kernel, reward, np.full(states, 1 / states), horizon, temperature=0.1)
    return LinearMdp.of(mdp, kernels / math.sqrt(dimension), psi)


def shortcut(horizon: int = 5) -> LinearMdp:
    """Where pessimism helps: the second data set never tries a shortcut that looks better than the expert's trail.

    From the start one can wait, take the trail (to the goal with probability 0.3) or take the shortcut. The kernel
    mixes two maps that differ only in where the shortcut leads, to the goal or to a pit; the pit is true. Data from
    elsewhere weigh the maps equally. The reward features see only the goal.
    """
    start, goal, pit = np.eye(3)
    kernels = np.array(
        [[[start, 0.7 * start + 0.3 * goal, end], [goal] * 3, [pit] * 3] for end in (goal, pit)], dtype=float
    )
    at_goal = np.tile(goal[:, None], 3)
    mdp = Mdp(kernels[1], at_goal, start, horizon, temperature=0.02)
    behaviour = np.tile([0.5, 0.5, 0], (3, 1))
    return LinearMdp.of(mdp, np.moveaxis(kernels, 0, -1) / math.sqrt(2), at_goal[..., None], behaviour)


def lock(horizon: int = 8, actions: int = 3, instance: int = 0) -> LinearMdp:
    """Where optimism helps: one secret action a step advances along a chain, and any other ends in a dead state.

    The reward features see only the chain's end, so demonstrations say where to go and nothing of how. A uniform
    policy arrives once in A^(H-1) episodes. There are two features for each action: it advances, or it fails.
    """
    check_count("horizon", horizon, 2, 50)
    check_count("actions", actions, 2, 10)
    states = np.eye(horizon + 1)  # the chain, then the dead state
    outcomes = np.stack([states[np.minimum(np.arange(1, horizon + 2), horizon)], states[[-1] * (horizon + 1)]], -1)
    features = np.einsum("ab,sto->satbo", np.eye(actions), outcomes).reshape(horizon + 1, actions, horizon + 1, -1)
    right = np.eye(actions)[_generator(instance).integers(actions, size=horizon)]
    theta = np.stack([right, 1 - right], axis=-1).reshape(horizon, -1)
    at_end = np.tile(states[-2][:, None], actions)
    mdp = Mdp(np.tensordot(theta, features, (-1, -1)), at_end, states[0], horizon, temperature=0.01)
    return LinearMdp.of(mdp, features, at_end[..., None])


def _generator(instance: int) -> np.random.Generator:
    check_count("instance", instance, 0)
    return np.random.default_rng(instance)


BENCHMARKS: dict[str, Callable[..., Mdp]] = {
    "cliff": cliff,
    "grid": grid,
    "random": random,
    "linear-mixture": linear_mixture,
    "shortcut": shortcut,
    "lock": lock,
}
