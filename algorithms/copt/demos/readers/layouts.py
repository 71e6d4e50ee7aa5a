"""Each format's layout: how to recognise it from the content, and what sets it apart from plain named columns."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from copt.demos.cutting import Rows
from copt.demos.options import ReadOptions
from copt.demos.readers import rllib
from copt.demos.readers.columns import Columns, first_leaf, is_list, natural_order, numbers, overlay, shape_of
from copt.demos.readers.files import Content
from copt.demos.readers.gather import gather
from copt.demos.readers.roles import NoDemos, assign_roles
from copt.errors import InputError, unknown

_NUMBERED = re.compile(r"[a-zA-Z_]*\d+")


def _has(content: Content, *keys: str) -> bool:
    return isinstance(content.tree, Mapping) and all(key in content.tree for key in keys)


def _table(content: Content, options: ReadOptions) -> Rows:
    """Named columns or keys, with a row for each step or for each episode."""
    columns = Columns(content.tree)
    if not isinstance(first_leaf(content.tree), Mapping):
        raise NoDemos("This is neither named columns, episodes, nor an (observations, actions) pair.")
    lengths = next((columns[key] for key in ("lengths", "episode_lengths", "traj_lengths") if key in columns), None)
    if "episode_ends" in columns and (ends := numbers(columns["episode_ends"], "episode_ends")).dtype.kind in "iu":
        lengths = np.diff(ends, prepend=0)
    return gather(columns, options, lengths=lengths, may_reset=True)


def _episodes(episodes: Any, options: ReadOptions) -> Rows:
    if not len(episodes):
        raise InputError("There are no episodes in the demonstrations.")
    return gather(Columns(episodes), options, by_episode=True)


def _numbered(groups: Mapping[Any, Any]) -> list[Any]:
    return [groups[name] for name in sorted(groups, key=natural_order) if _NUMBERED.fullmatch(str(name))]


def _is_numbered(content: Content) -> bool:
    if content.kind not in ("hdf5", "pickle", "json") or not isinstance(content.tree, Mapping):
        return False
    name = next((name for name in content.tree if _NUMBERED.fullmatch(str(name))), None)
    return name is not None and isinstance(content.tree[name], Mapping)


def _is_minari(content: Content) -> bool:
    if content.kind == "hdf5":
        return _has(content, "episode_0") and "terminations" in content.tree["episode_0"]
    stored_apart = content.path.stem == "part-0" and content.path.absolute().parent.name.isdigit()
    return stored_apart and _has(content, "rewards", "terminations", "truncations")


def _minari(content: Content, options: ReadOptions) -> Rows:
    data = content.path.absolute().parents[content.kind != "hdf5"]
    # Storage loses the order of a Dict's keys. The metadata has it, and an overlay lists its last layer's keys first.
    order: dict[str, Any] = {}
    if (data / "metadata.json").is_file():
        metadata = json.loads((data / "metadata.json").read_bytes())
        for name in ("observation", "action"):
            order |= dict.fromkeys(_space_leaves(json.loads(metadata.get(f"{name}_space", "{}")), f"{name}s"))
    columns = Columns(_numbered(content.tree)) if content.kind == "hdf5" else content.tree
    order = {name: None for name in order if name in columns}
    if content.kind == "hdf5":
        return gather(overlay(columns, order), options, by_episode=True)
    # One episode in T+1 rows: in the last, all but the observation is padding.
    steps = {name: columns[name][:-1] for name in columns if name.startswith(("actions", "rewards", "term", "trunc"))}
    return gather(overlay(steps, columns, order), options, by_episode=False, lengths=len(steps["rewards"]))


def _space_leaves(space: dict[str, Any], path: str) -> list[str]:
    if space.get("type") != "Dict":
        return [path]
    return [leaf for key, member in space["subspaces"].items() for leaf in _space_leaves(member, f"{path}/{key}")]


def _robomimic(content: Content, options: ReadOptions) -> Rows:
    demos = content.tree["data"]
    if options.subset is None:
        return _episodes(_numbered(demos), options)
    masks = content.tree.get("mask", {})
    if options.subset not in masks:
        raise unknown("mask", options.subset, masks)
    names = sorted((name.decode() for name in masks[options.subset][:]), key=natural_order)
    return _episodes([demos[name] for name in names], options)


def _d3rlpy(content: Content, options: ReadOptions) -> Rows:
    file = content.tree
    if "num_episodes" not in file:  # version 1 copies `terminals` where it was told nothing of time limits
        untold = np.array_equal(file["terminals"], file["episode_terminals"])
        return _table(content, replace(options, done=options.done or "terminals") if untold else options)
    columns: dict[str, Any] = {}
    for name in file:  # <column>_0, or <column>_0_<j> for the members of a tuple
        if match := re.fullmatch(r"(observations|actions|rewards|terminated)_0(_\d+)?", name):
            column, member = match[1], match[2] or ""
            columns[column + member] = [file[f"{column}_{i}{member}"] for i in range(int(file["num_episodes"]))]
    return _episodes({name: columns.pop(name) for name in sorted(columns, key=natural_order)}, options)


def _is_imitation(content: Content) -> bool:
    first = first_leaf(content.tree)
    return isinstance(first, Mapping) and "acts" in first and "terminal" in first


def _imitation(content: Content, options: ReadOptions) -> Rows:
    if not _has(content, "indices"):
        return _episodes([content.tree] if isinstance(content.tree, dict) else content.tree, options)
    columns = Columns(content.tree)
    ends = np.r_[numbers(columns["indices"], "indices").astype(int), len(columns["acts"])]
    done = np.zeros(ends[-1], bool)
    done[ends - 1] = columns["terminal"]
    return gather(overlay({"terminal": done}, columns), options, by_episode=False, lengths=np.diff(ends, prepend=0))


def _is_rllib(content: Content) -> bool:
    if content.kind == "json":
        line = first_leaf(content.tree)
        return isinstance(line, dict) and line.get("type") in ("SampleBatch", "MultiAgentBatch")
    is_table = content.kind in ("parquet", "arrow")
    return is_table and (list(content.tree) == ["item"] or _has(content, "eps_id", "actions"))


def _rllib(content: Content, options: ReadOptions) -> Rows:
    if content.kind == "json":
        return rllib.read_batches([content.tree] if isinstance(content.tree, dict) else content.tree, options)
    return (rllib.read_episodes if "item" in content.tree else rllib.read_steps)(content.tree, options)


def _lerobot(content: Content, options: ReadOptions) -> Rows:
    states = tuple(name for name in ("observation.state", "observation.environment_state") if name in content.tree)
    return gather(content.tree, replace(options, obs=options.obs or states or None), by_episode=False)


def _drq(content: Content, options: ReadOptions) -> Rows:
    """Row t holds the action and reward that led to observation t, so row 0's are dummies."""
    file = content.tree
    steps = {name: file[name][1:] for name in ("action", "reward", "is_first", "is_last") if name in file}
    steps["terminated"] = file["discount"][1:] == 0
    return gather(overlay(steps, Columns(file)), options, by_episode=False, lengths=len(steps["action"]))


