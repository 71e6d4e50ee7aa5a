"""The shapes of what the networks read and write."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from copt.core.heads import Head, HeadName, head_for
from copt.spaces import Spaces

OUTLINE = 16
"""How many of an image's lowest frequencies are read as they are."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that is needed to rebuild an actor and its scaling.

    The networks' observation is `history` frames, oldest first, and then the flag of the absorbing state if there is
    one. A frame is the observation's vector parts, the description of each camera's view, and then the derived
    columns. The networks' action is `chunk` actions in a row.
    """

    spaces: Spaces
    width: int
    head: HeadName
    trunk: int
    layer_norm: bool
    compress: bool
    absorbing: bool
    depth: int = 2
    modes: int = 1
    history: int = 1
    chunk: int = 1
    anchors: tuple[int, ...] = ()
    """With relative actions, the observation column that each action column is an offset from, or -1 for none."""
    differences: tuple[tuple[int, int], ...] = ()
    """Pairs of observation columns whose difference is a derived column."""
    angles: tuple[int, ...] = ()
    """Observation columns whose sine and cosine are derived columns."""
    camera_width: int = 0
    camera_features: int = 0
    lags: tuple[int, ...] = (0,)
    """A camera's view is described from its images of so many steps ago."""
    full_state: bool = False
    """Whether the vector parts describe the whole scene, so that only the policy needs the cameras."""
    missing: tuple[str, ...] = ()
    """The parts of the observation that the recordings lack."""
    actionless: bool = False
    """Whether the recordings lack their actions."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Architecture":
        """The inverse of `asdict`, also after a round trip through JSON."""
        plain = {key: _tuples(value) for key, value in fields.items() if key != "spaces"}
        return cls(spaces=Spaces.from_dict(fields["spaces"]), **plain)

    def __post_init__(self) -> None:
        named = (*(column for column in self.anchors if column != -1), *sum(self.differences, ()), *self.angles)
        if named and not 0 <= min(named) <= max(named) < self.spaces.obs_dim:
            raise ValueError(f"the columns {named} are not all in the observation")

    @property
    def incomplete(self) -> bool:
        """Whether the recordings lack actions or parts, which then have to be inferred."""
        return self.actionless or bool(self.missing)

    @property
    def clonable(self) -> bool:
        """Whether the recordings hold the policy's inputs and outputs, so that it can be cloned at once."""
        return not self.actionless and set(self.missing) <= set(self.spaces.hidden)

    @property
    def annotated(self) -> bool:
        """Whether each run writes what it has learned into the replay: descriptions of images, or what was missing."""
        return self.incomplete or bool(self.spaces.images)

    @property
    def embedding(self) -> int:
        """Width of one image's embedding."""
        return OUTLINE + self.camera_features

    @property
    def sight(self) -> int:
        """Width of the description of one camera's view: its embedding, and its motion if several images are read."""
        return OUTLINE * len(self.lags) + self.camera_features * min(2, len(self.lags))

    @property
    def columns(self) -> int:
        """Width of a frame without its derived columns."""
        return self.spaces.obs_dim + len(self.spaces.images) * self.sight

    @property
    def frame(self) -> int:
        """Width of one encoded observation."""
        return self.columns + len(self.differences) + 2 * len(self.angles)

    @property
    def window(self) -> int:
        """How many of the latest observations a policy has to remember."""
        return self.history + self.lags[-1]

    @property
    def features(self) -> int:
        """Width of `Batch.obs`."""
        return self.history * self.frame + self.absorbing

    @property
    def actions(self) -> int:
        """Width of `Batch.action`."""
        return self.chunk * self.spaces.action_dim

    @property
    def pair(self) -> int:
        """Width of (s, a) as one vector."""
        return self.features + self.actions

    @property
    def branches(self) -> tuple[int, ...]:
        """The widths of the one-hot vectors that make up `Batch.action`; empty for continuous actions."""
        return self.chunk * ((self.spaces.choices,) if self.spaces.choices else self.spaces.branches)

    def present(self, *, derived: bool = True, outlines: bool = False) -> "View":
        """What the recordings hold of the newest frame, for a network that compares them with the learner's steps.

        The cameras' outlines are left out. Any unfamiliar movement changes them greatly, so a reward that read them
        would pay a fallen robot for keeping still.
        """
        return self._view([self.history - 1], self._not_compared, derived, outlines)

    @property
    def compared(self) -> "View":
        """The same of the whole history."""
        return self._view(range(self.history), self._not_compared, outlines=False)

    @property
    def _not_compared(self) -> tuple[str, ...]:
        state_recorded = self.full_state and self.spaces.columns.keys().isdisjoint(self.missing)
        return (*self.missing, *(self.spaces.frame_columns if state_recorded else ()))

    @property
    def for_critic(self) -> "View":
        """What a critic reads."""
        return self._view(range(self.history), self.spaces.frame_columns if self.full_state else ())

    @property
    def for_policy(self) -> "View":
        """What the policy may read."""
        return self._view(range(self.history), self.spaces.hidden)

    def columns_of(self, names: Iterable[str]) -> list[int]:
        """The columns of a frame that belong to the named parts, without the derived ones."""
        spans = self.spaces.columns | {
            image.name: slice(start := self.spaces.obs_dim + place * self.sight, start + self.sight)
            for place, image in enumerate(self.spaces.images)
        }
        return [column for name, span in spans.items() if name in names for column in range(span.start, span.stop)]

    def _view(
        self, frames: Iterable[int], without: Iterable[str], derived: bool = True, outlines: bool = True
    ) -> "View":
        sources: list[tuple[int, ...]] = [(column,) for column in range(self.columns)]
        sources += [*self.differences, *[(angle,) for angle in self.angles] * 2] if derived else []
        excluded = set(self.columns_of(without))
        for image in () if outlines else self.spaces.images:
            excluded.update(self.columns_of([image.name])[: OUTLINE * len(self.lags)])
        kept = [column for column, source in enumerate(sources) if excluded.isdisjoint(source)]
        columns = [frame * self.frame + column for frame in frames for column in kept]
        return View.of(columns + [self.features - 1] * self.absorbing)

    def actor(self, runs: int) -> Head:
        """A policy network for each run, with all weights zero."""
        return head_for(self)(runs, self)


@dataclass(frozen=True)
class View:
    """Some columns of `Batch.obs`, as (start, stop) of each run of neighbours."""

    spans: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, columns: Sequence[int]) -> "View":
        """The view of these columns, which are in rising order."""
        present = set(columns)
        starts = [column for column in columns if column - 1 not in present]
        return cls(tuple(zip(starts, [column + 1 for column in columns if column + 1 not in present], strict=True)))

    @property
    def width(self) -> int:
        """How many columns it selects."""
        return sum(stop - start for start, stop in self.spans)

    def __call__(self, obs: Tensor) -> Tensor:
        pieces = [obs[..., start:stop] for start, stop in self.spans or [(0, 0)]]
        return torch.cat(pieces, -1) if len(pieces) > 1 else pieces[0]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
