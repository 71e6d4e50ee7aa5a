"""Finite-horizon MDPs: exact evaluation, occupancies, the soft-optimal expert and sampling.

Policies and rewards are [..., H, S, A]. The leading axes hold repetitions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from copt.errors import InputError
from copt.exact.settings import check_count, check_number

MAX_HORIZON = 1000
MAX_ENTRIES = 50_000_000  # of any one array, such as the kernel: 400 MB
MAX_TABLE = 2_000_000  # H·S·A; a run holds some thirty arrays of this size
TOLERANCE = 1e-5  # lets float32 tables through; rows are then normalised again

# For a matrix product BLAS repacks the kernel, which costs about as much as four products with a vector. A narrower
# stack is multiplied vector by vector, on one block of the kernel at a time, which stays in the cache meanwhile.
WIDE_STACK = 4
CACHE_BYTES = 384 * 1024


@dataclass(frozen=True, eq=False)
class Mdp:
    """An undiscounted MDP and the temperature τ of its soft-optimal expert.

    Give kernel [S, A, S] or [H, S, A, S], reward [S, A] or [H, S, A], and start [S]. Both come back with the step
    axis; a kernel given once is stored once.
    """

    kernel: np.ndarray
    reward: np.ndarray
    start: np.ndarray
    horizon: int
    temperature: float = 1.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature)
        kernel = np.asarray(self.kernel)
        if kernel.ndim not in (3, 4) or kernel.shape[-1] != kernel.shape[-3]:
            raise InputError(f"kernel has shape {kernel.shape}; it must be [S, A, S] or [H, S, A, S], next state last.")
        states, actions = kernel.shape[-3:-1]
        check_size(self.horizon, states, actions)
        table = (self.horizon, states, actions)
        self._keep("kernel", distributions("kernel", kernel, (*table, states), each_step=True))
        self._keep("reward", np.broadcast_to(numbers("reward", self.reward, table, each_step=True), table))
        self._keep("start", distributions("start", self.start, (states,)))

    def _keep(self, name: str, array: np.ndarray) -> None:
        object.__setattr__(self, name, array)

    @property
    def shape(self) -> tuple[int, ...]:
        """(H, S, A)."""
        return self.reward.shape

    @property
    def uniform(self) -> np.ndarray:
        return np.full(self.shape, 1 / self.shape[-1])

    @property
    def constants(self) -> dict[str, float]:
        """The sizes, and the two values between which a learner's usually lies."""
        return {
            **dict(zip(("horizon", "states", "actions"), self.shape, strict=True)),
            "temperature": self.temperature,
            "expert_value": float(self.value(self.expert)),
            "uniform_value": float(self.value(self.uniform)),
        }

    def expected(self, h: int, next_value: np.ndarray) -> np.ndarray:
        """(P_h V)(s, a) = Σ_s' P_h(s'|s, a) V(s'). Shapes: [..., S] -> [..., S, A]."""
        _, states, actions = self.shape
        flat = _pull(self.kernel[h].reshape(-1, states), next_value.reshape(-1, states))
        return flat.reshape(*next_value.shape, actions)

    def q_values(self, policy: np.ndarray, reward: np.ndarray) -> np.ndarray:
        """Q_h = r_h + P_h V_(h+1) with V_h = Σ_a π_h Q_h, backwards from V_(H+1) = 0."""
        q = np.array(np.broadcast_arrays(reward, policy)[0], dtype=float, order="C")
        for h in reversed(range(self.horizon - 1)):
            q[..., h, :, :] += self.expected(h, np.vecdot(policy[..., h + 1, :, :], q[..., h + 1, :, :]))
        return q

    def occupancy(self, policy: np.ndarray) -> np.ndarray:
        """d_h(s, a), the probability of meeting the pair at step h, forwards from the start."""
        _, states, actions = self.shape
        occupancy = np.array(policy, dtype=float, order="C").reshape(-1, *self.shape)
        occupancy[:, 0] *= self.start[:, None]
        for h in range(self.horizon - 1):
            reached = _push(self.kernel[h].reshape(-1, states), occupancy[:, h].reshape(-1, states * actions))
            occupancy[:, h + 1] *= reached[..., None]
        return occupancy.reshape(policy.shape)

    def value(self, policy: np.ndarray) -> np.ndarray:
        """The expected sum of true rewards."""
        return total(self.occupancy(policy) * self.reward)

    @cached_property
    def soft_q(self) -> np.ndarray:
        """Q_h = r_h + P_h V_(h+1) with V_h = τ·logsumexp_a(Q_h / τ)."""
        q = np.array(self.reward, order="C")
        for h in reversed(range(self.horizon - 1)):
            q[h] += self.expected(h, self.temperature * logsumexp(q[h + 1] / self.temperature))
        return q

    @cached_property
    def log_expert(self) -> np.ndarray:
        return log_softmax(self.soft_q / self.temperature)

    @cached_property
    def expert(self) -> np.ndarray:
        policy = np.exp(self.log_expert)
        return policy / policy.sum(-1, keepdims=True)  # a tiny τ leaves more rounding than the sampler accepts

    @cached_property
    def expert_occupancy(self) -> np.ndarray:
        return self.occupancy(self.expert)

    def sample_moves(
        self, policy: np.ndarray, episodes: int, draws: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """For each step, the counts n_h(s, a, s') [draws, S, A, S] of `episodes` independent episodes.

        Episodes that share a state are split by one multinomial draw, so the cost does not grow with their number.
        """
        present = rng.multinomial(episodes, self.start, size=draws)
        for h in range(self.horizon):
            pairs = rng.multinomial(present, policy[..., h, :, :])
            met = pairs.nonzero()
            moves = np.zeros((*pairs.shape, len(self.start)), dtype=np.int64)
            moves[met] = rng.multinomial(pairs[met], self.kernel[h][met[1:]])
            present = moves.sum((1, 2))
            yield moves

    def sample_demos(self, episodes: int, draws: int, rng: np.random.Generator) -> np.ndarray:
        """The counts n_h(s, a) [draws, H, S, A] of `episodes` expert episodes."""
        return np.stack([moves.sum(-1) for moves in self.sample_moves(self.expert, episodes, draws, rng)], axis=1)


def _pull(kernel: np.ndarray, values: np.ndarray) -> np.ndarray:
    """values @ kernel.T."""
    if len(values) >= WIDE_STACK:
        return values @ kernel.T
    return np.concatenate([values[:, None] @ kernel[rows].T for rows in _blocks(kernel)], axis=-1)[:, 0]


def _push(kernel: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """masses @ kernel."""
    if len(masses) >= WIDE_STACK:
        return masses @ kernel
    return np.sum([masses[:, None, rows] @ kernel[rows] for rows in _blocks(kernel)], axis=0)[:, 0]


def _blocks(kernel: np.ndarray) -> list[slice]:
    size = max(1, CACHE_BYTES // kernel[0].nbytes)
    return [slice(first, first + size) for first in range(0, len(kernel), size)]


def total(table: np.ndarray) -> np.ndarray:
    """The sum over steps, states and actions."""
    return table.sum((-3, -2, -1))


def logsumexp(logits: np.ndarray) -> np.ndarray:
    top = logits.max(-1)
    return top + np.log(np.exp(logits - top[..., None]).sum(-1))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - logsumexp(logits)[..., None]


def mirror_step(log_policy: np.ndarray, q: np.ndarray, step_size: ArrayLike) -> np.ndarray:
    """π'(a|s) ∝ π(a|s)·exp(η·Q(s, a)), in log-probabilities so that no action is lost to underflow."""
    return log_softmax(log_policy + np.multiply(step_size, q))


def check_size(horizon: int, states: int, actions: int) -> None:
    """Refuse an MDP past the limits. Builders call this before they allocate."""
    check_count("horizon", horizon, 1, MAX_HORIZON)
    check_count("The number of states", states, 1)
    check_count("The number of actions", actions, 2)
    check_entries("H·S·A", horizon * states * actions, MAX_TABLE)
    check_entries("kernel", states * actions * states)


def check_entries(name: str, entries: int, limit: int = MAX_ENTRIES) -> None:
    if entries > limit:
        raise InputError(f"{name} has {entries:,} entries; the limit is {limit:,}. Use a smaller MDP or horizon.")


def numbers(name: str, given: ArrayLike, shape: tuple[int, ...], *, each_step: bool = False) -> np.ndarray:
    """A checked float64 copy. With `each_step`, the first axis of `shape` is H and may be left out."""
    array = np.asarray(given)
    shapes = [shape[1:], shape] if each_step else [shape]
    if array.shape not in shapes:
        raise InputError(f"{name} has shape {array.shape}; this MDP needs {' or '.join(map(str, shapes))}.")
    if each_step and array.shape == shape and array.strides[0] == 0:
        array = array[0]  # one table broadcast over the steps
    check_entries(name, array.size)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"{name} must hold finite real numbers only; look for NaN, infinity or text.")
    return np.array(array, dtype=float, order="C")


def distributions(name: str, given: ArrayLike, shape: tuple[int, ...], *, each_step: bool = False) -> np.ndarray:
    """As `numbers`, for an array whose last axis holds probabilities; broadcast to `shape`."""
    array = numbers(name, given, shape, each_step=each_step)
    if array.min() < 0:
        at = [int(i) for i in np.unravel_index(array.argmin(), array.shape)]
        raise InputError(f"{name}{at} is {array.min():.6g}; probabilities cannot be negative.")
    sums = array.sum(-1)
    wrong = np.abs(sums - 1) > TOLERANCE
    if wrong.any():
        at = np.argwhere(wrong)[0].tolist()
        raise InputError(
            f"{name}{at or ''} sums to {sums[tuple(at)]:.6g}, not 1. Normalise {name} over its last axis"
            + ("; a terminal state needs a transition to itself." if name == "kernel" else ".")
        )
    array /= sums[..., None]
    return np.broadcast_to(array, shape)
