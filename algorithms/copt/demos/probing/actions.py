"""Compares a file's actions with those that its observations imply, by an inverse model fitted on the simulator."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from copt.demos.probing.relations import Relations
from copt.demos.probing.windows import Windows, jackknife

RIDGE = 1e-4
ERROR_BARS = 2.5
LEAST_AGREEMENT = 0.15
"""The correlation that counts as agreeing at all."""
LEAST_LEAD = 0.04, 0.2
"""By how much one timing must beat another: in correlation, and in the loss of the relations."""
CLOSE = 0.15
"""A typical miss, in half ranges, up to which the implied actions settle the file's scale."""


class ActionFindings(NamedTuple):
    """How a file's actions should be read, and what could be told at all."""

    offset: int
    order: np.ndarray
    """The environment's action k is the file's column `order[k]`."""
    ranges: dict[int, tuple[float, float]]
    """For the environment's actions that are inverted or rescaled: the file's values for their two bounds."""
    timed: bool
    """Whether this timing is clearly better than one row either way."""
    confirmed: np.ndarray
    """[m] bool: actions that, read like this, clearly move the observations as they do in the simulator."""


def compare_actions(
    relations: Relations, own: Windows, file: Windows, low: np.ndarray, high: np.ndarray
) -> ActionFindings:
    """`own` are the simulator's steps. `low` and `high` are the bounds of the actions, which `file` may exceed.

    The model never sees the file: there the next action follows from the next observation, which looks like lateness.
    """
    low, high = low[:, None, None], high[:, None, None]

    def unit(action: np.ndarray, first: np.ndarray = low, last: np.ndarray = high) -> np.ndarray:
        return np.clip(2 * (action - first) / (last - first) - 1, -1, 1)

    implied, effective = _implied(relations, own._replace(action=unit(own.action)), file.obs)
    order = _order(implied, unit(file.action), effective)
    action = unit(file.action[order])
    # An inverted action must not hide the timing, nor an action that alternates look inverted when it is late.
    by_offset = np.array([_agreement(implied, action[:, k : k + 2])[0] * effective for k in range(3)])
    inverted = by_offset[np.maximum(by_offset, -0.9 * by_offset).sum(1).argmax()] < -LEAST_AGREEMENT
    upright = np.where(inverted[:, None, None], -action, action)
    restored = file._replace(action=(low + (upright + 1) / 2 * (high - low)).astype(np.float32))
    offset, timed = _offset(implied[effective], upright[effective], relations, restored)
    agreement, error = _agreement(implied, action[:, 1 + offset : 3 + offset])
    clear = effective & (np.abs(agreement) > np.maximum(ERROR_BARS * error, LEAST_AGREEMENT / 2))

    ranges = {}
    for k in np.flatnonzero(effective).tolist():
        stored, bounds = file.action[order[k], 1 + offset : 3 + offset], (low[k].item(), high[k].item())
        scales = _scales(stored, *bounds)
        misses = [np.abs(unit(stored, *np.array(ends)) - implied[k].clip(-1, 1)).mean() for ends in scales]
        # A new scale must be clearly better than turning the range round, which is the simpler fault.
        handicap = np.where(np.arange(len(scales)) < 3, 1, 1.5)
        ranked = np.argsort(misses * handicap, kind="stable")
        best, precise = ranked[0], abs(_agreement(implied[k, None], stored[None])[0]) > 0.8 or not np.ptp(stored)
        if precise and misses[best] < CLOSE and misses[0] > max(CLOSE, 4 * misses[best]):
            ranges[k] = scales[best]
        elif clear[k] and agreement[k] < 0:
            ranges[k] = next(scales[i] for i in ranked if scales[i][0] > scales[i][1])
    return ActionFindings(offset, order, ranges, timed, clear)


