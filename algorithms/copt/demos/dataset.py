"""Validated episodes, and the format we store them in."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

import numpy as np

from copt.demos.archives import Npz
from copt.demos.limits import allowance, explained
from copt.demos.options import ReadOptions
from copt.errors import InputError
from copt.files import replacing
from copt.spaces import Part

HEADER, VERSION = "copt_demos", 2
_STORED = ("format", "action_repeat", "parts", "ordered", "doubts", "images", "missing")
_BY_OBS, _BY_STEP = ("obs", "state", "frames", "frame_ids"), ("action", "reward")
TERMINATED, NOT_TERMINATED, UNKNOWN = 1, 0, -1
_MEANING = {TERMINATED: True, NOT_TERMINATED: False, UNKNOWN: None}
_CODE = {meaning: code for code, meaning in _MEANING.items()}


@dataclass(frozen=True, eq=False)
class Episode:
    """T steps. Action t belongs to observation t."""

    obs: np.ndarray
    """[T+1, d] float32, or [T, d] where the final observation was not recorded. With frames, d may be 0."""
    action: np.ndarray
    """[T, m] float32 in the environment's units, or [T] int64 if discrete. [T, 0] if none were recorded."""
    reward: np.ndarray | None = None
    state: np.ndarray | None = None
    """[len(obs), n]: the simulator's state."""
    terminated: bool | None = False
    """None: the file flags the end without saying whether it is a termination or a time limit."""
    frames: np.ndarray | None = None
    """[len(obs), pixels] uint8: each of `Demos.images` in turn, flattened by height, width and channel."""


class Reel(NamedTuple):
    """A file whose frames are not loaded yet. They have the numbers from `first` on."""

    path: Path
    options: ReadOptions
    first: int
    size: int


class Transitions(NamedTuple):
    """Complete transitions in time order. `last` marks each episode's last row."""

    obs: np.ndarray
    action: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    last: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False)
