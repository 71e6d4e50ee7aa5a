"""Compares recorded frames with the simulator's, and draws them side by side."""

import hashlib
import time
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from copt.cache import cache_dir
from copt.demos.findings import Report, option
from copt.demos.frames import REPAIRS, fitted, repaired
from copt.demos.probing.probe import MAX_CPU_SECONDS, SEED
from copt.demos.recorded import columns_of
from copt.envs.flat import FlatEnv
from copt.envs.states import render_states
from copt.spaces import Part

RECORDED, SIMULATED, NEIGHBOURS, SHOWN = 24, 200, 3, 6
THUMBNAIL, TILE = (24, 24, 3), 128
CLEARLY_BETTER = 0.6
"""One reading replaces another if its difference is below this share of the other's."""
UNLIKE, OTHER_VIEW = 0.3, 0.6
"""The differences that are a doubt and a problem, as shares of the contrast within the simulator's frames."""
NOISE = 2.0
"""The difference that compression and resizing account for, out of 255."""
_READINGS = [chosen for count in range(len(REPAIRS) + 1) for chosen in combinations(REPAIRS, count)]


class _Differences(NamedTuple):
    """How far recorded frames lie from the simulator's, out of 255."""

    found: np.ndarray
    """For each of `_READINGS`, of which the first makes no repair."""
    usual: float
    """Among the simulator's own frames."""

    def beats(self, better: float, worse: float) -> bool:
        in_a_faint_scene = better < worse / 4 and worse > 1.5 * self.usual + NOISE / 4
        return bool(in_a_faint_scene or (better < CLEARLY_BETTER * worse and worse > 2 * self.usual + NOISE))

    def rules_out(self, reading: int) -> bool:
        return self.beats(self.found[0], self.found[reading])

    def fit(self) -> int:
        """Of the readings that fit about equally well, the one with the fewest repairs, if it is clearly needed."""
        best = int(np.argmax(self.found <= 1.2 * self.found.min() + 0.1))
        return best * self.beats(self.found[best], self.found[0])