def _agreement(implied: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[m]: the correlation of values and of their differences, averaged, and its standard error."""
    return jackknife(lambda means: _correlation(means).mean(0), _moments(_views(implied), _views(action)))


def _scales(stored: np.ndarray, low: float, high: float) -> list[tuple[float, float]]:
    """The values that a recorder may have used for an action's bounds: its own, turned round, negated, and others."""
    least, most = stored.min(), stored.max()
    usual = [(0.0, 1.0), (-1.0, 1.0), (0.0, 100.0), (0.0, 255.0)]
    others = [(first, last) for first, last in usual if first <= least and most <= last < 4 * max(most, -least)]
    if max(most, -least) > 4 * max(high, -low):
        others.append((math.degrees(low), math.degrees(high)))
    negated = (-low, -high) if low < 0 < high or most * high < 0 else (high, low)
    return [(low, high), (high, low), negated, *others, *(ends[::-1] for ends in others)]


def _implied(relations: Relations, own: Windows, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[m, 2, N]: the actions that would make the simulator move as `obs` does. [m] bool: those that move it at all."""
    terms = relations.terms[relations.of_action, 1:].reshape(-1, 2)
    products = np.unique(terms[terms[:, 1] > 0], axis=0) - 1
    x, query = _features(own.obs, products), _features(obs, products)
    mean = x.mean((1, 2), keepdims=True)
    # In units of the larger spread, the penalty silences a column that the probe barely moved but the file does.
    spread = np.sqrt(np.maximum(*(np.mean((each - mean) ** 2, axis=(1, 2), keepdims=True) for each in (x, query))))
    x, query = ((each - mean) / (spread + 1e-7) for each in (x, query))
    centre = own.action.mean((1, 2), keepdims=True)
    y = own.action[:, 1:3] - centre
    inputs, targets = np.concatenate(_views(x), axis=1), np.concatenate(_views(y), axis=1)
    weight, fits = np.ones(inputs.shape[1]), []
    for _ in range(3):  # the later fits discount impacts, which no linear model explains
        gram = (inputs * weight) @ inputs.T + RIDGE * weight.sum() * np.eye(len(inputs))
        fits.append(np.linalg.solve(gram, (inputs * weight) @ targets.T).T)
        miss = np.mean((fits[-1] @ inputs - targets) ** 2, axis=0)
        weight = 1 / (miss + 0.3 * np.median(miss) + 1e-9)
    changes, wanted = _views(x)[1], _views(y)[1]
    explained = 1 - np.sum((fits[0] @ changes - wanted) ** 2, axis=1) / (np.sum(wanted**2, axis=1) + 1e-9)
    implied = np.tensordot((fits[0] + fits[-1]) / 2, query, 1) + centre
    return implied.clip(-1.5, 1.5), explained > 0.01 + 0.75 * len(x) / x.shape[-1]


def _features(obs: np.ndarray, products: np.ndarray) -> np.ndarray:
    """[F, 2, N]: each step's mean observation; its change, and those before and after; and these `products` of them."""
    obs = obs.astype(np.float64)
    change = np.diff(obs, axis=1)
    plain = np.concatenate([(obs[:, 1:3] + obs[:, 2:4]) / 2, change[:, 1:3], change[:, :2], change[:, 2:]])
    return np.concatenate([plain, plain[products[:, 0]] * plain[products[:, 1]]])


def _views(values: np.ndarray) -> np.ndarray:
    """[c, 2, N] -> [2, c, N]: the values, and their differences from one step to the next."""
    return np.stack([values[:, 0], values[:, 1] - values[:, 0]])


def _moments(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.stack(np.broadcast_arrays(x, y, x * y, x * x, y * y))


def _correlation(means: np.ndarray) -> np.ndarray:
    x, y, xy, xx, yy = means
    return (xy - x * y) / np.sqrt(np.maximum(xx - x * x, 1e-8) * np.maximum(yy - y * y, 1e-8))


def _offset(implied: np.ndarray, action: np.ndarray, relations: Relations, file: Windows) -> tuple[int, bool]:
    """The timing at which changes of action best match the implied ones, and whether it is clearly the best.

    The relations are a second opinion: one timing beats another if both prefer it, and either does so clearly.
    """
    if not len(implied):
        return 0, False
    moments = _moments(_views(implied)[1], np.diff(action, axis=1).swapaxes(0, 1))  # at offsets -1, 0 and 1
    lead, error = jackknife(lambda means: np.mean(_correlation(means) - _correlation(means[:, 1]), axis=1), moments)
    agreement, file = _correlation(moments.mean(-1)).mean(1), file.thinned(1500)
    prefer = {}
    for offset in -1, 1:
        shifted = file._replace(action=np.roll(file.action, -offset, axis=1))
        gain, gain_error = relations.gain(file, shifted, relations.with_action)
        opinions = np.array([lead[1 + offset], gain])
        clear = np.abs(opinions) > np.maximum(ERROR_BARS * np.array([error[1 + offset], gain_error]), LEAST_LEAD)
        prefer[offset] = int(np.sign(gain)) if opinions.prod() > 0 and clear.any() else 0
    best = int(agreement.argmax()) - 1
    if best and prefer[best] > 0 and agreement.max() > LEAST_AGREEMENT:
        return best, True
    return 0, prefer[-1] < 0 and prefer[1] < 0


def _order(implied: np.ndarray, action: np.ndarray, effective: np.ndarray) -> np.ndarray:
    """The assignment of the file's columns to the environment's actions, where it beats the stated one beyond doubt."""
    stated, count = np.arange(len(action)), len(action)
    agreement = np.mean(
        [np.corrcoef(x, y)[:count, count:] for x, y in zip(_views(implied), _views(action[:, 1:3]), strict=True)],
        axis=0,
    )
    agreement = np.nan_to_num(agreement) * effective[:, None]
    agreement[stated, stated] = np.abs(agreement.diagonal()) + 0.2
    order = linear_sum_assignment(agreement, maximize=True)[1]
    moved = (order != stated) & effective
    return order if moved.any() and agreement[stated, order][moved].mean() > 0.35 else stated