class Episodes(Sequence[Episode]):
    """Episodes laid end to end, so that a million short ones cost what one long one does. Indexing gives views."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray | None = None
    state: np.ndarray | None = None
    frames: np.ndarray | None = None
    frame_ids: np.ndarray | None = None
    """[len(obs)]: until frames are loaded, the number of each in `Demos.reels`, or -1 for none. Not stored."""
    steps: np.ndarray
    """[E]: steps in each episode."""
    has_final: np.ndarray
    """[E]: whether the episode has one more observation than steps."""
    ending: np.ndarray
    """[E]: TERMINATED, NOT_TERMINATED or UNKNOWN."""
    resumed: np.ndarray | None = None
    """[E]: whether the episode goes on from the one before it after dropped frames. None if none does."""

    def __post_init__(self) -> None:
        if not len(self.steps) or not len(self.action):
            raise InputError("There are no steps in the demonstrations.")
        action = _matrix(self.action, "actions")
        discrete = action.dtype.kind != "f" and action.shape[1] == 1
        tidy = {
            "obs": _matrix(self.obs, "observations").astype(np.float32, copy=False),
            "action": action[:, 0].astype(np.int64, copy=False) if discrete else action.astype(np.float32, copy=False),
            "steps": np.asarray(self.steps, np.int64),
            "has_final": np.asarray(self.has_final, bool),
            "ending": np.asarray(self.ending, np.int8),
        }
        if self.reward is not None:
            tidy["reward"] = _matrix(self.reward, "rewards").astype(np.float32, copy=False).reshape(-1)
        if self.state is not None:
            tidy["state"] = _matrix(self.state, "simulator states")
        if self.frames is not None:
            tidy["frames"] = frames = _matrix(self.frames, "frames")
            if frames.dtype != np.uint8:
                raise InputError(f"Frames must be uint8, from 0 to 255, not {frames.dtype}.")
        if self.resumed is not None:
            tidy["resumed"] = np.asarray(self.resumed, bool).reshape(tidy["steps"].shape)
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        described = self.steps.ndim == 1 and self.steps.shape == self.has_final.shape == self.ending.shape
        if not described or self.steps.min() < 1 or self.steps.max() > len(action) or abs(self.ending).max() > 1:
            raise InputError("The episode boundaries do not fit the data.")
        for name in (*_BY_STEP, *_BY_OBS):
            needed = (self.step_edges if name in _BY_STEP else self.obs_edges)[-1]
            if name in tidy and len(tidy[name]) != needed:
                raise InputError(f"The episodes need {needed} rows of {name}, but there are {len(tidy[name])}.")

    @classmethod
    def join(cls, parts: Sequence["Episode | Episodes"]) -> "Episodes":
        """Lay single episodes or whole collections end to end. An optional array stays only if every part has it."""
        if len(parts) == 1 and isinstance(only := parts[0], Episodes):
            return only
        if not parts:
            raise InputError("There are no episodes in the demonstrations.")
        columns = [vars(part) if isinstance(part, Episodes) else _columns(part) for part in parts]
        if any(column["resumed"] is not None for column in columns):
            columns = [
                {**one, "resumed": np.zeros(len(one["steps"]))} if one["resumed"] is None else one for one in columns
            ]
        joined: dict[str, Any] = {}
        for name in (each.name for each in fields(cls)):
            if any(column[name] is None for column in columns):
                continue
            arrays = [np.asarray(column[name]) for column in columns]
            if name == "action":  # one file's whole numbers may join another's fractions
                arrays = [_matrix(array, "actions") for array in arrays]
            joined[name] = end_to_end(arrays, name)
        return cls(**joined)

    @cached_property
    def step_edges(self) -> np.ndarray:
        """[E+1]: episode i holds rows step_edges[i]:step_edges[i+1] of `action` and `reward`."""
        return np.concatenate([[0], np.cumsum(self.steps)])

    @cached_property
    def obs_edges(self) -> np.ndarray:
        """[E+1]: the same for `obs`, `state` and `frames`."""
        return np.concatenate([[0], np.cumsum(self.steps + self.has_final)])

    @property
    def is_start(self) -> np.ndarray:
        """[E] bool: whether the episode begins at a reset, and not after dropped frames."""
        return np.r_[True, np.ones(len(self) - 1, bool) if self.resumed is None else ~self.resumed[1:]]

    def arrays(self, *, stored: bool = True) -> dict[str, np.ndarray]:
        """The fields that are not None, by name: those that are `stored`, or all."""
        names = [each.name for each in fields(self) if not (stored and each.name == "frame_ids")]
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def take(self, indices: np.ndarray) -> "Episodes":
        """The episodes with these indices. If they are consecutive, their arrays are views."""
        steps = spans(self.step_edges[indices], self.steps[indices])
        rows = spans(self.obs_edges[indices], (self.steps + self.has_final)[indices])
        return self.select(indices, steps, rows)

    def select(self, episodes: np.ndarray, step_rows: np.ndarray, obs_rows: np.ndarray, **new: Any) -> "Episodes":
        """Index the arrays that have a row for each episode, step and observation, and replace those in `new`."""
        pick = dict.fromkeys(_BY_STEP, _as_slice(step_rows)) | dict.fromkeys(_BY_OBS, _as_slice(obs_rows))
        arrays = self.arrays(stored=False)
        return Episodes(**{name: array[pick.get(name, episodes)] for name, array in arrays.items()} | new)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Episode]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        i = range(len(self))[index]
        if isinstance(i, range):
            return [self[j] for j in i]
        rows, steps = slice(*self.obs_edges[i : i + 2]), slice(*self.step_edges[i : i + 2])
        reward = None if self.reward is None else self.reward[steps]
        state = None if self.state is None else self.state[rows]
        frames = None if self.frames is None else self.frames[rows]
        return Episode(self.obs[rows], self.action[steps], reward, state, _MEANING[self.ending[i]], frames)


@dataclass(frozen=True, init=False, eq=False)
class Demos:
    """A set of demonstrations and what is known of their origin."""

    episodes: Episodes
    format: str
    action_repeat: int | None
    """The repeat they were recorded at, where the file or the user says."""
    notes: tuple[str, ...]
    """What the reader assumed, for the user to see. Not stored."""
    parts: tuple[Part, ...]
    """In column order, the named array that each run of observation columns came from. Empty without names."""
    ordered: bool
    """Whether the user chose the observation's columns, and with that their order."""
    images: tuple[Part, ...]
    """The images in `episodes.frames`, in order. Without frames, those that the file holds but that are not loaded."""
    doubts: tuple[str, ...]
    """What the check found questionable, to be shown with every result that rests on these demonstrations."""
    missing: tuple[str, ...]
    """The parts of the environment's observation that were not recorded. Their columns of `episodes.obs` are 0."""
    reels: tuple[Reel, ...]
    """Where the frames of `images` are, until they are loaded. Not stored."""
    unread: tuple[Part, ...]
    """If no actions were found, the file's columns that might be the actions under another name. Not stored."""
    former_parts: tuple[Part, ...]
    """The `parts` from before `column_order` moved their columns. They still say what was recorded. Not stored."""
    checked: str | None = field(default=None, init=False)
    """Identifies the environment whose check these very episodes have passed. `dataclasses.replace` clears it."""

    def __init__(
        self,
        episodes: Sequence[Episode],
        format: str = "copt",
        action_repeat: int | None = None,
        notes: Sequence[str] = (),
        parts: Sequence[Part] = (),
        ordered: bool = False,
        images: Sequence[Part] = (),
        doubts: Sequence[str] = (),
        missing: Sequence[str] = (),
        reels: Sequence[Reel] = (),
        unread: Sequence[Part] = (),
        former_parts: Sequence[Part] = (),
    ) -> None:
        packed = episodes if isinstance(episodes, Episodes) else Episodes.join(episodes)
        vars(self).update(episodes=packed, format=format, action_repeat=action_repeat, notes=tuple(notes))
        vars(self).update(parts=tuple(parts), ordered=ordered, images=tuple(images), doubts=tuple(doubts))
        vars(self).update(missing=tuple(missing), reels=tuple(reels), unread=tuple(unread))
        vars(self).update(former_parts=tuple(former_parts))
        if packed.frames is not None and (width := packed.frames.shape[1]) != sum(part.width for part in self.images):
            raise InputError(f"The frames have {width:,} values a row, so `images` must list parts of that total size.")

    def marked_checked(self, checked: str | None) -> "Demos":
        """The same demonstrations, with `checked` set."""
        vars(marked := copy(self)).update(checked=checked)
        return marked

    def without_actions(self) -> "Demos":
        """The same observations, as if no actions had been recorded."""
        nothing = np.zeros((len(self.episodes.action), 0), np.float32)
        return replace(self, episodes=replace(self.episodes, action=nothing), unread=())

    def as_recorded(self) -> "Demos":
        """Without the columns of zeros that stand for the `missing` parts."""
        if not self.missing:
            return self
        kept = np.array([part.name not in self.missing for part in self.parts], bool)
        obs = self.episodes.obs[:, np.repeat(kept, [part.width for part in self.parts])]
        parts = [part for part in self.parts if part.name not in self.missing]
        return replace(self, episodes=replace(self.episodes, obs=obs), parts=tuple(parts), missing=())

    def __deepcopy__(self, memo: object) -> "Demos":
        return self  # frozen, possibly gigabytes, and RLlib copies the config that holds it

    @property
    def obs_dim(self) -> int:
        return self.episodes.obs.shape[1]

    @property
    def has_actions(self) -> bool:
        return self.episodes.action.size > 0

    @property
    def discrete(self) -> bool:
        """Whether the actions are one column of whole numbers. Only the environment can say if they are choices."""
        return self.episodes.action.ndim == 1

    @property
    def action_dim(self) -> int:
        """Columns of one action: 1 if discrete, and 0 without actions."""
        return 1 if self.discrete else self.episodes.action.shape[1]

    @property
    def num_transitions(self) -> int:
        return len(self.episodes.obs) - len(self.episodes)

    @property
    def mean_return(self) -> float | None:
        """The mean over episodes of the plain sum of stored rewards; None without finite rewards."""
        if self.episodes.reward is None:
            return None
        mean = float(self.episodes.reward.sum(dtype=np.float64)) / int(self.episodes.is_start.sum())
        return mean if np.isfinite(mean) else None

    def likely_terminated(self) -> np.ndarray:
        """[E] bool: which episodes end in a termination, judged from the file alone."""
        from copt.demos.cutting import terminations

        return terminations(self.episodes)

    def transitions(self) -> Transitions:
        """Every step whose next observation was recorded. An end of unknown meaning is not a termination."""
        episodes = self.episodes
        counts = episodes.steps + episodes.has_final - 1
        rows, steps = spans(episodes.obs_edges[:-1], counts), spans(episodes.step_edges[:-1], counts)
        last = np.zeros(len(rows), bool)
        last[np.cumsum(counts[counts > 0]) - 1] = True
        terminated = last & np.repeat((episodes.ending == TERMINATED) & episodes.has_final, counts)
        return Transitions(episodes.obs[rows], episodes.action[steps], episodes.obs[rows + 1], terminated, last)

    def split(self, count: int) -> tuple["Demos", "Demos | None"]:
        """The first `count` episodes, and the rest if there are any."""
        total = len(self.episodes)
        if not 1 <= count <= total:
            raise InputError(f"Asked for {count} demonstrations, but there are {total}. Set num_demos in 1..{total}.")
        if count == total:
            return self, None
        first, rest = (replace(self, episodes=self.episodes.take(part)) for part in np.split(np.arange(total), [count]))
        return first, rest

    def digest(self) -> str:
        """SHA-256 of the episodes: the same for the same data, whichever format it came from."""
        digest = hashlib.sha256("\n".join(self.missing).encode())
        for name, array in self.episodes.arrays().items():
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).ravel().data)
        return digest.hexdigest()

    def save(self, file: str | Path | IO[bytes]) -> None:
        """Write an npz file of plain arrays with a JSON header."""
        if isinstance(file, str | Path):
            with replacing(Path(file), f".{os.getpid()}") as stream:
                return self.save(stream)
        if not self.obs_dim and self.episodes.frames is None:
            raise InputError("These observations are images that are not loaded yet. Call `load_frames` first.")
        facts = {name: getattr(self, name) for name in (*_STORED, "checked")}
        facts["images"] = () if self.episodes.frames is None else self.images
        header = json.dumps({"version": VERSION, **facts}, default=asdict)
        np.savez(file, allow_pickle=False, **{HEADER: np.array(header)}, **self.episodes.arrays())

    @classmethod
    def load(cls, file: str | Path | IO[bytes]) -> "Demos":
        """Read what `save` wrote."""
        with (
            explained(file if isinstance(file, str | Path) else "demonstrations"),
            ZipFile(file) as archive,
            allowance(sum(member.compress_size for member in archive.infolist())),
        ):
            return cls.from_arrays(Npz(archive))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Demos":
        if HEADER not in arrays:
            raise InputError("This is not copt's own format. Convert it with `copt demos import`.")
        header = json.loads(arrays[HEADER].item())
        if header["version"] not in (1, VERSION):
            raise InputError(f"It has format version {header['version']}, newer than {VERSION}. Upgrade copt.")
        episodes = Episodes(**{name: arrays[name] for name in arrays if name != HEADER})
        header |= {name: map(Part.from_dict, header.get(name, ())) for name in ("parts", "images")}
        demos = cls(episodes, **{name: header[name] for name in _STORED if name in header})
        return demos.marked_checked(header.get("checked"))


def spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges starts[i] .. starts[i] + counts[i], end to end."""
    rows = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    rows += np.arange(len(rows))
    return rows


def end_to_end(pieces: Sequence[np.ndarray], name: str) -> np.ndarray:
    """`np.concatenate`, or an error that names the column if its rows are not of one shape."""
    if len(shapes := {piece.shape[1:] for piece in pieces}) > 1:
        raise InputError(f"Episodes disagree on the shape of one {name}: {sorted(shapes)[:5]}.")
    return np.concatenate(pieces)


def _as_slice(rows: np.ndarray) -> np.ndarray | slice:
    return slice(rows[0], rows[-1] + 1) if len(rows) and (np.diff(rows) == 1).all() else rows


def _matrix(values: Any, what: str) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.ndim or not len(array):
        raise InputError(f"The {what} must be rows of numbers, not {array.dtype} of shape {array.shape}.")
    return array.reshape(len(array), prod(array.shape[1:]))


def _columns(episode: Episode) -> dict[str, Any]:
    steps, rows = len(episode.action), len(episode.obs)
    if rows - steps not in (0, 1):
        raise InputError(f"An episode of {steps} actions needs {steps} or {steps + 1} observations, not {rows}.")
    ends = {"steps": [steps], "has_final": [rows > steps], "ending": [_CODE[episode.terminated]], "resumed": None}
    return vars(episode) | ends | {"frame_ids": None}
