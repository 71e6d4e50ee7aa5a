"""The description of an environment that travels with experiments, checkpoints and policies."""

import re
from dataclasses import dataclass, field
from typing import Any

from copt.errors import InputError

CONTROL_PREFIX = "dm_control/"
MAX_ACTION_REPEAT = 1000


@dataclass(frozen=True)
class EnvSpec:
    """`EnvSpec(**asdict(spec))` survives a round trip through JSON."""

    id: str
    """`dm_control/DOMAIN-TASK`, a Gymnasium id, or `package.module:factory`."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    action_repeat: int = 1
    obs_keys: tuple[str, ...] | None = None
    """Which parts of a Dict observation to use, in order. By default all, in the environment's order."""
    max_episode_steps: int | None = None
    """Counts a repeated action once. By default the environment's own limit."""

    def __post_init__(self) -> None:
        if self.obs_keys is not None:
            object.__setattr__(self, "obs_keys", tuple(self.obs_keys))
        if not 1 <= self.action_repeat <= MAX_ACTION_REPEAT:
            raise InputError(f"action_repeat must be from 1 to {MAX_ACTION_REPEAT}, not {self.action_repeat}.")
        if self.max_episode_steps is not None and self.max_episode_steps < 1:
            raise InputError(f"max_episode_steps must be at least 1, not {self.max_episode_steps}.")

    @property
    def task(self) -> str:
        """The id without its namespace or module: what `{task}` stands for in a path."""
        return re.split("[/:]", self.id)[-1]

    @property
    def imports_code(self) -> bool:
        """Whether building this environment imports a module that the id names."""
        return ":" in self.id
