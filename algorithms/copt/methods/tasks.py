"""Telling a gait from a goal task by its demonstrations, and the defaults that suit a goal task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from copt.core.actions import tracked_columns
from copt.core.architecture import Architecture
from copt.core.batch import Rows
from copt.core.features import episodes_of
from copt.core.method import Method, hyperparameters_of
from copt.core.vision import Waves
from copt.methods import chosen
from copt.spaces import Spaces

PROGRESS = 0.18
"""The least `progress` of a goal task. Gaits measure under 0.1, and manipulation from 0.4 up."""
COMPARED_FILMS = 20
FRAME_BYTES = 2 << 30
"""By default a run's replay keeps no more images than fit in this."""
FIRST_STEPS = 2000
"""Recordings are first completed after so many steps."""


@dataclass(frozen=True)
class TaskTraits:
    """What the defaults depend on. Measure it once with `TaskTraits.of`."""

    goal_reason: str | None
    """Why this is taken for a goal task; None for a gait."""
    continuous: bool
    episodes: int
    steps: int
    target_positions: bool
    """Whether the actions are positions for some of the observed coordinates to move to."""
    pixels: int = 0
    has_actions: bool = True
    has_every_part: bool = True

    @classmethod
    def of(
        cls,
        demos: Rows,
        spaces: Spaces,
        reports_success: bool,
        *,
        frames: np.ndarray | None = None,
        missing: Sequence[str] = (),
    ) -> "TaskTraits":
        """Only whether the environment reports success is used, never what it reports.

        `frames` holds the images of each observation, whose outlines are looked at if nothing else varies.
        """
        episodes, reason = episodes_of(demos), None
        if frames is not None and not np.ptp(demos.obs, axis=0).any():
            films = np.split(frames, np.cumsum([len(episode) for episode in episodes[:-1]]))
            episodes = [_outlines(film, spaces) for film in films[:COMPARED_FILMS]]
        if reports_success:
            reason = "the environment reports success"
        elif progress(episodes) > PROGRESS:
            reason = "the demonstrations end far from where they are halfway"
        continuous, has_actions = not spaces.discrete, demos.action.size > 0
        tracks = continuous and has_actions and max(tracked_columns(demos, spaces)) >= 0
        counts = int(demos.last[:-1].sum()) + 1, len(demos.obs)
        return cls(reason if continuous else None, continuous, *counts, tracks, spaces.pixels, has_actions, not missing)


def progress(episodes: list[np.ndarray]) -> float:
    """How far observations move between an episode's middle and its end, as a share of their range in it.

    It is the median over episodes and then the upper quartile over columns, so that one clock or distance travelled
    does not make a gait look like a goal task.
    """

    def shift(obs: np.ndarray) -> np.ndarray:
        middle, end = obs[int(0.3 * len(obs)) : int(0.6 * len(obs)) + 1], obs[int(0.85 * len(obs)) :]
        return abs(end.mean(0) - middle.mean(0)) / (np.ptp(obs, axis=0) + 1e-30)

    shifts = np.median([shift(obs) for obs in episodes], 0)
    return float(np.quantile(shifts[shifts > 0], 0.75, method="lower")) if shifts.any() else 0.0


