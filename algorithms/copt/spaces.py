"""What a learner needs to know about an environment's observations and actions."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from copt.errors import InputError

MIN_IMAGE_SIDE = 8
"""A smaller grid of bytes, such as the board of a game, is read as plain numbers."""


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
    def is_image(self) -> bool:
        """Whether it is a camera's frame: bytes of shape (H, W, C), (C, H, W) or (H, W)."""
        return self.dtype == "uint8" and len(self.shape) in (2, 3) and min(self.image_shape[:2]) >= MIN_IMAGE_SIDE

    @property
    def channels_first(self) -> bool:
        """Whether an image comes as (C, H, W)."""
        return len(self.shape) == 3 and self.shape[-1] > max(4, self.shape[0])

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """An image's height, width and channels, which is the order of its packed values."""
        height, width, channels = (*self.shape[1:], self.shape[0]) if self.channels_first else (*self.shape, 1)[:3]
        return height, width, channels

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
        if self.is_image:
            value = self._as_bytes(np.moveaxis(value, -3, -1) if self.channels_first else value)
        flat = value.reshape(*batch, prod(self.shape))
        if not self.choices:
            return flat
        entry, level = self.one_hot()
        hot = flat[..., entry] == level
        if hot.sum() != flat.size:
            allowed = ", ".join(f"{low} to {low + n - 1}" for low, n in zip(self.starts, self.choices, strict=True))
            raise InputError(f"{self._title} is {value}, but takes only the whole numbers {allowed}.")
        return hot

    def _as_bytes(self, image: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            whole = image.astype(np.uint8, copy=False)
        if whole is not image and not np.array_equal(whole, image):
            raise InputError(
                f"{self._title} is an image with values from {image.min():.3g} to {image.max():.3g}, which are not "
                "all whole numbers from 0 to 255. Pass the camera's frame as it is, without scaling it."
            )
        return whole

    def one_hot(self) -> tuple[np.ndarray, np.ndarray]:
        """For each packed column of a discrete part, the entry that it stands for and the value at which it is 1."""
        levels = [np.arange(low, low + n) for low, n in zip(self.starts, self.choices, strict=True)]
        return np.repeat(np.arange(len(self.choices)), self.choices), np.concatenate(levels)


@dataclass(frozen=True, kw_only=True)
class Spaces:
    """Observations in named parts, and actions that are a box (`low`, `high`), one of `choices`, or `branches`.

    A packed row holds the `obs_dim` columns of the vector parts and then the `pixels` values of the images. Such rows
    are float32 and short-lived. Whatever is kept or sent holds the images apart, as uint8 (see `split`).
    """

    obs_dim: int
    parts: tuple[Part, ...] = ()
    """The vector parts, in the order in which they are packed. Empty where the names are not known."""
    images: tuple[Part, ...] = ()
    """The image parts with their native shapes, in the order in which they are packed."""
    hidden: tuple[str, ...] = ()
    """The names of the parts, vector or image, that training may read and the policy may not."""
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
        parts, images = (tuple(map(Part.from_dict, fields.get(key, ()))) for key in ("parts", "images"))
        return replace(spaces, parts=parts, images=images)

    @cached_property
    def pixels(self) -> int:
        """How many values the images of one observation have in all."""
        return sum(part.width for part in self.images)

    @property
    def row_dim(self) -> int:
        """The width of a packed row."""
        return self.obs_dim + self.pixels

    @property
    def all_parts(self) -> tuple[Part, ...]:
        """The vector parts and then the images."""
        return self.parts + self.images

    @property
    def policy_parts(self) -> tuple[Part, ...]:
        """The parts that the policy may read."""
        return tuple(part for part in self.all_parts if part.name not in self.hidden)

    @property
    def columns(self) -> dict[str, slice]:
        """Where each vector part lies in a packed row, by name."""
        return _spans(self.parts)

    @property
    def frame_columns(self) -> dict[str, slice]:
        """Where each image lies in the frames that `split` returns, by name."""
        return _spans(self.images)

    @property
    def row_columns(self) -> dict[str, slice]:
        """Where each part, vector or image, lies in a packed row, by name."""
        return self.columns | _spans(self.images, self.obs_dim)

    def describe_parts(self) -> list[dict[str, Any]]:
        """Each part with its name and its first and one-past-last column, for programs that pack rows themselves."""
        spans = self.row_columns
        return [
            {"name": part.name, **asdict(part), "columns": [spans[part.name].start, spans[part.name].stop]}
            | ({"hidden": True} if part.name in self.hidden else {})
            for part in self.all_parts
        ]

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

    def pack(self, obs: Any, *, for_policy: bool = False) -> np.ndarray:
        """One observation as a new float32 row [row_dim], or a batch as rows [N, row_dim].

        `obs` is what the environment returned, in any key order and with any other keys; a batch of that, with one
        more axis in each part or as a list of dicts; or rows that are already packed. With `for_policy`, the hidden
        parts are not read and may be absent, and their columns are zero.
        """
        if isinstance(obs, list | tuple) and obs and isinstance(obs[0], Mapping) and self._top is str:
            return np.stack([self.pack(one, for_policy=for_policy) for one in obs])
        if self._top and (isinstance(obs, Mapping) or (self._top is int and self._is_tuple(obs))):
            return self._pack_parts(obs, self.policy_parts if for_policy else self.all_parts)
        if isinstance(obs, Mapping):
            raise InputError(
                f"The observation is a dict with the keys {list(obs)}, but an array of {self.row_dim} values is needed."
            )
        rows = _numbers(obs, "The observation")
        packed_already = rows.ndim in (1, 2) and rows.shape[-1] == self.row_dim
        if self.all_parts and not self._top:
            [part] = self.all_parts
            native = rows.dtype.kind != "f" if part.choices else rows.shape == part.shape
            if native or not packed_already:
                return part.pack(rows).astype(np.float32)
        if not packed_already:
            names = [part.name for part in (self.policy_parts if for_policy else self.all_parts)]
            named = f"the parts {', '.join(names)}, or " if self._top else ""
            raise InputError(
                f"The observation has shape {rows.shape}. Pass {named}a row of {self.row_dim} values or a batch of "
                f"shape (N, {self.row_dim})."
            )
        rows = rows.astype(np.float32)
        for name in self.hidden if for_policy else ():
            rows[..., self.row_columns[name]] = 0
        return rows

    def _pack_parts(self, obs: Any, parts: tuple[Part, ...]) -> np.ndarray:
        packed = {part.name: part.pack(part.find(obs)) for part in parts}
        sizes = {name: columns.shape[:-1] for name, columns in packed.items()}
        if len(set(sizes.values())) > 1:
            raise InputError(f"The observation's parts must all be single or be batches of one size, not {sizes}.")
        batch = sizes[parts[0].name]
        columns = [packed[p.name] if p.name in packed else np.zeros((*batch, p.width)) for p in self.all_parts]
        return np.concatenate(columns, -1, dtype=np.float32)

    def split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows [..., row_dim] as float32 vectors [..., obs_dim] and uint8 frames [..., pixels].

        With cameras both are new arrays, so that keeping them does not keep the much larger rows.
        """
        vectors = rows[..., : self.obs_dim].astype(np.float32, copy=bool(self.images))
        return vectors, rows[..., self.obs_dim :].astype(np.uint8)

    def join(self, vectors: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """The inverse of `split`."""
        return np.concatenate((vectors, frames), -1, dtype=np.float32)

    def repack(self, rows: np.ndarray, source: "Spaces") -> np.ndarray:
        """Rows that `source` packed as rows for a policy of these spaces. `source` needs only the policy's parts."""
        own, theirs = self.row_columns, source.row_columns
        packed = np.zeros((*rows.shape[:-1], self.row_dim), np.float32)
        for part in self.policy_parts:
            packed[..., own[part.name]] = rows[..., theirs[part.name]]
        return packed

    def require_finite(self, rows: np.ndarray) -> None:
        """Refuse packed rows that hold a NaN or an infinity, and say where the first one is."""
        if np.isfinite(rows).all():
            return
        *row, column = first = np.argwhere(~np.isfinite(rows))[0]
        place = f"entry {column}"
        for name, span in self.row_columns.items():
            if name and span.start <= column < span.stop:
                place = f"entry {column - span.start} of {name!r}"
        raise InputError(
            f"The observation holds {rows[tuple(first)]} at {place}{f' in row {row[0]}' if row else ''}. "
            "Check the sensor or the simulator that produced it."
        )

    @property
    def _top(self) -> type | None:
        """`str` if observations are a Dict, `int` if a Tuple, and None if one array."""
        path = self.all_parts[0].path if self.all_parts else ()
        return (str if isinstance(path[0], str) else int) if path else None

    def _is_tuple(self, obs: Any) -> bool:
        """Some environments return a list for a Tuple, but a list of another length is a packed row."""
        length = len({part.path[0] for part in self.all_parts})
        return isinstance(obs, tuple) or (isinstance(obs, list) and len(obs) == length)


def _spans(parts: tuple[Part, ...], start: int = 0) -> dict[str, slice]:
    ends = accumulate(part.width for part in parts)
    return {part.name: slice(start + end - part.width, start + end) for part, end in zip(parts, ends, strict=True)}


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
