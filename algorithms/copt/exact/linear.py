"""What OGAPI and PGAPI share: mirror descent on the policy against projected ascent on the reward.

The two update rules are from the poster and abstract of Liu, Zhang, Fu, Yang and Wang (arXiv 2108.08765). The
estimators, clipping and step sizes are derived after OPPO and PEVI, and may differ from the full paper's.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from copt.exact.linear_mdp import LinearMdp
from copt.exact.mdp import mirror_step, total
from copt.exact.result import Values
from copt.exact.settings import Linear

# (π^k, μ^k) -> (Q̂^k [draws, H, S, A], an estimate of π^k's mean reward features [draws, H, m])
Critic = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def step_sizes(mdp: LinearMdp, settings: Linear) -> tuple[float, float]:
    """The policy's α = scale·√(2·ln A / (H²R²K)) and the reward's η = R / (2√K)."""
    horizon, _, actions = mdp.shape
    alpha = settings.step_scale * math.sqrt(2 * math.log(actions) / settings.iterations) / (horizon * mdp.radius)
    return alpha, mdp.radius / (2 * math.sqrt(settings.iterations))


def confidence(mdp: LinearMdp, settings: Linear, episodes: int) -> float:
    """κ = c_κ·√(d·ln(H·d·episodes/ξ))."""
    return settings.bonus * math.sqrt(mdp.dimension * log_term(mdp, settings, episodes))


def log_term(mdp: LinearMdp, settings: Linear, episodes: int) -> float:
    return math.log(mdp.horizon * mdp.dimension * episodes / settings.failure_probability)


def widths(features: np.ndarray, inverse_gram: np.ndarray) -> np.ndarray:
    """√(xᵀΛ⁻¹x). Shapes: features [..., n, d], inverse_gram [..., d, d] -> [..., n]."""
    return np.sqrt(np.maximum(np.vecdot(features @ inverse_gram, features), 0))


def iterates(
    mdp: LinearMdp, settings: Linear, demo_features: np.ndarray, critic: Critic
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """(π^k, μ^k) for k = 1..K, from the uniform policy and μ = 0. `demo_features` is F̃ [draws, H, m]."""
    alpha, eta = step_sizes(mdp, settings)
    log_policy = np.log(np.broadcast_to(mdp.uniform, (len(demo_features), *mdp.shape)))
    mu = np.zeros_like(demo_features)
    for _ in range(settings.iterations):
        policy = np.exp(log_policy)
        yield policy, mu
        q, policy_features = critic(policy, mu)
        log_policy = mirror_step(log_policy, q, alpha)
        mu = mu + eta * (demo_features - policy_features)
        mu *= mdp.radius / np.maximum(np.linalg.norm(mu, axis=-1, keepdims=True), mdp.radius)


def measure(name: str, mdp: LinearMdp, settings: Linear, demo_occupancy: np.ndarray, critic: Critic) -> Values:
    """Run to the end and measure the uniform mixture of the iterates. Only this report uses the true kernel."""
    mixture = np.zeros_like(demo_occupancy)
    for policy, _ in iterates(mdp, settings, mdp.mean_features(demo_occupancy), critic):
        occupancy = mdp.occupancy(policy)
        mixture += occupancy / settings.iterations
    gap = mdp.optimality_gap(mixture)
    return {
        "gap": {name: gap},
        "last_gap": {name: mdp.optimality_gap(occupancy)},
        "true_reward_gap": {name: total((mdp.expert_occupancy - mixture) * mdp.reward)},
        "regret": {name: settings.iterations * gap},
        "demo_error": {"demos": mdp.optimality_gap(demo_occupancy)},
    }


def constants(mdp: LinearMdp, settings: Linear) -> dict[str, float]:
    alpha, eta = step_sizes(mdp, settings)
    return {
        **mdp.constants,
        "dimension": mdp.dimension,
        "radius": mdp.radius,
        "uniform_gap": float(mdp.optimality_gap(mdp.occupancy(mdp.uniform))),
        "step_size": alpha,
        "reward_step_size": eta,
    }


def demo_rate(mdp: LinearMdp, settings: Linear) -> float:
    """Δ = √(H³d²/N₁)·ln(N₁/ξ), the order of the error that finite demonstrations leave."""
    log = math.log(settings.demos / settings.failure_probability)
    return math.sqrt(mdp.horizon**3 * mdp.dimension**2 / settings.demos) * log


def largest_gap(mdp: LinearMdp) -> float:
    """2HR, since ‖ψ‖ ≤ 1. A bound above it is vacuous."""
    return 2 * mdp.horizon * mdp.radius
