"""What a learner needs to know about an environment's observations and actions."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Spaces:
    """Flat observations, and actions that are either a box (`low`, `high`) or one of `choices` integers."""

    obs_dim: int
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    choices: int = 0
    terminates: bool = True
    """False only where every episode is known to end at its time limit."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Spaces":
        return replace(cls(**fields), low=tuple(fields["low"]), high=tuple(fields["high"]))

    @property
    def discrete(self) -> bool:
        return self.choices > 0

    @property
    def action_dim(self) -> int:
        """Width of an action inside the networks, where a discrete action is one-hot."""
        return self.choices or len(self.low)
