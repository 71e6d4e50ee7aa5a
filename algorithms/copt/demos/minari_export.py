"""Writes demonstrations as a Minari dataset."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from copt.demos.dataset import Demos
from copt.demos.readers.columns import POSITION
from copt.errors import InputError
from copt.spaces import Part, Spaces

MINARI_VERSION = "0.5.0"  # the oldest release with this layout; Minari refuses versions newer than itself
_NAMESPACE = "namespace_metadata.json"


def write_minari(demos: Demos, folder: Path, spaces: Spaces | None = None) -> list[str]:
    """Create the dataset `folder`. Returns what the user should know about the result."""
    episodes, notes = (demos := demos.as_recorded()).episodes, []
    if not demos.has_actions:
        raise InputError("Minari needs actions, and these demonstrations have none. Use --to copt.")
    if not demos.num_transitions:
        raise InputError("Minari needs the observation after each step, and no step here has one.")
    if missing := int((~episodes.has_final).sum()):
        notes.append(f"Left out the last step of {missing} episode(s): Minari needs the observation after each step.")
    if episodes.reward is None:
        notes.append("Wrote rewards of 0: Minari needs rewards, and the demonstrations have none.")
    if spaces is None:
        notes.append("The action space is the range of the recorded actions. Give --env for the real one.")
    parts = demos.parts
    if not parts or (spaces is None and all(part.shape == () and not part.choices for part in parts)):
        parts = (Part(shape=(demos.obs_dim,)),) * bool(demos.obs_dim)  # a table's header names entries, not arrays
    parts += () if episodes.frames is None else demos.images
    folder, root = folder.resolve(), _root(folder.resolve())
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:  # a failure leaves no half dataset
        data = Path(scratch, "dataset", "data")
        data.mkdir(parents=True)
        count = _write_episodes(demos, parts, data / "main_data.hdf5")
        metadata = {
            "dataset_id": folder.relative_to(root).as_posix(),
            "minari_version": MINARI_VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "total_episodes": count,
            "total_steps": demos.num_transitions,
            "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
            "observation_space": json.dumps(_observation_space(parts)),
            "action_space": json.dumps(_action_space(episodes.action, spaces)),
        }
        (data / "metadata.json").write_text(json.dumps(metadata))
        data.parent.replace(folder)
    for namespace in folder.relative_to(root).parents[:-1]:
        if not (marker := root / namespace / _NAMESPACE).exists():
            marker.write_text("{}")
    return notes


def _root(folder: Path) -> Path:
    """Where the dataset's id starts. Minari lists a dataset only if its id is its path below Minari's own folder."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    if root in folder.parents:
        return root
    return next(parent for parent in folder.parents if not (parent / _NAMESPACE).exists())


def _observation_space(parts: Sequence[Part], depth: int = 0) -> dict[str, Any]:
    if len((part := parts[0]).path) > depth:
        keys = dict.fromkeys(part.path[depth] for part in parts)
        members = {key: _observation_space([one for one in parts if one.path[depth] == key], depth + 1) for key in keys}
        if list(members) == list(range(len(members))):
            return {"type": "Tuple", "subspaces": list(members.values())}
        return {"type": "Dict", "subspaces": members}
    if part.choices and part.shape == ():
        return {"type": "Discrete", "dtype": "int64", "start": part.starts[0], "n": part.choices[0]}
    if part.choices:
        nvec, start = (np.reshape(values, part.shape).tolist() for values in (part.choices, part.starts))
        return {"type": "MultiDiscrete", "dtype": "int64", "nvec": nvec, "start": start}
    dtype = _stored_type(part)
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (np.full(part.shape, limit).tolist() for limit in limits)
    return {"type": "Box", "dtype": dtype.name, "shape": part.shape, "low": low, "high": high}


def _stored_type(part: Part) -> np.dtype:
    return np.dtype("int8" if part.dtype == "bool" else part.dtype)


def _unpacked(obs: np.ndarray, part: Part) -> np.ndarray:
    """The part's own values, from its columns of packed observations."""
    if part.choices:
        hot = np.split(obs, np.cumsum(part.choices)[:-1], axis=1)
        obs = np.column_stack([columns.argmax(axis=1) for columns in hot]) + part.starts
    if part.is_image and part.channels_first:
        obs = np.moveaxis(obs.reshape(len(obs), *part.image_shape), -1, 1)
    return obs.reshape(len(obs), *part.shape).astype(_stored_type(part))


def _write_episodes(demos: Demos, parts: Sequence[Part], path: Path) -> int:
    names = [
        "/".join(f"{POSITION}{key}" if type(key) is int else str(key) for key in ("observations", *part.path))
        for part in parts
    ]
    edges = np.cumsum([part.width for part in parts])[:-1]
    count = 0
    with h5py.File(path, "w", track_order=True) as file:
        for episode, terminated in zip(demos.episodes, demos.likely_terminated(), strict=True):
            if not (steps := len(episode.obs) - 1):
                continue
            last = np.arange(steps) == steps - 1
            terminations = last & (terminated and steps == len(episode.action))
            group = file.create_group(f"episode_{count}")
            group.attrs.update(id=count, total_steps=steps)
            rows = episode.obs if episode.frames is None else np.c_[episode.obs, episode.frames]
            for name, part, columns in zip(names, parts, np.split(rows, edges, axis=1), strict=True):
                group[name] = _unpacked(columns, part)
            group["actions"] = episode.action[:steps]
            group["rewards"] = np.zeros(steps) if episode.reward is None else episode.reward[:steps].astype(np.float64)
            group["terminations"], group["truncations"] = terminations, last & ~terminations
            count += 1
    return count


def _action_space(action: np.ndarray, spaces: Spaces | None) -> dict[str, Any]:
    if spaces and spaces.branches:
        return {"type": "MultiDiscrete", "dtype": "int64", "nvec": spaces.branches, "start": [0] * len(spaces.branches)}
    if action.ndim == 1:
        start, stop = (0, spaces.choices) if spaces else (min(int(action.min()), 0), int(action.max()) + 1)
        return {"type": "Discrete", "dtype": "int64", "start": start, "n": stop - start}
    return _box(spaces.low, spaces.high) if spaces else _box(np.nanmin(action, 0), np.nanmax(action, 0))


def _box(low: Any, high: Any) -> dict[str, Any]:
    bounds = {"low": [float(bound) for bound in low], "high": [float(bound) for bound in high]}
    return {"type": "Box", "dtype": "float32", "shape": [len(low)], **bounds}
