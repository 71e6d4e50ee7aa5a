"""PGAPI: offline imitation in a kernel estimated from a second data set, with a penalty where that is unsure."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from copt.exact import linear
from copt.exact.linear_mdp import LinearMdp
from copt.exact.mdp import check_entries, total
from copt.exact.result import Bound, Result, Values, in_batches
from copt.exact.settings import Pgapi


@dataclass(frozen=True)
class PessimisticCritic:
    """Evaluates policies in the estimated `kernel` P̂ [draws, H, S, A, S], less the `penalty` Γ [draws, H, S, A]."""

    mdp: LinearMdp
    kernel: np.ndarray
    penalty: np.ndarray

    @classmethod
    def fit(cls, mdp: LinearMdp, settings: Pgapi, moves: Iterable[np.ndarray]) -> "PessimisticCritic":
        """Ridge regression of the one-hot next state on φ, from each step's counts [draws, S, A, S].

        P̂ is the fit projected onto the simplex, and Γ = H·R·Σ_s' min(1, κ·√(φᵀΛ⁻¹φ)).
        """
        kappa, design = linear.confidence(mdp, settings, settings.data), mdp.features.reshape(-1, mdp.dimension)
        kernels, penalties = [], []
        for counts in moves:
            visits = np.broadcast_to(counts.sum(-1, keepdims=True), counts.shape).reshape(len(counts), -1, 1)
            inverse_gram = np.linalg.inv(settings.ridge * np.eye(mdp.dimension) + design.T @ (visits * design))
            theta = inverse_gram @ (counts.reshape(len(counts), -1) @ design)[..., None]
            kernels.append(onto_simplex((design @ theta).reshape(counts.shape)))
            doubt = np.minimum(1, kappa * linear.widths(design, inverse_gram)).reshape(counts.shape)
            penalties.append(mdp.horizon * mdp.radius * doubt.sum(-1))
        return cls(mdp, np.stack(kernels, axis=1), np.stack(penalties, axis=1))

    def __call__(self, policy: np.ndarray, mu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Q̂_h = max(ψᵀμ_h + P̂_h V̂_(h+1) - Γ_h, -b_h), and the gradient in μ of Ĵ = ⟨ρ, V̂_1⟩."""
        mdp = self.mdp
        q, value = mdp.reward_of(mu) - self.penalty, np.zeros((len(policy), len(mdp.start)))
        for h in reversed(range(mdp.horizon)):
            q[:, h] = np.maximum(q[:, h] + np.einsum("nsat,nt->nsa", self.kernel[:, h], value), -mdp.value_limits[h])
            value = np.vecdot(policy[:, h], q[:, h])
        # A clipped entry does not move with μ, so the mass that reaches it is dropped.
        flow, present = policy * (q > -mdp.value_limits[:, None, None]), mdp.start
        for h in range(mdp.horizon):
            flow[:, h] *= present[..., None]
            present = np.einsum("nsa,nsat->nt", flow[:, h], self.kernel[:, h])
        return q, mdp.mean_features(flow)

    def valid(self) -> np.ndarray:
        """Where Γ covers the error of P̂ for every value in ±HR: H·R·‖P̂ - P‖₁ ≤ Γ. Uses the true kernel."""
        return self.mdp.horizon * self.mdp.radius * np.abs(self.kernel - self.mdp.kernel).sum(-1) <= self.penalty


def onto_simplex(points: np.ndarray) -> np.ndarray:
    """The nearest distributions in Euclidean distance, along the last axis."""
    descending = np.sort(points, axis=-1)[..., ::-1]
    shifts = (descending.cumsum(-1) - 1) / np.arange(1, points.shape[-1] + 1)
    return np.maximum(points - shifts.max(-1, keepdims=True), 0)


def entries_per_draw(mdp: LinearMdp) -> int:
    """The size of the critic's largest array, which must be within the limit."""
    horizon, states, actions = mdp.shape
    entries = max(mdp.dimension**2, states * actions * states * max(horizon, mdp.dimension))
    check_entries("PGAPI's estimated kernel, H·S²·A,", entries)
    return entries


def run_pgapi(mdp: LinearMdp, settings: Pgapi) -> Result:
    """`gap` is the optimality gap of the mixture; `uncertainty` is U = 2·Σ_h ⟨d^E_h, Γ_h⟩."""
    own = mdp.uniform if mdp.behaviour is None else mdp.behaviour
    behaviour = {"own": own, "uniform": mdp.uniform, "expert": mdp.expert}[settings.behaviour]

    def measure(draws: int, rng: np.random.Generator) -> Values:
        demo_occupancy = mdp.sample_demos(settings.demos, draws, rng) / settings.demos
        critic = PessimisticCritic.fit(mdp, settings, mdp.sample_moves(behaviour, settings.data, draws, rng))
        return linear.measure("pgapi", mdp, settings, demo_occupancy, critic) | {
            "uncertainty": {"pgapi": 2 * total(mdp.expert_occupancy * critic.penalty)},
            "valid_share": {"pgapi": critic.valid().mean((1, 2, 3))},
        }

    values = in_batches(measure, settings, entries_per_draw(mdp))
    gap, ceiling = values["gap"]["pgapi"], linear.largest_gap(mdp)
    rate = math.sqrt(mdp.horizon**4 * mdp.dimension**2 / settings.iterations) + linear.demo_rate(mdp, settings)
    needs = None if values["valid_share"]["pgapi"].min() == 1 else "valid_share 1"
    bound = Bound("Gap", "pgapi", "gap", gap, rate + values["uncertainty"]["pgapi"], ceiling, "order only", needs)
    return Result(values, [bound], linear.constants(mdp, settings))
