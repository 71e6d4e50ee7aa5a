"""Reading what earlier releases stored. Each function turns an older form into today's, and changes no file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from copt.core.batch import Rows
    from copt.core.scaling import Scaling

AS_BEFORE: dict[str, Any] = {
    "early_bias": 0.0,
    "history": 1,
    "chunk": 1,
    "relative_actions": False,
    "task": "gait",
    "derived_inputs": False,
    "action_noise": 1.0,
    "policy_depth": 2,
    "policy_modes": 1,
    "pretrain_absolute": False,
    "anchor_updates": 0.0,
    "pretrain_weight_decay": 0.0,
    "pretrain_decay": False,
    "pretrain_noise": 0.0,
    "hold_ends": False,
    "task_weight": 0.0,
    "anchor_weight": 0.0,
    "pretrain_likelihood": 1.0,
    "pretrain_early_bias": 0.0,
}
"""For each hyperparameter that some stored runs lack, the value at which training goes on as it did without it."""


def hyperparameters(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's stored hyperparameters, with those that are newer than it set so that they change nothing."""
    before = AS_BEFORE | ({"distance_weight": 0.0} if "density_weight" in stored else {})  # only CoptAil has these
    return stored | {key: value for key, value in before.items() if key not in stored}


def network_from_version_1(description: dict[str, Any], weights: dict[str, Any]) -> tuple[dict, dict]:
    """A policy or a reward. Its scaling has moved into the encoder, and a reward's method implied its architecture."""
    moved = {"scaling.mean": "scaling.encoder.mean", "scaling.spread": "scaling.encoder.spread"}
    return {"architecture": None} | description, {moved.get(key, key): value for key, value in weights.items()}


def pack_without_parts(obs: Any, keys: Sequence[str] | None, obs_dim: int) -> Any:
    """A Dict observation as rows, for a version 1 policy, which knows only the order of the keys.

    That is enough where each is an array of floats. Anything else is returned as it is, and is then refused.
    """
    if not (keys and isinstance(obs, Mapping) and all(key in obs for key in keys)):
        return obs
    values = [np.asarray(obs[key]) for key in keys]
    if any(value.dtype.kind != "f" for value in values):
        return obs
    if sum(value.size for value in values) == obs_dim:
        return np.concatenate(values, None)
    batches = all(value.ndim and len(value) == len(values[0]) for value in values)
    return np.concatenate([value.reshape(len(value), -1) for value in values], 1) if batches else obs


def replay_from_version_1(state: dict[str, np.ndarray], scaling: "Scaling") -> Iterator[tuple[int, "Rows"]]:
    """(ring, rows) that fill a replay as a version 1 agent's was. It held scaled transitions, and not their `scaling`.

    The absorbing state's loops came after each round's rows. The rows are handed out in pieces that end there, so
    that the replay puts the loops back in the same places.
    """
    from copt.core.batch import Rows

    architecture, actions = scaling.architecture, scaling.actions
    features, spaces = architecture.features, architecture.spaces
    mean, spread, low, high = (
        buffer.cpu().numpy() for buffer in (scaling.encoder.mean, scaling.encoder.spread, actions.low, actions.high)
    )

    def raw(scaled: np.ndarray) -> np.ndarray:
        z = scaled[:, : spaces.obs_dim].astype(np.float64)
        return ((np.sign(z) * np.expm1(abs(z)) if architecture.compress else z) * spread + mean).astype(np.float32)

    for (ring, run), written in np.ndenumerate(state["replay.written"]):
        table = np.roll(state[f"replay.{ring}.{run}"], -written, 0)  # the oldest row first, if the ring has wrapped
        obs, unit, next_obs, numbers = np.split(table, np.cumsum([features, spaces.action_dim, features]), 1)
        reward, discount, _, ahead = numbers.T
        loops = architecture.absorbing & (obs[:, -1] > 0)
        terminated = next_obs[:, -1] > 0 if architecture.absorbing else discount == 0
        action = unit.argmax(1) if spaces.discrete else low + (high - low) * (unit.astype(np.float64) + 1) / 2
        rows = Rows(raw(obs), action, raw(next_obs), reward, terminated, ahead == 0, np.full(len(table), run))
        for piece in np.split(np.arange(len(table)), np.flatnonzero(loops[:-1] & ~loops[1:]) + 1):
            yield ring, rows.take(piece[~loops[piece]])
