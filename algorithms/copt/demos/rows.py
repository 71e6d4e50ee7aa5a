"""A file's steps as plain columns, before they are cut into episodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from copt.errors import InputError
from copt.spaces import Part

FLAGS = ("terminated", "truncated", "done")


class MissingColumns(InputError):
    """The observations or the actions were not found."""


class NoDemos(MissingColumns):
    """A sound file without any step, such as the settings saved beside the demonstrations."""


@dataclass(kw_only=True)
class Rows:
    """Steps in the file's order, with whatever the file says about where episodes end."""

    obs: np.ndarray
    """A row for each step, and perhaps one more for each episode. So has `state`."""
    action: np.ndarray
    """Without actions, it has no columns."""
    next_obs: np.ndarray | None = None
    reward: np.ndarray | None = None
    state: np.ndarray | None = None
    frame: np.ndarray | None = None
    """For each row of `obs`, the number of its frame in `cameras`. `next_frame` is the same for `next_obs`."""
    next_frame: np.ndarray | None = None
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    done: np.ndarray | None = None
    """An end of either kind."""
    first: np.ndarray | None = None
    closing: np.ndarray | None = None
    """Rows that hold only an episode's final observation, beside a dummy action and reward."""
    mask: np.ndarray | None = None
    """False for padding."""
    success: np.ndarray | None = None
    episode: np.ndarray | None = None
    """An integer shared by the rows of one episode."""
    step: np.ndarray | None = None
    time: np.ndarray | None = None
    lengths: np.ndarray | None = None
    """[E]: steps in each episode, where the file stores them apart."""
    has_final: np.ndarray | None = None
    """[E], with `lengths`: which episodes have the extra observation."""
    per_episode: set[str] = field(default_factory=set)
    """The flags above that the file stores once for each episode. They are repeated on all its rows."""
    may_reset: bool = False
    """Whether a flag inside a named episode means a reset. In robomimic and LeRobot it means only success."""
    vectorized: bool = False
    """Whether each stored episode is the buffer of one of a vector environment's members, which reset themselves."""
    parts: tuple[Part, ...] = ()
    action_parts: tuple[Part, ...] = ()
    images: tuple[Part, ...] = ()
    cameras: dict[str, Callable[[], Iterator[Any]]] = field(default_factory=dict)
    """For each of `images`, by name, a function that goes through its frames while the file is open."""
    unread: tuple[Part, ...] = ()
    """If no actions were found, the columns that have no other role."""
    notes: list[str] = field(default_factory=list)

    def columns(self) -> dict[str, np.ndarray]:
        """The arrays that have a row for each step, by name."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return {name: array for name, array in arrays.items() if name not in ("lengths", "has_final")}

    def keep(self, rows: np.ndarray) -> None:
        """Keep these rows, in this order."""
        for name in list(self.columns()):
            setattr(self, name, getattr(self, name)[rows])

    def flags(self) -> dict[str, np.ndarray]:
        """The columns that flag an episode's last step, by name."""
        return {name: flag for name in FLAGS if (flag := getattr(self, name)) is not None}