def _is_copt_ail(content: Content) -> bool:
    if not is_list(content.tree) or len(content.tree) != 4:
        return False
    states, actions, rewards = map(shape_of, content.tree[1:])
    return len(states) == 3 and states[:2] == actions[:2] == rewards[:2] and rewards[2:] in ((), (1,))


def _copt_ail(content: Content, options: ReadOptions) -> Rows:
    _pixels, obs, action, reward = content.tree
    if not any(np.any(episode[0]) for episode in reward):  # ROT logs a reward before the step, and loses the last
        reward = [np.roll(episode, -1, axis=0) for episode in reward]
    rows = gather({"obs": obs, "action": action, "reward": reward}, options, by_episode=True)
    if options.action_repeat is None:
        rows.notes.append("Such files are usually recorded at action repeat 2, and do not say. The check can tell.")
    return rows


def _is_pair(node: Any) -> bool:
    return (
        is_list(node) and len(node) == 2 and all(map(shape_of, node[:1])) and not isinstance(first_leaf(node[1]), dict)
    )


def _pairs(content: Content, options: ReadOptions) -> Rows:
    """One (observations, actions) pair, or a list of them."""
    tree = content.tree
    # Two items are two pairs if each holds things unlike each other, and otherwise one pair of two episodes.
    if len(tree) != 2 or (_is_pair(tree[0]) and (isinstance(tree[0], tuple) or _unlike(*tree[0]))):
        tree = list(zip(*tree, strict=True))
    return gather(Columns({"obs": tree[0], "action": tree[1]}), options)


