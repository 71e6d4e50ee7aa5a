"""Short equations that a simulator's steps obey, such as `change of x = 0.02 * velocity`, and how well a file does.

Each column is explained by a handful of terms, chosen by forward selection from the other columns and their products.
Demonstrations visit states that a probe never reaches, and short equations hold there far more often than dense ones.
"""

import numpy as np

from copt.demos.probing.windows import Windows, jackknife

DEPTHS = (1, 2, 3, 5, 8)
"""Each relation is fitted with this many terms, and judged by whichever fit suits the data best."""
MAX_PRODUCTS = 3200
PRODUCT_HANDICAP, CALM_SHARE = 0.9, 0.6
UNRELATED = 0.7
"""The misfit of two independent normal variables."""
FLOOR = 0.02
"""Misfits below this count alike, which allows for rounding and for another version of the simulator."""


def variables(windows: Windows) -> np.ndarray:
    """[1 + 3d + m, 2, N]: one, and each step's mean observation, its change, the change before, and its action."""
    obs, change = windows.obs, np.diff(windows.obs[:, :4], axis=1)
    middle = (obs[:, 1:3] + obs[:, 2:4]) / 2
    return np.concatenate([np.ones_like(middle[:1]), middle, change[:, 1:], change[:, :2], windows.action[:, 1:3]])