def _outlines(film: np.ndarray, spaces: Spaces) -> np.ndarray:
    """The lowest frequencies of about a hundred of an episode's images. Single pixels would flicker."""
    some = torch.tensor(film[:: max(1, len(film) // 100)], dtype=torch.float32)
    views = zip(spaces.images, some.split([image.width for image in spaces.images], 1), strict=True)
    return torch.cat(
        [Waves(*of.image_shape[:2], 3)(x.view(-1, *of.image_shape)).flatten(1) for of, x in views], 1
    ).numpy()


def for_task(method: Method, traits: TaskTraits, start: Architecture | None = None) -> Method:
    """`method` with `task` decided, and with the defaults for it wherever nobody has chosen a value.

    `start` is the architecture of a saved policy that the run starts from, and takes precedence over those defaults.
    """
    task = method.task if method.task != "auto" else "goal" if traits.goal_reason else "gait"
    defaults = _goal_defaults(method, traits) if task == "goal" else {}
    defaults |= _camera_defaults(method, traits, task) if traits.pixels else {}
    defaults |= {} if traits.has_actions and traits.has_every_part else _completion_defaults(method, traits)
    if start:
        defaults |= hyperparameters_of(start)
    fixed = chosen(method)
    changes = {key: value for key, value in defaults.items() if key not in fixed and hasattr(method, key)}
    return replace(method, **changes, task=task, given=frozenset(method.settings()))


def decision(method: Method, traits: TaskTraits) -> list[str]:
    """What to tell the user about a method that `for_task` has returned. A gait needs no remark."""
    if method.task != "goal":
        return []
    reason = f", because {traits.goal_reason}" if traits.goal_reason else ""
    actions = f"{method.chunk} {'relative ' * method.relative_actions}action{'s' * (method.chunk > 1)}"
    seen = f"the last {method.history} observations" if method.history > 1 else "one observation"
    return [
        f"This is treated as a goal task{reason}: the policy predicts {actions} from {seen}, and gamma is "
        f"{method.gamma:g}. For a motion that goes on, set hyperparameters.task=gait."
    ]


def _camera_defaults(method: Method, traits: TaskTraits, task: str) -> dict[str, Any]:
    defaults: dict[str, Any] = {"replay_size": min(method.replay_size, max(1000, FRAME_BYTES // traits.pixels))}
    if task == "goal":  # a scene is rich and changes slowly, and the policy stays near its clone
        defaults["camera_frames"] = 1 if traits.target_positions else 2
        defaults["camera_pretrain_steps"] = int(np.clip(round(0.6 * traits.steps, -2), 1500, 20_000))
    return defaults


def _completion_defaults(method: Method, traits: TaskTraits) -> dict[str, Any]:
    steps = max(FIRST_STEPS, method.learning_starts)
    defaults: dict[str, Any] = {"learning_starts": steps, "random_steps": steps}
    return defaults | ({} if traits.has_every_part else {"density_weight": 0.0})  # q would read what was inferred


def _goal_defaults(method: Method, traits: TaskTraits) -> dict[str, Any]:
    length = traits.steps / traits.episodes
    chunk = 8 if length > 110 else 4 if length > 40 else 2 if length > 15 else 1
    plenty = traits.steps > 10_000
    cloning_steps = int(np.clip(round(traits.steps * (0.4 if plenty else 0.3), -2), 1500, 20_000))
    defaults: dict[str, Any] = {
        # The clone
        "derived_inputs": True,
        "scale_floor": 0.01,
        "pretrain_policy": 1.0,
        "pretrain_steps": cloning_steps,
        "pretrain_rate": 3e-3,
        "pretrain_likelihood": 1.0,
        "pretrain_early_bias": 0.0,
        "pretrain_absolute": traits.steps > 3000,
        "pretrain_weight_decay": 0.0 if plenty else round(1500 / cloning_steps, 3),
        "policy_depth": 3 if plenty else 2,
        "pretrain_noise": round(0.15 * min(1, max(0.2, 25 / traits.episodes)), 3),
        "policy_width": 256 if plenty else 0,
        # The critic has to see the goal from the start of an episode.
        "gamma": round(1 - 1 / float(np.clip(length, 20, 500)), 4),
        "n_step": max(8, 2 * chunk),
        "cut_share": 0.0,
        "early_bias": 0.0,
        "expert_share": 0.25,
        "pessimism": 0.5,
        "critic_rate": 1e-3,
        "updates_per_step": method.updates_per_step / 4,
        # The actor stays near the clone.
        "anchor_weight": 0.4,
        "anchor_updates": 5000.0,
        "bc_weight": 0.6,
        "saturation_weight": 0.0,
        "actor_rate": 3e-4,
        "average_rate": 0.001,
        # CoPT-AIL's reward
        "ending_share": 0.1,
        "density_weight": 0.01,
        "distance_weight": 0.0,
    }
    if plenty and (method.pretrain_policy or "pretrain_policy" not in chosen(method)):
        # Such a clone is more precise than the critic, and a squared error on expert rows would blur its modes.
        defaults |= {"anchor_weight": 8.0, "actor_rate": 5e-5, "bc_weight": 0.0}
    if hasattr(method, "ending_share"):  # that reward is small
        defaults |= {"alpha": 0.01}
    if method.labels_rewards:
        defaults |= {"hold_ends": True, "reward_batch": method.batch_size // 2}
    if method.labels_rewards or not method.steps():  # a goal and a failure may both terminate, and must stay apart
        defaults |= {"absorbing": False}
    if traits.continuous:
        defaults |= {"chunk": chunk, "relative_actions": traits.target_positions}
        defaults |= {"history": 1 + traits.target_positions}  # such a robot's observation seldom has velocities
        if method.policy_head == "truncated" and "policy_head" not in chosen(method):
            defaults |= {"policy_head": "noisy", "action_noise": 0.1}
            defaults |= {"policy_modes": 4, "action_noise": 0.05} if plenty else {}
    return defaults
