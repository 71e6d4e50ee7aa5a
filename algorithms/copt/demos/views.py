"""Compares recorded frames with the simulator's, and draws them side by side."""

import hashlib
import time
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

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
        self._usual = [np.median(_differences(small, small, among_own).min(1)) for small in self._own_small]

    def _by_camera(self, frames: np.ndarray, env: FlatEnv) -> list[np.ndarray]:
        return [frames[:, env.spaces.frame_columns[part.name]].reshape(-1, *part.image_shape) for part in self.images]

    def _difference(self, recorded: int, own: int, reading: Sequence[str] = ()) -> float:
        small = repaired(self._small[recorded], reading)
        return float(_differences(small, self._own_small[own], self._pairs).min(1).mean())

    def _beats(self, better: float, worse: float, camera: int) -> bool:
        return bool(better < CLEARLY_BETTER * worse and worse > 2 * self._usual[camera] + NOISE)

    def _background_differs(self, camera: int, contrast: float) -> bool:
        """Each pixel's median leaves out what moves, which can hide another view where starts vary widely."""
        ours, theirs = self._small[camera], self._own_small[camera]
        samples = [ours, *(theirs[at : at + len(ours)] for at in range(0, len(theirs) - len(ours) + 1, len(ours)))]
        found, *by_chance = (np.abs(np.median(each, axis=0) - np.median(theirs, axis=0)).mean() for each in samples)
        return bool(found > max(by_chance, default=np.inf) + NOISE + UNLIKE / 2 * contrast)

    def judge(self, sources: Sequence[Part], repairs: Sequence[Sequence[str]]) -> None:
        """Add the findings to the report. `sources` and `repairs` say how the frames were loaded."""
        cameras, report = range(len(self.images)), self.report
        table = np.array([[[self._difference(i, j, each) for each in _READINGS] for i in cameras] for j in cameras])
        best, order = table.min(2), linear_sum_assignment(table.min(2))[1]
        if (moved := [j for j in cameras if order[j] != j]) and all(
            self._beats(best[j, order[j]], best[j, j], j) for j in moved
        ):
            names, listed = " and ".join(self.images[j].name for j in moved), ",".join(sources[i].name for i in order)
            return report.problem("frames", f"The cameras {names} are swapped. Set {option('images', listed)}.")
        found, entries = [], []
        for j, part in enumerate(self.images):
            name, differences = f"the frames of {part.name}" if part.name else "the frames", table[j, j]
            # Of the readings that fit about equally well, the one with the fewest repairs.
            fit = int(np.argmax(differences <= 1.2 * differences.min() + 0.1))
            fit *= self._beats(differences[fit], differences[0], j)
            own = self._own_small[j]
            contrast = np.abs(own - own.mean((1, 2), keepdims=True)).mean()
            excess = (differences[fit] - 2 * self._usual[j] - NOISE) / (contrast + 1e-6)
            unlike = f"{name.capitalize()} differ from the simulator's by {differences[0]:.0f} of 255 on average"
            if excess > OTHER_VIEW:
                report.problem(
                    "frames",
                    f"{unlike}, so they show another view or another scene. Place the simulator's camera as the "
                    f"recorded one, or go on with {option('tolerate', 'frames')}.",
                )
            elif fit:
                found.append(f"{name.capitalize()} are {_spelled(_READINGS[fit], 'and')}.")
            elif excess > UNLIKE or self._background_differs(j, contrast):
                report.doubt(f"{unlike}. They may have other lighting or another view, or start later in an episode.")
            else:
                report.checked.append(f"the view in {name}")
                hidden = [k for k in (1, 2, 3) if not self._beats(differences[0], differences[k], j)]
                if faults := [_READINGS[k][0] for k in hidden if _READINGS[k] != ("bgr",) or part.image_shape[2] == 3]:
                    report.unchecked.append(f"whether {name} are {_spelled(faults, 'or')}, which would look alike")
            prefix = f"{part.name}=" * (len(self.images) > 1)
            entries += [prefix + repair for repair in sorted(set(repairs[j]) ^ set(_READINGS[fit]))]
        if found:
            repair = f"Set {option('image_repairs', ','.join(entries))}." if entries else "Remove `image_repairs`."
            report.problem("frames", " ".join([*found, repair]))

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
