"""BC, policy-pretrained AIL (Algorithm 1), CoPT-AIL (Algorithm 2), OAL and a best-response control.

All take exact Q-functions and occupancies from the true kernel, so K counts iterations, not episodes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from copt.errors import InputError
from copt.exact.mdp import Mdp, mirror_step, total
from copt.exact.result import Result, Values, in_batches
from copt.exact.settings import Tabular
from copt.exact.tabular_bounds import paper_step_size, tabular_bounds

TIE = 1e-12
LEARNERS = ("policy-pretrained", "copt", "oal", "best-response")


@dataclass(frozen=True)
class Iterate:
    """π^k, d^k and r^k, each [learners, draws, H, S, A]."""

    policy: np.ndarray
    occupancy: np.ndarray
    reward: np.ndarray


def run_tabular(mdp: Mdp, settings: Tabular) -> Result:
    """Run every algorithm on the same draws of demonstrations, and measure them exactly."""
    check_rewards(mdp)
    horizon, states, actions = mdp.shape
    entries = states * actions * max(len(LEARNERS) * horizon, states)
    values = in_batches(partial(_measure, mdp, settings), settings, entries)
    eta = step_size(mdp, settings)
    constants = {**mdp.constants, "step_size": eta}
    return Result(values, tabular_bounds(mdp, settings, eta, values), constants)


def check_rewards(mdp: Mdp) -> None:
    low, high = mdp.reward.min(), mdp.reward.max()
    if low < 0 or high > 1:
        raise InputError(
            f"The tabular algorithms need rewards in [0, 1], and these span [{low:.4g}, {high:.4g}]. "
            "Shift and scale them, or run ogapi or pgapi."
        )


def behaviour_cloning(counts: np.ndarray, smoothing: float) -> np.ndarray:
    """π_h(a|s) = (n_h(s, a) + c) / (n_h(s) + cA), which is uniform at unseen states (Eq. 12)."""
    return (counts + smoothing) / (counts + smoothing).sum(-1, keepdims=True)


def best_response(demo_occupancy: np.ndarray, occupancy: np.ndarray) -> np.ndarray:
    """The reward in [0, 1] under which the demonstrations lead by most: 1 where they are more often, 0 at a tie."""
    return (demo_occupancy - occupancy > TIE).astype(float)


def standard_step_size(mdp: Mdp, iterations: int) -> float:
    """η₀ = √(2·ln A / (H²K))."""
    horizon, _, actions = mdp.shape
    return math.sqrt(2 * math.log(actions) / (horizon**2 * iterations))


def step_size(mdp: Mdp, settings: Tabular) -> float:
    if settings.step_size == "standard":
        return standard_step_size(mdp, settings.iterations)
    return paper_step_size(mdp, settings) if settings.step_size == "paper" else float(settings.step_size)


def iterates(
    mdp: Mdp,
    settings: Tabular,
    learners: Sequence[str],
    demo_occupancy: np.ndarray,
    bc: np.ndarray,
    random_reward: np.ndarray,
) -> Iterator[Iterate]:
    """The K iterates of `learners`, advanced as one stack, from arrays of [draws, H, S, A]."""
    _, states, actions = mdp.shape
    log_bc, eta = np.log(bc), step_size(mdp, settings)
    starts = {  # log π¹, r¹, η
        "policy-pretrained": (log_bc, random_reward, eta),
        "copt": (log_bc, mdp.temperature * log_bc, eta),
        "oal": (np.full_like(bc, -math.log(actions)), random_reward, standard_step_size(mdp, settings.iterations)),
        "best-response": (log_bc, best_response(demo_occupancy, mdp.occupancy(bc)), eta),
    }
    log_policy, reward, etas = (np.array(column) for column in zip(*(starts[name] for name in learners), strict=True))
    oal = np.array(learners) == "oal"
    oal_reward_step = math.sqrt(states * actions / (2 * settings.iterations))

    policy = np.exp(log_policy)
    now = Iterate(policy, mdp.occupancy(policy), reward)
    yield now
    for _ in range(settings.iterations - 1):
        log_policy = mirror_step(log_policy, mdp.q_values(now.policy, now.reward), etas.reshape(-1, 1, 1, 1, 1))
        policy = np.exp(log_policy)
        occupancy = mdp.occupancy(policy)
        reward = best_response(demo_occupancy, occupancy)
        reward[oal] = np.clip(now.reward[oal] + oal_reward_step * (demo_occupancy - now.occupancy[oal]), 0, 1)
        now = Iterate(policy, occupancy, reward)
        yield now


def _measure(mdp: Mdp, settings: Tabular, draws: int, rng: np.random.Generator) -> Values:
    counts = mdp.sample_demos(settings.demos, draws, rng)
    demo_occupancy, bc = counts / settings.demos, behaviour_cloning(counts, settings.smoothing)
    learners = LEARNERS if settings.control else LEARNERS[:-1]
    expert, bc_occupancy = mdp.expert_occupancy, mdp.occupancy(bc)

    def lead(occupancy: np.ndarray, reward: np.ndarray) -> np.ndarray:
        """Δ(r) = V^E_r - V^π_r."""
        return total((expert - occupancy) * reward)

    def worst_lead(occupancy: np.ndarray) -> np.ndarray:
        return total(np.abs(expert - occupancy)) / 2

    def named(rows: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(learners, rows, strict=True))

    # The output policy follows one iterate, drawn uniformly, for a whole episode: its occupancy is their mean.
    mixture, policy_error = np.zeros((len(learners), *bc.shape)), np.zeros((len(learners), draws))
    for k, now in enumerate(iterates(mdp, settings, learners, demo_occupancy, bc, rng.random(bc.shape))):
        if k == 0:
            evaluation_error = lead(now.occupancy, mdp.reward - now.reward)
        mixture += now.occupancy / settings.iterations
        policy_error += lead(now.occupancy, now.reward) / settings.iterations
    gap, log_ratio = lead(mixture, mdp.reward), mdp.log_expert - np.log(bc)
    return {
        "gap": {"bc": lead(bc_occupancy, mdp.reward), **named(gap)},
        "worst_case_gap": {"bc": worst_lead(bc_occupancy), **named(worst_lead(mixture))},
        "last_gap": named(lead(now.occupancy, mdp.reward)),
        "reward_error": named(gap - policy_error),
        "policy_error": named(policy_error),
        "evaluation_error": named(evaluation_error),
        "regret": named(settings.iterations * worst_lead(mixture)),
        "forward_kl": {"bc": total(expert * log_ratio)},
        "reverse_kl": {"bc": -total(bc_occupancy * log_ratio)},
        "concentrability": {"bc": concentrability(bc_occupancy, expert)},
        "demo_error": {"demos": 2 * worst_lead(demo_occupancy)},
    }


def concentrability(occupancy: np.ndarray, expert_occupancy: np.ndarray) -> np.ndarray:
    """C = max_(h,s) d_h(s) / d^E_h(s), skipping 0/0. Infinite only where a cold expert's occupancy underflows."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.nanmax(occupancy.sum(-1) / expert_occupancy.sum(-1), axis=(-2, -1))
