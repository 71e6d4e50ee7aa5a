"""OGAPI: online imitation that plays one episode an iteration and evaluates its policy optimistically."""

import math

import numpy as np

from copt.exact import linear
from copt.exact.linear_mdp import LinearMdp
from copt.exact.mdp import check_entries
from copt.exact.result import Bound, Result, Values, in_batches
from copt.exact.settings import Ogapi


class OptimisticCritic:
    """Ridge regression of each step's next value on x_V(s, a) = Σ_s' φ(s, a, s')·V(s'), with a bonus for doubt."""

    def __init__(self, mdp: LinearMdp, settings: Ogapi, draws: int, rng: np.random.Generator) -> None:
        self.mdp, self.rng = mdp, rng
        self.kappa = linear.confidence(mdp, settings, settings.iterations)
        self.inverse_gram = np.tile(np.eye(mdp.dimension) / settings.ridge, (draws, mdp.horizon, 1, 1))  # Λ⁻¹
        self.targets = np.zeros((draws, mdp.horizon, mdp.dimension))  # z

    def __call__(self, policy: np.ndarray, mu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate `policy` from the earlier episodes, then play one and learn from it."""
        q, regressors, next_values = self.evaluate(policy, mu)
        moves = np.stack(list(self.mdp.sample_moves(policy, 1, len(policy), self.rng)), axis=1)
        pairs = moves.sum(-1)
        x = np.einsum("nhsa,nhsad->nhd", pairs, regressors)
        # Sherman-Morrison: Λ += xxᵀ at a cost of d² instead of d³.
        direction = (self.inverse_gram @ x[..., None])[..., 0]
        direction /= np.sqrt(1 + np.vecdot(x, direction))[..., None]
        self.inverse_gram -= direction[..., :, None] * direction[..., None, :]
        self.targets += x * np.vecdot(moves.sum((2, 3)), next_values)[..., None]
        return q, self.mdp.mean_features(pairs)

    def evaluate(self, policy: np.ndarray, mu: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Q̂_h = clip(ψᵀμ_h + xᵀθ̂_h + Γ_h, ±b_h), with θ̂ = Λ⁻¹z and Γ = H·R·min(1, κ·√(xᵀΛ⁻¹x)).

        Returns Q̂ [draws, H, S, A], x [draws, H, S, A, d] and V̂_(h+1) [draws, H, S].
        """
        mdp, draws = self.mdp, len(policy)
        q = mdp.reward_of(mu)
        regressors = np.empty((*q.shape, mdp.dimension))
        values = np.zeros((draws, mdp.horizon + 1, len(mdp.start)))
        for h in reversed(range(mdp.horizon)):
            regressors[:, h] = np.moveaxis(values[:, h + 1] @ mdp.features, -2, 0)
            x, inverse = regressors[:, h].reshape(draws, -1, mdp.dimension), self.inverse_gram[:, h]
            estimate = (x @ (inverse @ self.targets[:, h, :, None]))[..., 0]
            bonus = mdp.horizon * mdp.radius * np.minimum(1, self.kappa * linear.widths(x, inverse))
            q[:, h] += (estimate + bonus).reshape(q[:, h].shape)
            q[:, h] = np.clip(q[:, h], -mdp.value_limits[h], mdp.value_limits[h])
            values[:, h] = np.vecdot(policy[:, h], q[:, h])
        return q, regressors, values[:, 1:]


def entries_per_draw(mdp: LinearMdp) -> int:
    """The size of the critic's largest array, which must be within the limit."""
    horizon, states, actions = mdp.shape
    entries = horizon * max(mdp.dimension**2, states * actions * max(mdp.dimension, states))
    check_entries("OGAPI's state, H·max(d², S·A·d, S²·A),", entries)
    return entries


def run_ogapi(mdp: LinearMdp, settings: Ogapi) -> Result:
    """`gap` is the optimality gap of the mixture, which equals the average regret."""

    def measure(draws: int, rng: np.random.Generator) -> Values:
        demo_occupancy = mdp.sample_demos(settings.demos, draws, rng) / settings.demos
        return linear.measure("ogapi", mdp, settings, demo_occupancy, OptimisticCritic(mdp, settings, draws, rng))

    values = in_batches(measure, settings, entries_per_draw(mdp))
    rate = math.sqrt(mdp.horizon**4 * mdp.dimension**3 / settings.iterations)
    rate = rate * linear.log_term(mdp, settings, settings.iterations) + linear.demo_rate(mdp, settings)
    bound = Bound("Regret / K", "ogapi", "gap", values["gap"]["ogapi"], rate, linear.largest_gap(mdp), "order only")
    return Result(values, [bound], linear.constants(mdp, settings))
