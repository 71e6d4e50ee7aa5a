"""What a learner needs to know about an environment's observations and actions."""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Part:
    """One array of an observation. A plain `Box` is a single part with an empty path."""

    path: tuple[str | int, ...] = ()
    """The `Dict` keys and `Tuple` positions that lead to it."""
    shape: tuple[int, ...]
    dtype: str = "float32"
    choices: tuple[int, ...] = ()
    """For a `Discrete` or `MultiDiscrete` part, how many values each entry takes. Such entries are packed one-hot."""
    starts: tuple[int, ...] = ()
    """The lowest value of each of those entries."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Part":
        return cls(**{key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()})

    @property
    def name(self) -> str:
        """The path as users write it, such as `arm/joints`."""
        return "/".join(map(str, self.path))

    @property
    def width(self) -> int:
        """The columns that it takes in a packed row."""
        return sum(self.choices) or prod(self.shape)


@dataclass(frozen=True, kw_only=True)
class Spaces:
    """Observations in named parts, and actions that are either a box (`low`, `high`) or one of `choices` integers."""

    obs_dim: int
    parts: tuple[Part, ...] = ()
    """In the order in which they are packed into a row of `obs_dim` columns. Empty where the names are not known."""
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    choices: int = 0
    terminates: bool = True
    """False only where every episode is known to end at its time limit."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Spaces":
        parts = tuple(map(Part.from_dict, fields.get("parts", ())))
        return replace(cls(**fields), parts=parts, low=tuple(fields["low"]), high=tuple(fields["high"]))

    @property
    def columns(self) -> dict[str, slice]:
        """Where each part lies in a packed row, by name."""
        ends = accumulate(part.width for part in self.parts)
        return {part.name: slice(end - part.width, end) for part, end in zip(self.parts, ends, strict=True)}

    @property
    def discrete(self) -> bool:
        return self.choices > 0

    @property
    def action_dim(self) -> int:
        """Width of an action inside the networks, where a discrete action is one-hot."""
        return self.choices or len(self.low)
