"""Linear kernel (mixture) MDPs: P_h(s'|s, a) = φ(s, a, s')ᵀθ_h, and rewards ψ(s, a)ᵀμ_h with μ_h in a ball."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from copt.errors import InputError
from copt.exact.mdp import TOLERANCE, Mdp, distributions, numbers

MAX_FEATURES = 2048


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearMdp(Mdp):
    """An MDP with what the linear learners know of it: features φ [S, A, S, d] and reward_features ψ [S, A, m].

    `behaviour`, [S, A] or [H, S, A], is the policy that gathers PGAPI's second data set; uniform if left out.
    """

    features: np.ndarray
    reward_features: np.ndarray
    behaviour: np.ndarray | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _, states, actions = self.shape
        for name, axes in (("features", (states, actions, states)), ("reward_features", (states, actions))):
            given = np.atleast_1d(getattr(self, name))
            check_dimension(name, given.shape[-1])
            self._keep(name, numbers(name, given, (*axes, given.shape[-1])))
        if self.behaviour is not None:
            self._keep("behaviour", distributions("behaviour", self.behaviour, self.shape, each_step=True))
        longest = np.linalg.norm(self.reward_features, axis=-1).max()
        if longest > 1 + TOLERANCE:
            raise InputError(f"reward_features reach a norm of {longest:.6g}; divide them by that, so that ‖ψ‖ ≤ 1.")
        excess = np.linalg.norm(self.weights, axis=-1).max() / math.sqrt(self.dimension)
        if excess > 1 + TOLERANCE:
            raise InputError(f"The kernel needs weights with ‖θ‖ > √d; multiply features by {excess:.6g} or more.")

    @classmethod
    def of(
        cls,
        mdp: Mdp,
        features: np.ndarray | None = None,
        reward_features: np.ndarray | None = None,
        behaviour: np.ndarray | None = None,
    ) -> "LinearMdp":
        """`mdp` with features. Those left out are one-hot, which fits any MDP: d = S²A and m = SA."""
        _, states, actions = mdp.shape
        return cls(
            mdp.kernel,
            mdp.reward,
            mdp.start,
            mdp.horizon,
            mdp.temperature,
            features=_one_hot("features", states, actions, states) if features is None else features,
            reward_features=_one_hot("reward_features", states, actions)
            if reward_features is None
            else reward_features,
            behaviour=behaviour,
        )

    @property
    def dimension(self) -> int:
        return self.features.shape[-1]

    @property
    def radius(self) -> float:
        """R = √m, the radius of the ball that holds each μ_h."""
        return math.sqrt(self.reward_features.shape[-1])

    @cached_property
    def value_limits(self) -> np.ndarray:
        """b_h = (H - h + 1)·R, which no value of a reward in the ball exceeds in size."""
        return self.radius * np.arange(self.horizon, 0, -1)

    @cached_property
    def weights(self) -> np.ndarray:
        """The shortest θ [H, d] that gives the kernel. The learners never see it."""
        design = self.features.reshape(-1, self.dimension)
        steps = 1 if self.kernel.strides[0] == 0 else self.horizon
        targets = self.kernel[:steps].reshape(steps, -1).T
        weights = np.linalg.lstsq(design, targets)[0]
        miss = np.abs(design @ weights - targets).max()
        if miss > TOLERANCE:
            raise InputError(
                f"kernel is not linear in features: the best fit is off by {miss:.3g}. Add features, or leave "
                "them out to get one-hot ones."
            )
        return np.broadcast_to(weights.T, (self.horizon, self.dimension))

    def reward_of(self, mu: np.ndarray) -> np.ndarray:
        """r_h(s, a) = ψ(s, a)ᵀμ_h. Shapes: [..., H, m] -> [..., H, S, A]."""
        return np.tensordot(mu, self.reward_features, (-1, -1))

    def mean_features(self, occupancy: np.ndarray) -> np.ndarray:
        """F_h = Σ_(s,a) d_h(s, a)·ψ(s, a). Shapes: [..., H, S, A] -> [..., H, m]."""
        return np.tensordot(occupancy, self.reward_features, 2)

    def optimality_gap(self, occupancy: np.ndarray) -> np.ndarray:
        """D = max_μ [J(π^E, μ) - J(π, μ)] = R·Σ_h ‖F^E_h - F^π_h‖₂."""
        return self.radius * np.linalg.norm(self.mean_features(self.expert_occupancy - occupancy), axis=-1).sum(-1)


def check_dimension(name: str, dimension: int) -> None:
    if not 1 <= dimension <= MAX_FEATURES:
        raise InputError(
            f"{name} has dimension {dimension:,}, which must be from 1 to {MAX_FEATURES:,}. "
            f"Give the MDP as an .npz file with fewer `{name}`."
        )


def _one_hot(name: str, *shape: int) -> np.ndarray:
    check_dimension(name, math.prod(shape))
    return np.eye(math.prod(shape)).reshape(*shape, -1)
