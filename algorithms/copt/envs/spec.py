"""The description of an environment that travels with experiments, checkpoints and policies."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

from copt.errors import InputError
from copt.redaction import masked, remember

CONTROL_PREFIX, METAWORLD_PREFIX = "dm_control/", "metaworld/"
MAX_ACTION_REPEAT = 1000
PIXELS = "pixels"
"""The name of the part that holds a dm_control task's camera frame."""


@dataclass(frozen=True)
class EnvSpec:
    """`EnvSpec(**asdict(spec))` survives a round trip through JSON."""

    id: str
    """`dm_control/DOMAIN-TASK`, `metaworld/TASK`, a Gymnasium id, or `package.module:factory`."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    action_repeat: int = 1
    obs_keys: tuple[str, ...] | None = None
    """Which parts of a Dict observation to use, in order. By default all, in the environment's order."""
    max_episode_steps: int | None = None
    """Counts a repeated action once. By default the environment's own limit."""
    success: str | None = None
    """The `info` key that reports success. By default `success` or `is_success`, if present."""
    action_bounds: tuple[Any, Any] | None = None
    """(low, high), each a number or one number for each action. They narrow the environment's own bounds."""
    pixels: bool = False
    """Observe a dm_control task through its camera alone, as the one part `pixels`."""
    policy_keys: tuple[str, ...] | None = None
    """The parts of a Dict observation that the policy may read. Training may use the rest. By default all."""

    def __post_init__(self) -> None:
        remember(self.kwargs)
        if self.action_bounds is not None:
            object.__setattr__(self, "action_bounds", _checked_bounds(self.action_bounds))
        if self.obs_keys is not None:
            object.__setattr__(self, "obs_keys", tuple(self.obs_keys))
        if self.policy_keys is not None:
            keys = self.policy_keys
            object.__setattr__(self, "policy_keys", (keys,) if isinstance(keys, str) else tuple(keys))
            if not self.policy_keys:
                raise InputError("policy_keys is empty. Name the parts that the policy may read, or leave it out.")
        if self.pixels and not self.id.startswith(CONTROL_PREFIX):
            raise InputError(
                f"pixels is for dm_control tasks, and {self.id} is not one. Have the environment return its frames as "
                "a uint8 part of the observation, for example with gymnasium.wrappers.AddRenderObservation."
            )
        if self.pixels and self.obs_keys and PIXELS not in self.obs_keys:
            raise InputError(f"pixels is set, but obs_keys leaves the part {PIXELS!r} out. Add it, or unset pixels.")
        if not 1 <= self.action_repeat <= MAX_ACTION_REPEAT:
            raise InputError(f"action_repeat must be from 1 to {MAX_ACTION_REPEAT}, not {self.action_repeat}.")
        if self.max_episode_steps is not None and self.max_episode_steps < 1:
            raise InputError(f"max_episode_steps must be at least 1, not {self.max_episode_steps}.")

    def public(self) -> dict[str, Any]:
        """The fields as they may be stored or shared, with `***` in place of each secret in `kwargs`."""
        return masked(asdict(self))

    @property
    def task(self) -> str:
        """The id without its namespace or module: what `{task}` stands for in a path."""
        return re.split("[/:]", self.id)[-1]

    @property
    def renders(self) -> bool:
        """Whether this is a dm_control task whose observation holds the frame of its camera."""
        named = (*(self.obs_keys or ()), *(self.policy_keys or ()))
        return self.id.startswith(CONTROL_PREFIX) and (self.pixels or PIXELS in named)

    @property
    def imports_code(self) -> bool:
        """Whether building this environment imports a module that the id names."""
        return ":" in self.id


def _checked_bounds(bounds: Any) -> tuple[Any, Any]:
    try:
        low, high = (tuple(map(float, side)) if hasattr(side, "__iter__") else float(side) for side in bounds)
    except (TypeError, ValueError):
        raise InputError(
            f"action_bounds must be [low, high], each a number or a list of numbers, not {bounds!r:.80}."
        ) from None
    return low, high
