"""Finds the order, timing, direction and scale under which a file's actions are those that its observations imply."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from copt.demos.probing.inverse import Implied, correlation, imply_actions, moments, views
from copt.demos.probing.relations import Relations
from copt.demos.probing.windows import Windows, jackknife

ERROR_BARS = 2.5
LEAST_AGREEMENT = 0.15
"""The correlation that counts as agreeing at all."""
LEAST_LEAD = 0.05, 0.2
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
    """`own` are the simulator's steps. `low` and `high` are the bounds of the actions, which `file` may exceed."""
    low, high = low[:, None, None], high[:, None, None]
    implied = imply_actions(relations, own._replace(action=_unit(own.action, low, high)), file.obs)
    order = _order(implied, _unit(file.action, low, high))
    action = _unit(file.action[order], low, high)
    # An inverted action must not hide the timing, nor an action that alternates look inverted when it is late.
    by_offset = np.array([_agreement(implied, action[:, k : k + 2])[0] for k in range(3)])
    inverted = by_offset[np.maximum(by_offset, -0.9 * by_offset).sum(1).argmax()] < -LEAST_AGREEMENT
    upright = np.where(inverted[:, None, None], -action, action)
    restored = file._replace(action=(low + (upright + 1) / 2 * (high - low)).astype(np.float32))
    offset, timed = _offset(implied, upright, relations, restored)

    stored = file.action[order, 1 + offset : 3 + offset]
    # Differences decide where they can: in the values, the model has partly learned the recorded actions by heart.
    agreement, clear = np.zeros(len(order)), np.zeros(len(order), bool)
    for view in slice(1, 2), slice(None):
        found, error = _agreement(implied, _unit(stored, low, high), view)
        agreement = np.where(clear, agreement, found)
        clear |= np.abs(found) > LEAST_AGREEMENT + ERROR_BARS * error
    precise, ranges = np.abs(_agreement(implied, stored.astype(float))[0]) > 0.8, {}
    for k in np.flatnonzero(implied.effective).tolist():
        scales, wanted = _scales(stored[k], low[k].item(), high[k].item()), implied.action[k].clip(-1, 1)
        misses = [np.abs(_unit(stored[k], *ends) - wanted).mean() for ends in scales]
        # A new scale must be clearly better than turning the range round, which is the simpler fault.
        ranked = np.argsort(misses * np.where(np.arange(len(scales)) < 3, 1, 1.5), kind="stable")
        if not np.ptp(stored[k]):  # with nothing to correlate, only the side of the range can tell
            clear[k] = abs(misses[0] - misses[1]) > 0.7
            agreement[k], ranked = misses[1] - misses[0], ranked[ranked < 3]
        if precise[k] and misses[ranked[0]] < CLOSE and misses[0] > max(CLOSE, 4 * misses[ranked[0]]):
            ranges[k], clear[k] = scales[ranked[0]], True
        elif clear[k] and agreement[k] < 0:
            ranges[k] = next(scales[i] for i in ranked if scales[i][0] > scales[i][1])
    return ActionFindings(offset, order, ranges, timed, clear)


def _unit(action: np.ndarray, first: np.ndarray | float, last: np.ndarray | float) -> np.ndarray:
    """From `first`..`last` to -1..1, clipped."""
    return np.clip(2 * (action.astype(float) - first) / (last - first) - 1, -1, 1)


def _agreement(implied: Implied, action: np.ndarray, view: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
    """[m]: the correlation of values and of their differences, averaged over `view`, and its standard error."""
    terms = moments(views(implied.action), views(action), implied.trust[:, None])
    return jackknife(lambda means: correlation(means)[view].mean(0) * implied.effective, terms)


def _scales(stored: np.ndarray, low: float, high: float) -> list[tuple[float, float]]:
    """The values that a recorder may have used for an action's bounds: its own, turned round, negated, and others."""
    least, most = stored.min(), stored.max()
    usual = [(0.0, 1.0), (-1.0, 1.0), (0.0, 100.0), (0.0, 255.0)]
    others = [(first, last) for first, last in usual if first <= least and most <= last < 4 * max(most, -least)]
    if max(most, -least) > 4 * max(high, -low):
        others.append((math.degrees(low), math.degrees(high)))
    negated = (-low, -high) if low < 0 < high or most * high < 0 else (high, low)
    return [(low, high), (high, low), negated, *others, *(ends[::-1] for ends in others)]


def _offset(implied: Implied, action: np.ndarray, relations: Relations, file: Windows) -> tuple[int, bool]:
    """The timing at which changes of action best match the implied ones, and whether it is clearly the best.

    The relations are a second opinion: one timing beats another if either clearly prefers it and neither objects.
    Actions are seldom stored early, and a sluggish robot makes them look so, so that finding needs both opinions.
    """
    if not implied.effective.any():
        return 0, False
    changes = np.diff(action[implied.effective], axis=1).swapaxes(0, 1)  # at offsets -1, 0 and 1
    terms = moments(views(implied.action[implied.effective])[1], changes, implied.trust[1])

    def pooled(means: np.ndarray) -> np.ndarray:
        """Fisher's z, averaged over the columns, so that those that are implied best count most."""
        return np.arctanh(0.95 * correlation(means)).mean(1)

    lead, error = jackknife(lambda means: pooled(means) - pooled(means)[1], terms)
    agreement, file = pooled(terms.mean(-1)), file.thinned(1500)
    votes = {}
    for offset in -1, 1:
        shifted = file._replace(action=np.roll(file.action, -offset, axis=1))
        gain, gain_error = relations.gain(file, shifted, np.asarray(relations.with_action))
        opinions, errors = np.array([lead[1 + offset], gain]), np.array([error[1 + offset], gain_error])
        clear = np.abs(opinions) > np.maximum(ERROR_BARS * errors, LEAST_LEAD)
        votes[offset] = np.sign(opinions) @ clear
    best = int(agreement.argmax()) - 1
    if best and votes[best] >= (1 if best > 0 else 2) and agreement.max() > LEAST_AGREEMENT:
        return best, True
    return 0, bool(max(votes.values()) < 0)


def _order(implied: Implied, action: np.ndarray) -> np.ndarray:
    """The assignment of the file's columns to the environment's actions, where it beats the stated one beyond doubt."""
    stated, ours, theirs = np.arange(len(action)), views(implied.action), views(action[:, 1:3])
    rows = [correlation(moments(ours[:, [k]], theirs, implied.trust[:, None]).mean(-1)).mean(0) for k in stated]
    agreement = np.array(rows) * implied.effective[:, None]
    agreement[stated, stated] = np.abs(agreement.diagonal()) + 0.2
    order = linear_sum_assignment(agreement, maximize=True)[1]
    moved = (order != stated) & implied.effective
    return order if moved.any() and agreement[stated, order][moved].mean() > 0.35 else stated
