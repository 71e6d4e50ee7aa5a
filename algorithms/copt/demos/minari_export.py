"""Writes demonstrations as a Minari dataset."""

import json
import tempfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from copt.demos.dataset import Demos
from copt.errors import InputError
from copt.spaces import Spaces

MINARI_VERSION = "0.5.0"  # the oldest release with this layout; Minari refuses versions newer than itself


def write_minari(demos: Demos, folder: Path, spaces: Spaces | None = None) -> list[str]:
    """Create `folder`, whose name becomes the dataset's id. Returns what the user should know about the result."""
    episodes, notes = demos.episodes, []
    if not demos.num_transitions:
        raise InputError("Minari needs the observation after each step, and no step here has one.")
    if missing := int((~episodes.has_final).sum()):
        notes.append(f"Left out the last step of {missing} episode(s): Minari needs the observation after each step.")
    if episodes.reward is None:
        notes.append("Wrote rewards of 0: Minari needs rewards, and the demonstrations have none.")
    if spaces is None:
        notes.append("The action space is the range of the recorded actions. Give --env for the real one.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:  # a failure leaves no half dataset
        data = Path(scratch, "dataset", "data")
        data.mkdir(parents=True)
        count = _write_episodes(demos, data / "main_data.hdf5")
        unbounded = np.full(demos.obs_dim, np.inf)
        metadata = {
            "dataset_id": folder.absolute().name,
            "minari_version": MINARI_VERSION,
            "data_format": "hdf5",
            "total_episodes": count,
            "total_steps": demos.num_transitions,
            "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
            "observation_space": json.dumps(_box(-unbounded, unbounded)),
            "action_space": json.dumps(_action_space(episodes.action, spaces)),
        }
        (data / "metadata.json").write_text(json.dumps(metadata))
        data.parent.replace(folder)
    return notes


def _write_episodes(demos: Demos, path: Path) -> int:
    count = 0
    with h5py.File(path, "w", track_order=True) as file:
        for episode, terminated in zip(demos.episodes, demos.likely_terminated(), strict=True):
            if not (steps := len(episode.obs) - 1):
                continue
            last = np.arange(steps) == steps - 1
            terminations = last & (terminated and steps == len(episode.action))
            group = file.create_group(f"episode_{count}")
            group.attrs.update(id=count, total_steps=steps)
            group["observations"], group["actions"] = episode.obs, episode.action[:steps]
            group["rewards"] = np.zeros(steps) if episode.reward is None else episode.reward[:steps].astype(np.float64)
            group["terminations"], group["truncations"] = terminations, last & ~terminations
            count += 1
    return count


def _action_space(action: np.ndarray, spaces: Spaces | None) -> dict[str, Any]:
    if action.ndim == 1:
        start, stop = (0, spaces.choices) if spaces else (min(int(action.min()), 0), int(action.max()) + 1)
        return {"type": "Discrete", "dtype": "int64", "start": start, "n": stop - start}
    return _box(spaces.low, spaces.high) if spaces else _box(np.nanmin(action, 0), np.nanmax(action, 0))


def _box(low: Any, high: Any) -> dict[str, Any]:
    bounds = {"low": [float(bound) for bound in low], "high": [float(bound) for bound in high]}
    return {"type": "Box", "dtype": "float32", "shape": [len(low)], **bounds}