def _unlike(left: Any, right: Any) -> bool:
    return shape_of(left)[1:] != shape_of(right)[1:]


def _is_pairs(content: Content) -> bool:
    tree = content.tree
    if not is_list(tree) or not len(tree) or isinstance(tree[0], Mapping) or isinstance(first_leaf(tree[-1]), Mapping):
        return False
    return _is_pair(tree) or _is_pair(tree[0])


def _is_episodes(content: Content) -> bool:
    return _is_numbered(content) or (is_list(content.tree) and isinstance(first_leaf(content.tree), Mapping))


def _episode_list(content: Content, options: ReadOptions) -> Rows:
    """Episode dicts in a list or under numbered keys; or step dicts, in one list or in one for each episode."""
    if isinstance(content.tree, Mapping):
        return _episodes(_numbered(content.tree), options)
    columns = Columns(content.tree)
    first = Columns(content.tree[0])
    roles = assign_roles(first, options)
    axes = {role: max(len(shape_of(first[name])) for name in names) for role, names in roles.items()}
    is_episode = axes["action"] > 0 and (axes["obs"] > 1 or axes.get("reward", 0) > 0) and axes.get("reward") != 0
    return gather(columns, options, by_episode=is_episode or is_list(content.tree[0]), may_reset=True)


class Layout(NamedTuple):
    recognise: Callable[[Content], bool]
    read: Callable[[Content, ReadOptions], Rows]


LAYOUTS = {
    "minari": Layout(_is_minari, _minari),
    "robomimic": Layout(
        lambda c: c.kind == "hdf5" and _has(c, "data") and isinstance(c.tree["data"], Mapping), _robomimic
    ),
    "d3rlpy": Layout(
        lambda c: _has(c, "columns", "num_episodes") or _has(c, "terminals", "episode_terminals"), _d3rlpy
    ),
    "d4rl": Layout(lambda c: c.kind == "hdf5" and _has(c, "observations", "actions", "terminals"), _table),
    "rllib": Layout(_is_rllib, _rllib),
    "imitation": Layout(_is_imitation, _imitation),
    "lerobot": Layout(lambda c: c.kind in ("parquet", "arrow") and _has(c, "episode_index", "frame_index"), _lerobot),
    "drq": Layout(lambda c: c.kind == "npz" and _has(c, "observation", "action", "reward", "discount"), _drq),
    "stable-baselines": Layout(lambda c: _has(c, "obs", "actions", "episode_starts"), _table),
    "iq-learn": Layout(
        lambda c: _has(c, "states", "next_states", "actions", "lengths"),
        lambda c, options: gather(Columns(c.tree), options, by_episode=True, lengths=c.tree["lengths"]),
    ),
    "copt-ail": Layout(_is_copt_ail, _copt_ail),
    "pairs": Layout(_is_pairs, _pairs),
    "episodes": Layout(_is_episodes, _episode_list),
    "table": Layout(lambda _: True, _table),
}
"""Tried in this order."""