class Views:
    """Pairs recorded frames with the simulator's frames of the most similar scenes.

    Where stored states can be rendered, those are the very same scenes. Otherwise the first frames of the recordings
    are compared with the simulator's starts: with the nearest ones, if vector parts were recorded too.
    """

    def __init__(self, report: Report, env: FlatEnv) -> None:
        self.report, self.images, episodes = report, env.spaces.images, report.demos.episodes
        assert episodes.frames is not None
        if env.env_spec.renders and episodes.state is not None:
            rows = _spread(np.arange(len(episodes.obs)), RECORDED)
            own = render_states(env, episodes.state[rows])
            self._pairs, among_own = np.eye(len(rows), dtype=bool), np.eye(len(rows), dtype=bool)
        else:
            rows = _spread(episodes.obs_edges[:-1][episodes.is_start], RECORDED)
            vectors, own = _starts(env)
            columns = columns_of(
                [part for part in env.spaces.parts if part.name not in report.demos.missing], env.spaces
            )
            scale = vectors[:, columns].std(0) + 1e-6
            ours, theirs = episodes.obs[rows][:, columns] / scale, vectors[:, columns] / scale
            self._pairs = _nearest(ours, theirs, NEIGHBOURS)
            among_own = _nearest(theirs, theirs, NEIGHBOURS + 1) & (~np.eye(len(own), dtype=bool) | (len(own) == 1))
        self._recorded, self._own = (self._by_camera(frames, env) for frames in (episodes.frames[rows], own))
        self._small, self._own_small = (list(map(_thumbnails, each)) for each in (self._recorded, self._own))
        self._among_own = among_own

    def _by_camera(self, frames: np.ndarray, env: FlatEnv) -> list[np.ndarray]:
        return [frames[:, env.spaces.frame_columns[part.name]].reshape(-1, *part.image_shape) for part in self.images]

    def _by_frame(self, recorded: int, own: int) -> _Differences:
        """Between each recorded frame and the most similar of the simulator's."""
        ours, theirs = self._small[recorded], self._own_small[own]
        found = [_differences(repaired(ours, each), theirs, self._pairs).min(1).mean() for each in _READINGS]
        return _Differences(np.array(found), np.median(_differences(theirs, theirs, self._among_own).min(1)))

    def _by_background(self, camera: int) -> _Differences:
        """Between each pixel's medians. They leave out what moves, which hides much where starts vary widely."""
        ours, theirs = self._small[camera], self._own_small[camera]
        recorded, own = np.median(ours, axis=0), np.median(theirs, axis=0)
        samples = [theirs[at : at + len(ours)] for at in range(0, len(theirs) - len(ours) + 1, len(ours))]
        usual = max((np.abs(np.median(each, axis=0) - own).mean() for each in samples), default=np.inf)
        return _Differences(np.array([np.abs(repaired(recorded, each) - own).mean() for each in _READINGS]), usual)

    def judge(self, sources: Sequence[Part], repairs: Sequence[Sequence[str]]) -> None:
        """Add the findings to the report. `sources` and `repairs` say how the frames were loaded."""
        cameras, report = range(len(self.images)), self.report
        table = [[self._by_frame(i, j) for i in cameras] for j in cameras]
        best = np.array([[each.found.min() for each in row] for row in table])
        order = linear_sum_assignment(best)[1]
        moved = [j for j in cameras if order[j] != j]
        if moved and all(table[j][j].beats(best[j, order[j]], best[j, j]) for j in moved):
            names, listed = " and ".join(self.images[j].name for j in moved), ",".join(sources[i].name for i in order)
            return report.problem("frames", f"The cameras {names} are swapped. Set {option('images', listed)}.")
        found, entries = [], []
        for j, part in enumerate(self.images):
            name = f"frames of {part.name}" if part.name else "frames"
            if reading := self._judge_one(j, name, table[j][j]):
                found.append(f"The {name} are {_spelled(reading, 'and')}.")
            prefix = f"{part.name}=" * (len(self.images) > 1)
            entries += [prefix + repair for repair in sorted(set(repairs[j]) ^ set(reading))]
        if found:
            repair = f"Set {option('image_repairs', ','.join(entries))}." if entries else "Remove `image_repairs`."
            report.problem("frames", " ".join([*found, repair]))

    def _judge_one(self, camera: int, name: str, frames: _Differences) -> Sequence[str]:
        """The repairs that one camera's frames need. Any other finding goes into the report."""
        report, own, background = self.report, self._own_small[camera], self._by_background(camera)
        fit, contrast = frames.fit() or background.fit(), np.abs(own - own.mean((1, 2), keepdims=True)).mean() + 1e-6
        excess = (frames.found[fit] - 2 * frames.usual - NOISE) / contrast
        unlike = f"The {name} differ from the simulator's by {frames.found[0]:.0f} of 255 on average"
        if excess > OTHER_VIEW:
            report.problem(
                "frames",
                f"{unlike}, so they show another view or another scene. Place the simulator's camera as the recorded "
                f"one, or go on with {option('tolerate', 'frames')}.",
            )
        elif fit:
            return _READINGS[fit]
        elif max(excess, 2 * (background.found[0] - background.usual - NOISE) / contrast) > UNLIKE:
            report.doubt(f"{unlike}. They may have other lighting or another view, or start later in an episode.")
        else:
            report.checked.append(f"the view in the {name}")
            possible = list(enumerate(REPAIRS, 1))[: 2 + (self.images[camera].image_shape[2] == 3)]
            if faults := [fault for k, fault in possible if not (frames.rules_out(k) or background.rules_out(k))]:
                report.unchecked.append(f"whether the {name} are {_spelled(faults, 'or')}, which would look alike")
        return ()

    def draw(self) -> Path:
        """Save a picture with two rows for each camera: recorded frames, and under each the simulator's match."""
        shown, label = _spread(np.arange(len(self._pairs)), SHOWN), 16
        size = max(len(shown), 2) * (TILE + 4) + 4, 2 * len(self.images) * (TILE + label) + 4
        pen = ImageDraw.Draw(picture := Image.new("RGB", size, "white"))
        for j, part in enumerate(self.images):
            matches = _differences(self._small[j], self._own_small[j], self._pairs).argmin(1)
            rows = {"recorded": self._recorded[j][shown], "simulator": self._own[j][matches[shown]]}
            for k, (side, frames) in enumerate(rows.items()):
                top = (2 * j + k) * (TILE + label)
                pen.text((4, top + 3), f"{part.name or 'obs'}: {side}", "black")
                for column, frame in enumerate(frames):
                    tile = Image.fromarray(_in_colour(frame, (TILE, TILE, 3)))
                    picture.paste(tile, (4 + column * (TILE + 4), top + label))
        path = cache_dir("checks") / f"frames-{hashlib.sha256(picture.tobytes()).hexdigest()[:12]}.png"
        picture.save(path)
        return path


def _spelled(repairs: Sequence[str], joint: str) -> str:
    return f" {joint} ".join(repairs).replace("_", " ").replace("bgr", "in BGR order")


def _starts(env: FlatEnv) -> tuple[np.ndarray, np.ndarray]:
    """The vectors and frames of as many resets as a few seconds and 256 MiB allow."""
    starts: list[Any] = []
    deadline = time.monotonic() + MAX_CPU_SECONDS
    while len(starts) < min(SIMULATED, 2**28 // env.spaces.pixels) and (len(starts) < 2 or time.monotonic() < deadline):
        starts.append(env.spaces.split(env.reset(seed=SEED + len(starts))[0]))
    vectors, frames = map(np.array, zip(*starts, strict=True))
    return vectors, frames


def _spread(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).astype(int)]


def _nearest(ours: np.ndarray, theirs: np.ndarray, count: int) -> np.ndarray:
    """[N, M] bool: for each of our rows, the `count` nearest of theirs, and any that are as near."""
    distance = np.nan_to_num(cdist(ours, theirs))
    return distance <= np.sort(distance, axis=1)[:, [min(count, len(theirs)) - 1]]


def _in_colour(frame: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    return fitted(frame if frame.shape[2] in (1, 3) else frame[..., : 3 if frame.shape[2] > 3 else 1], shape)


def _thumbnails(frames: np.ndarray) -> np.ndarray:
    return np.array([_in_colour(frame, THUMBNAIL) for frame in frames], float)


def _differences(ours: np.ndarray, theirs: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """[N, M]: the mean absolute difference of each pair of frames that may be compared, and infinity elsewhere."""
    distance = cdist(ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1), "cityblock")
    return np.where(pairs, distance / ours[0].size, np.inf)