class Relations:
    """One relation for each observation column's value, square and change, and one for each action column."""

    def __init__(self, windows: Windows) -> None:
        values, d = variables(windows), len(windows.obs)
        self.terms, self.weights = _fit(values[:, 0], d)
        """[R, 1 + K, 2]: the two variables whose product is the target, or a term. [R, len(DEPTHS), K]."""
        # Impacts hide how actions work the rest of the time, so those relations are fitted again without them.
        miss, size = self.errors(values, self.terms[:, 0, 0] > d)[:, 1, :, -1]
        impact = np.sum(miss / (size.mean(-1, keepdims=True) + 1e-9), axis=0)
        calm = _fit(values[:, 0, impact <= np.quantile(impact, CALM_SHARE)], d, only_actions=True)
        self.terms, self.weights = map(np.concatenate, zip((self.terms, self.weights), calm, strict=True))
        # The observation column behind each variable, or d for the constant and the actions.
        column = np.r_[d, np.tile(np.arange(d), 3), np.full(len(windows.action), d)]
        self.target = column[self.terms[:, 0, 0]]
        self.uses = (column[self.terms][..., None] == np.arange(d)).any((1, 2))
        """[R, d]: the observation columns in each relation."""
        self.of_action = self.target == d
        """[R] bool: the relations that explain an action."""
        self.with_action = (self.terms > 3 * d).any((1, 2))
        own = self.errors(variables(windows.thinned(800))).mean(-1)
        self._floor = FLOOR + _misfit(own)
        self.own_loss = self.loss(own)

    def errors(self, values: np.ndarray, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[2, 2, R, len(DEPTHS), N]: the miss and the size of what was compared; of values, and of their differences.

        Differences from one step to the next show timing, and are blind to a slowly varying error of the fit.
        """
        terms = self.terms[which]
        products = (values[terms[..., 0]] * values[terms[..., 1]]).reshape(*terms.shape[:2], values[0].size)
        both = np.concatenate([products[:, :1], self.weights[which] @ products[:, 1:]], axis=1)
        first, second = np.split(both, 2, axis=-1)
        both = np.stack([first - first.mean(-1, keepdims=True), second - first])
        target, fitted = both[:, :, :1], both[:, :, 1:]
        return np.stack([np.abs(target - fitted), np.abs(target) + np.abs(fitted)])

    def loss(self, errors: np.ndarray, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[R], from mean errors: 0 where a relation says nothing, down to -3.6 where it holds exactly in both."""
        floor = self._floor[:, which]
        return np.log((np.minimum(_misfit(errors), UNRELATED) + floor) / (UNRELATED + floor)).min(-1).mean(0)

    def gain(self, before: Windows, after: Windows, which: np.ndarray | slice = slice(None)) -> tuple[float, float]:
        """How much lower the summed loss is on `after`, and the standard error of that."""
        both = np.stack([self.errors(variables(windows), which) for windows in (before, after)])
        gain, error = jackknife(lambda means: np.sum(self.loss(means[0], which) - self.loss(means[1], which)), both)
        return float(gain), float(error)


def _misfit(errors: np.ndarray) -> np.ndarray:
    """The miss as a share of the size, so that shrinking a column gains nothing."""
    return (errors[0] + 1e-9) / (errors[1] + 1e-9)


def _fit(values: np.ndarray, d: int, *, only_actions: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Forward selection by least squares, for all targets at once. `values` is [variables, N]."""
    every, middle = np.arange(len(values)), 1 + np.arange(d)
    column = np.r_[-1, np.tile(np.arange(d), 3), np.full(len(values) - 1 - 3 * d, -2)]
    pairs = [np.c_[every[1:], 0 * every[1:]], np.c_[middle, middle]]
    for more in 1 + np.transpose(np.triu_indices(d, 1)), np.c_[np.repeat(middle, d), np.tile(middle + d, d)]:
        if sum(map(len, pairs)) + len(more) <= MAX_PRODUCTS:
            pairs.append(more)
    pool = np.concatenate(pairs)
    x = values[pool[:, 0]] * values[pool[:, 1]]
    size = np.sqrt(np.einsum("ij,ij->i", x, x))
    x -= x.mean(1, keepdims=True)
    norm = np.sqrt(np.einsum("ij,ij->i", x, x))
    varies = norm > 1e-5 * size + 1e-5
    x /= np.where(varies, norm, np.inf)[:, None]

    is_target = np.arange(len(pool)) < len(values) - 1 + d
    is_target[2 * d : 3 * d] = False
    is_target &= (pool[:, 0] > 3 * d) | (not only_actions)
    targets = np.flatnonzero(is_target & varies)
    own, used = column[pool[targets, 0]], column[pool]
    mentions = (used == own[:, None, None]).any(-1)
    is_change = (targets >= d) & (targets < 2 * d)
    # A column may not explain itself, except that its value may explain its change, and its change its value.
    counterpart = np.where(is_change, targets - d, np.where(targets < d, targets + d, -1))
    allowed = varies & (~mentions | (np.arange(len(pool)) == counterpart[:, None]))
    merit = allowed * np.where(pool[:, 1] == 0, 1, PRODUCT_HANDICAP)

    rows, most = np.arange(len(targets)), DEPTHS[-1]
    reach = (x[targets] @ x.T).astype(np.float64)
    basis: list[np.ndarray] = []
    left, chosen = np.ones_like(reach), np.zeros((len(targets), most), int)
    usable = np.zeros((len(targets), most), bool)
    for k in range(most):
        gain = merit * (left > 1e-4) * reach**2 / np.maximum(left, 1e-4)
        best = chosen[:, k] = gain.argmax(1)
        usable[:, k] = gain[rows, best] > 1e-6
        unique, inverse = np.unique(best, return_inverse=True)
        overlap = (x[unique] @ x.T)[inverse] - sum(q * q[rows, best, None] for q in basis)
        scale = usable[:, k] / np.sqrt(np.maximum(left[rows, best], 1e-4))
        basis.append(overlap * scale[:, None])
        reach -= basis[-1] * (reach[rows, best] * scale)[:, None]
        left -= basis[-1] ** 2

    design = x[chosen].astype(np.float64) * usable[..., None]
    gram, moment = design @ design.swapaxes(1, 2) + 1e-9 * np.eye(most), design @ x[targets, :, None]
    weights = np.zeros((len(targets), len(DEPTHS), most))
    for i, depth in enumerate(DEPTHS):
        weights[:, i, :depth] = np.linalg.solve(gram[:, :depth, :depth], moment[:, :depth])[..., 0]
    weights *= (norm[targets, None] / np.maximum(norm[chosen], 1e-30))[:, None]
    return pool[np.c_[targets, chosen]], weights.astype(np.float32)
