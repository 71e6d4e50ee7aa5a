"""The actions that a file's observations imply, by an inverse model that is fitted on the simulator's own steps.

The model never sees the file's actions. There the next action follows from the next observation, so a fit on the
file would take any good controller for a late one.
"""

from typing import NamedTuple

import numpy as np

from copt.demos.probing.relations import Relations
from copt.demos.probing.windows import Windows

RIDGE, FITS = 1e-4, 4


class Implied(NamedTuple):
    """The model's answer for N windows. Actions are in half ranges, from -1 to 1."""

    action: np.ndarray
    """[m, 2, N], for the two middle steps."""
    trust: np.ndarray
    """[2, N]: weights for the two `views`, low where the model extrapolates."""
    effective: np.ndarray
    """[m] bool: the actions that show in the simulator's observations at all."""


def imply_actions(relations: Relations, own: Windows, obs: np.ndarray) -> Implied:
    """Ridge regression on the observations around a step, and on the products that `relations` found useful."""
    terms = relations.terms[relations.of_action, 1:].reshape(-1, 2)
    products = np.unique(terms[terms[:, 1] > 0], axis=0) - 1
    x, query = _features(own.obs, products), _features(obs, products)
    mean = x.mean((1, 2), keepdims=True)
    # In units of the larger spread, the penalty silences a column that the probe barely moved but the file does.
    spread = np.sqrt(np.maximum(*(np.mean((each - mean) ** 2, axis=(1, 2), keepdims=True) for each in (x, query))))
    x, query = ((each - mean) / (spread + 1e-7) for each in (x, query))
    centre = own.action.mean((1, 2), keepdims=True)
    y = own.action[:, 1:3] - centre
    inputs, targets = np.concatenate(views(x), axis=1), np.concatenate(views(y), axis=1)
    weight = np.ones(inputs.shape[1])
    for _ in range(FITS):  # the later fits discount impacts, which the model cannot explain and which outweigh the rest
        inverse = np.linalg.inv((inputs * weight) @ inputs.T + RIDGE * weight.sum() * np.eye(len(inputs)))
        fit = (targets * weight) @ inputs.T @ inverse
        miss, leverage = np.mean((fit @ inputs - targets) ** 2, axis=0), np.sum(inverse @ inputs * inputs, axis=0)
        usual = np.median(leverage) + 1e-12
        weight = 1 / (miss + np.median(miss) + 1e-9) / np.maximum(leverage / (2 * usual), 1) ** 2

    def trust(features: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.sum(inverse @ views(features) * views(features), axis=1) / usual)

    own_agreement = correlation(moments(fit @ views(x)[1], views(y)[1], trust(x)[1]).mean(-1))
    by_chance = 0.01 + 0.75 * len(x) / x.shape[-1]
    action = np.clip(np.tensordot(fit, query, 1) + centre, -1.5, 1.5)
    return Implied(action, trust(query), own_agreement > np.sqrt(by_chance))


def views(values: np.ndarray) -> np.ndarray:
    """[c, 2, N] -> [2, c, N]: the values, and their differences from one step to the next."""
    return np.stack([values[:, 0], values[:, 1] - values[:, 0]])


def moments(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """[6, ..., N]: the terms whose means give a weighted `correlation`."""
    return np.stack(np.broadcast_arrays(1.0, x, y, x * y, x * x, y * y)) * weight


def correlation(means: np.ndarray) -> np.ndarray:
    """From the means of `moments`. 0 where either side is constant."""
    x, y, xy, xx, yy = means[1:] / means[0]
    return (xy - x * y) / np.sqrt(np.maximum(xx - x * x, 1e-8) * np.maximum(yy - y * y, 1e-8))


def _features(obs: np.ndarray, products: np.ndarray) -> np.ndarray:
    """[F, 2, N]: each step's mean observation; its change, and those before and after; and `products` of these."""
    obs = obs.astype(np.float64)
    change = np.diff(obs, axis=1)
    plain = np.concatenate([(obs[:, 1:3] + obs[:, 2:4]) / 2, change[:, 1:3], change[:, :2], change[:, 2:]])
    return np.concatenate([plain, plain[products[:, 0]] * plain[products[:, 1]]])
