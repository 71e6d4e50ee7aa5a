"""What a learner needs to know about an environment's observations and actions."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from copt.errors import InputError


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
        """The inverse of `asdict`, also after a round trip through JSON."""
        return cls(**_with_tuples(fields))

    @property
    def name(self) -> str:
        """The path as users write it, such as `arm/joints`."""
        return "/".join(map(str, self.path))

    @property
    def width(self) -> int:
        """The columns that it takes in a packed row."""
        return sum(self.choices) or prod(self.shape)

    @property
    def _title(self) -> str:
        return f"The observation's {self.name!r}" if self.path else "The observation"

    def find(self, obs: Any) -> Any:
        """This part of `obs`, which is nested as the environment nests it, or is one mapping from full names."""
        if len(self.path) > 1 and isinstance(obs, Mapping) and self.name in obs:
            return obs[self.name]
        for key in self.path:
            if isinstance(obs, Mapping) and (key in obs or str(key) in obs):
                obs = obs[key if key in obs else str(key)]
            elif isinstance(key, int) and isinstance(obs, tuple | list) and key < len(obs):
                obs = obs[key]
            else:
                found = f"the keys {list(obs)}" if isinstance(obs, Mapping) else f"a {type(obs).__name__}"
                raise InputError(
                    f"The observation has no part {self.name!r}: where {key!r} should be, there is only {found}. "
                    "Pass the whole observation, as the environment returned it."
                )
        return obs

    def pack(self, value: Any) -> np.ndarray:
        """One value as [width], or a batch of them as [N, width]."""
        value = _numbers(value, self._title)
        batch = () if value.shape == self.shape else value.shape[:1]
        if value.shape != (*batch, *self.shape):
            raise InputError(
                f"{self._title} has shape {value.shape}, but should have shape {self.shape}, or one more axis in front "
                "for a batch."
            )
        flat = value.reshape(*batch, prod(self.shape))
        if not self.choices:
            return flat
        entry, level = self.one_hot()
        hot = flat[..., entry] == level
        if hot.sum() != flat.size:
            allowed = ", ".join(f"{low} to {low + n - 1}" for low, n in zip(self.starts, self.choices, strict=True))
            raise InputError(f"{self._title} is {value}, but takes only the whole numbers {allowed}.")
        return hot

    def one_hot(self) -> tuple[np.ndarray, np.ndarray]:
        """For each packed column of a discrete part, the entry that it stands for and the value at which it is 1."""
        levels = [np.arange(low, low + n) for low, n in zip(self.starts, self.choices, strict=True)]
        return np.repeat(np.arange(len(self.choices)), self.choices), np.concatenate(levels)


@dataclass(frozen=True, kw_only=True)
class Spaces:
    """Observations in named parts, and actions that are a box (`low`, `high`), one of `choices`, or `branches`."""

    obs_dim: int
    parts: tuple[Part, ...] = ()
    """In the order in which they are packed into a row of `obs_dim` columns. Empty where the names are not known."""
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    choices: int = 0
    branches: tuple[int, ...] = ()
    """For `MultiDiscrete` actions, how many values each entry takes. They count from 0."""
    terminates: bool = True
    """False only where every episode is known to end at its time limit."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Spaces":
        """The inverse of `asdict`, also after a round trip through JSON."""
        spaces = cls(**_with_tuples(fields))
        return replace(spaces, parts=tuple(map(Part.from_dict, fields.get("parts", ()))))

    @property
    def columns(self) -> dict[str, slice]:
        """Where each part lies in a packed row, by name."""
        ends = accumulate(part.width for part in self.parts)
        return {part.name: slice(end - part.width, end) for part, end in zip(self.parts, ends, strict=True)}

    def describe_parts(self) -> list[dict[str, Any]]:
        """Each part with its name and its first and one-past-last column, for programs that pack rows themselves."""
        spans = zip(self.parts, accumulate(part.width for part in self.parts), strict=True)
        return [{"name": part.name, **asdict(part), "columns": [end - part.width, end]} for part, end in spans]

    @property
    def discrete(self) -> bool:
        """Whether actions are integers: one for `choices`, or a vector for `branches`."""
        return self.choices > 0 or bool(self.branches)

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of one action in the environment's units."""
        return () if self.choices else (len(self.branches or self.low),)

    @property
    def action_dim(self) -> int:
        """Width of an action inside the networks, where a discrete action is one-hot."""
        return self.choices or sum(self.branches) or len(self.low)

    def pack(self, obs: Any) -> np.ndarray:
        """One observation as a new float32 row [obs_dim], or a batch as rows [N, obs_dim].

        `obs` is what the environment returned, in any key order and with any other keys; a batch of that, with one
        more axis in each part or as a list of dicts; or rows that are already packed.
        """
        if isinstance(obs, list | tuple) and obs and isinstance(obs[0], Mapping) and self._top is str:
            return np.stack([self.pack(one) for one in obs])
        if self._top and (isinstance(obs, Mapping) or (self._top is int and self._is_tuple(obs))):
            packed = [part.pack(part.find(obs)) for part in self.parts]
            if len({columns.shape[:-1] for columns in packed}) > 1:
                sizes = {part.name: columns.shape[:-1] for part, columns in zip(self.parts, packed, strict=True)}
                raise InputError(f"The observation's parts must all be single or be batches of one size, not {sizes}.")
            return np.concatenate(packed, -1, dtype=np.float32)
        if isinstance(obs, Mapping):
            raise InputError(
                f"The observation is a dict with the keys {list(obs)}, but an array of {self.obs_dim} values is needed."
            )
        rows = _numbers(obs, "The observation")
        packed_already = rows.ndim in (1, 2) and rows.shape[-1] == self.obs_dim
        if self.parts and not self._top:
            [part] = self.parts
            native = rows.dtype.kind != "f" if part.choices else rows.shape == part.shape
            if native or not packed_already:
                return part.pack(rows).astype(np.float32)
        if not packed_already:
            named = f"the parts {', '.join(self.columns)}, or " if self._top else ""
            raise InputError(
                f"The observation has shape {rows.shape}. Pass {named}a row of {self.obs_dim} values or a batch of "
                f"shape (N, {self.obs_dim})."
            )
        return rows.astype(np.float32)

    def require_finite(self, rows: np.ndarray) -> None:
        """Refuse packed rows that hold a NaN or an infinity, and say where the first one is."""
        if np.isfinite(rows).all():
            return
        *row, column = first = np.argwhere(~np.isfinite(rows))[0]
        place = f"entry {column}"
        for name, span in self.columns.items():
            if name and span.start <= column < span.stop:
                place = f"entry {column - span.start} of {name!r}"
        raise InputError(
            f"The observation holds {rows[tuple(first)]} at {place}{f' in row {row[0]}' if row else ''}. "
            "Check the sensor or the simulator that produced it."
        )

    @property
    def _top(self) -> type | None:
        """`str` if observations are a Dict, `int` if a Tuple, and None if one array."""
        return (str if isinstance(self.parts[0].path[0], str) else int) if self.parts and self.parts[0].path else None

    def _is_tuple(self, obs: Any) -> bool:
        """Some environments return a list for a Tuple, but a list of another length is a packed row."""
        return isinstance(obs, tuple) or (isinstance(obs, list) and len(obs) == len({p.path[0] for p in self.parts}))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


def _numbers(value: Any, title: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{title} holds arrays of different shapes, where one array of numbers is needed.") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{title} must be an array of numbers, not {value!r:.60}.")
    return array
