"""Each format's layout: how to recognise it from the content, and what sets it apart from plain named columns."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from copt.demos.lazy import Stored
from copt.demos.options import ReadOptions
from copt.demos.readers import rllib
from copt.demos.readers.columns import (
    POSITION,
    Columns,
    first_leaf,
    is_list,
    natural_order,
    numbers,
    shape_of,
)
from copt.demos.readers.files import Content
from copt.demos.readers.gather import gather, note_empty
from copt.demos.readers.lerobot import read_lerobot
from copt.demos.readers.roles import NAMES, assign_roles, plain_name
from copt.demos.readers.streams import read_unaligned
from copt.demos.rows import MissingColumns, NoDemos, Rows
from copt.errors import unknown
from copt.spaces import Part

_NUMBERED = re.compile(r"[a-zA-Z_]*\d+")
_MOST_WRAPPED = 16


def read_rows(content: Content, options: ReadOptions) -> tuple[str, Rows]:
    """The name of the content's format, and its rows. They may lie under one key, as in `{"episodes": [...]}`."""
    name = options.format or next(name for name, layout in LAYOUTS.items() if layout.recognise(content))
    try:
        return content.kind if name == "table" else name, LAYOUTS[name].read(content, options)
    except MissingColumns:
        tree, found = content.tree, []
        for key in getattr(tree, "branches", tree) if isinstance(tree, Mapping) and len(tree) < _MOST_WRAPPED else ():
            if isinstance(first_leaf(tree[key]), Mapping):
                with suppress(MissingColumns):
                    found.append(read_rows(content._replace(tree=tree[key]), options))
        if len(found) != 1:
            raise
        return found[0]


def _has(content: Content, *keys: str) -> bool:
    return isinstance(content.tree, Mapping) and all(key in content.tree for key in keys)


def _table(content: Content, options: ReadOptions) -> Rows:
    """Named columns or keys, with a row for each step or for each episode."""
    if is_list(tree := content.tree) and len({shape_of(item)[1:] for item in tree}) == 1 and len(shape_of(tree)) > 2:
        return gather(Columns({"obs": list(tree)}), options, by_episode=True)  # an array for each episode
    if not isinstance(first_leaf(content.tree), Mapping):
        raise NoDemos("This is neither named columns, episodes, nor an (observations, actions) pair.")
    tree = {**content.tree["meta"], **content.tree["data"]} if _is_replay_buffer(content) else content.tree
    columns = Columns(_flat_steps(tree))
    lengths = next((columns[key] for key in ("lengths", "episode_lengths", "traj_lengths") if key in columns), None)
    if "episode_ends" in columns and (ends := numbers(columns["episode_ends"], "episode_ends")).dtype.kind in "iu":
        lengths = np.diff(ends, prepend=0)
    rows = read_unaligned(columns, options) or gather(columns, options, lengths=lengths, may_reset=True)
    rows.notes += getattr(tree, "notes", ())
    return rows


def _is_replay_buffer(content: Content) -> bool:
    """Diffusion Policy's layout."""
    return _has(content, "data", "meta") and "episode_ends" in content.tree["meta"]


def _flat_steps(episode: Any) -> Any:
    """An RLDS episode, with the columns of its `steps` beside its metadata."""
    if not isinstance(episode, Mapping) or "steps" not in getattr(episode, "branches", episode):
        return episode
    if not isinstance(first_leaf(steps := episode["steps"]), Mapping):
        return episode
    return {**{key: episode[key] for key in episode if key != "steps"}, **Columns(steps)}


def _episodes(named: Mapping[Any, Any], options: ReadOptions, may_reset: bool = False) -> Rows:
    """A dict or a group for each episode."""
    named = {name: _flat_steps(episode) for name, episode in named.items()}
    empty = {name: None for name, episode in named.items() if _is_empty(episode, options)}
    if len(empty) == len(named):
        empty.clear()  # so that the error says what is missing
    if not named:
        raise NoDemos("There are no episodes in the demonstrations.")
    columns = Columns([episode for name, episode in named.items() if name not in empty])
    rows = gather(columns, options, by_episode=True, may_reset=may_reset)
    note_empty(list(empty), rows.notes)
    return rows


def _is_empty(episode: Any, options: ReadOptions) -> bool:
    """Whether an attempt has no action, and at most its first observation."""
    if not isinstance(episode, Mapping):
        return not len(episode)

    def rows(role: str) -> Iterator[tuple[int, ...]]:
        usual = (
            *NAMES[role].split(),
            *(plain_name(re.split(r"[/*?]", name)[0]) for name in getattr(options, role) or ()),
        )
        columns = (Columns({"": episode[key]}) for key in episode if plain_name(str(key)).startswith(usual))
        return (column.form(name)[0][:1] for column in columns for name in column)

    if any(count != (0,) for count in rows("action")):
        return False
    return any(True for _ in rows("action")) or all(count <= (1,) for count in rows("obs"))


def _numbered(groups: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: groups[name] for name in sorted(groups, key=natural_order) if _NUMBERED.fullmatch(str(name))}


def _is_numbered(content: Content) -> bool:
    if content.kind not in ("hdf5", "pickle", "json", "zarr", "matlab") or not isinstance(content.tree, Mapping):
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
    spaces: dict[str, Any] = {}  # storage loses the order of a Dict's keys, and encodes images
    if (data / "metadata.json").is_file():
        metadata, position = json.loads((data / "metadata.json").read_bytes()), POSITION * (content.kind == "hdf5")
        for name in ("observation", "action"):
            spaces |= _space_leaves(json.loads(metadata.get(f"{name}_space", "{}")), f"{name}s", position)
    if content.kind == "hdf5":
        return gather(Columns(list(_numbered(content.tree).values()), order=spaces), options, by_episode=True)
    # One episode in T+1 rows: in the last, all but the observation is padding.
    table = content.tree
    given = {name: table[name][:-1] for name in table if name.startswith(("actions", "rewards", "term", "trunc"))}
    for name, space in spaces.items():
        if space.get("type") == "Box" and Part(shape=tuple(space["shape"]), dtype=space["dtype"]).is_image:
            frames = partial(_shaped_cells, table, name, space["shape"])
            given[name] = Stored.of_frames((len(table["rewards"]), *space["shape"]), frames)
    return gather(Columns(table, given, spaces), options, by_episode=False, lengths=len(given["rewards"]))


def _shaped_cells(table: Any, name: str, shape: list[int]) -> Iterator[Any]:
    return (cell if isinstance(cell, bytes) else np.reshape(cell, shape) for cell in table[name])


def _space_leaves(space: dict[str, Any], path: str, position: str) -> dict[str, Any]:
    if isinstance(members := space.get("subspaces"), list):
        members = {f"{position}{i}": member for i, member in enumerate(members)}
    if members is None:
        return {path: space}
    return {
        name: leaf for key in members for name, leaf in _space_leaves(members[key], f"{path}/{key}", position).items()
    }


def _is_robomimic(content: Content) -> bool:
    demos = content.tree["data"] if content.kind == "hdf5" and _has(content, "data") else None
    return isinstance(demos, Mapping) and _is_numbered(content._replace(tree=demos))


def _robomimic(content: Content, options: ReadOptions) -> Rows:
    demos = content.tree["data"]
    if options.subset is None:
        return _episodes(_numbered(demos), options)
    masks = content.tree.get("mask", {})
    if options.subset not in masks:
        raise unknown("mask", options.subset, masks)
    names = sorted((name.decode() for name in masks[options.subset][:]), key=natural_order)
    return _episodes({name: demos[name] for name in names}, options)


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
    return gather(Columns(columns, order=sorted(columns, key=natural_order)), options, by_episode=True)


def _is_imitation(content: Content) -> bool:
    first = first_leaf(content.tree)
    return isinstance(first, Mapping) and "terminal" in first and ("acts" in first or "indices" in first)


def _imitation(content: Content, options: ReadOptions) -> Rows:
    if not _has(content, "indices"):
        tree = [content.tree] if isinstance(content.tree, dict) else content.tree
        return gather(Columns(tree), options, by_episode=True)
    columns = Columns(content.tree)
    cuts = numbers(columns["indices"], "indices").astype(int)
    acted = "acts" in columns and not options.ignores_actions
    ends = np.r_[cuts, len(columns["acts"]) if acted else len(columns["obs"]) - len(cuts) - 1]
    done = np.zeros(ends[-1], bool)
    done[ends - 1] = columns["terminal"]
    return gather(
        Columns(content.tree, {"terminal": done}), options, by_episode=False, lengths=np.diff(ends, prepend=0)
    )


def _is_rllib(content: Content) -> bool:
    if content.kind == "json":
        line = first_leaf(content.tree)
        return isinstance(line, dict) and line.get("type") in ("SampleBatch", "MultiAgentBatch")
    is_table = content.kind in ("parquet", "arrow")
    return is_table and (
        list(content.tree) == ["item"] or _has(content, "eps_id", "actions") or _has(content, "eps_id", "new_obs")
    )


def _rllib(content: Content, options: ReadOptions) -> Rows:
    if content.kind == "json":
        return rllib.read_batches([content.tree] if isinstance(content.tree, dict) else content.tree, options)
    return (rllib.read_episodes if "item" in content.tree else rllib.read_steps)(content.tree, options)


def _is_drq(content: Content) -> bool:
    """RLDS has the same columns, but its dummy action is the last."""
    file = content.tree
    is_like = content.kind == "npz" and _has(content, "observation", "reward", "discount")
    return is_like and not ("is_last" in file and ("action" not in file or np.any(file["action"][0])))


def _drq(content: Content, options: ReadOptions) -> Rows:
    """Row t holds the action and reward that led to observation t, so row 0's are dummies."""
    if "is_last" in (file := content.tree) and options.ignores_actions:  # only they tell this layout from RLDS
        return _table(content, options)
    steps = {name: file[name][1:] for name in ("action", "reward", "is_first", "is_last") if name in file}
    steps["terminated"] = file["discount"][1:] == 0
    return gather(Columns(file, steps), options, by_episode=False, lengths=len(steps["reward"]))


def _is_copt_ail(content: Content) -> bool:
    if not is_list(content.tree) or len(content.tree) != 4:
        return False
    states, actions, rewards = map(shape_of, content.tree[1:])
    return len(states) == 3 and states[:2] == actions[:2] == rewards[:2] and rewards[2:] in ((), (1,))


def _copt_ail(content: Content, options: ReadOptions) -> Rows:
    pixels, obs, action, reward = content.tree
    if not any(np.any(episode[0]) for episode in reward):  # ROT logs a reward before the step, and loses the last
        reward = [np.roll(episode, -1, axis=0) for episode in reward]
    columns = {"obs": list(obs), "action": action, "reward": reward}
    rows = gather(
        Columns(columns | ({"pixels": pixels} if len(shape_of(pixels)) == 5 else {})), options, by_episode=True
    )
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
    obs = list(tree[0]) if isinstance(tree[0], tuple) else tree[0]
    return gather(Columns({"obs": obs, "action": tree[1]}), options, may_reset=True)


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
        episodes = _numbered(content.tree)
        if _has(content._replace(tree=next(iter(episodes.values()))), "env_states", "success"):  # ManiSkill's verdict
            episodes = {name: {**one, "success": np.any(one.get("success", True))} for name, one in episodes.items()}
        return _episodes(episodes, options)
    item = next(
        (item for item in map(_flat_steps, content.tree[:100]) if not _is_empty(item, options)), content.tree[0]
    )
    roles = assign_roles(first := Columns(item), options)
    axes = {role: max(len(first.form(name)[0]) for name in names) for role, names in roles.items()}
    counts = {first.form(name)[0][:1] for name in (*roles["obs"], *roles.get("action", ()))} - {()}
    if counts and max(counts)[0] - min(counts)[0] > 1 and axes.get("action", 0) < 2:
        axes["obs"] = 1  # a step, whose image has no more to do with its action than its state has
    if all(
        len(first.form(name)[0]) == 3
        and Part(shape=first.form(name)[0]).image_shape[2] <= 4
        and first.form(name)[1] == np.uint8
        for name in roles["obs"]
    ):
        axes["obs"] = 1
    is_episode = (
        axes.get("action", 1) > 0 and (axes["obs"] > 1 or axes.get("reward", 0) > 0) and axes.get("reward") != 0
    )
    if is_episode or is_list(item):
        return _episodes(dict(enumerate(content.tree)), options, may_reset=True)
    return gather(Columns(content.tree), options, by_episode=False, may_reset=True)


class Layout(NamedTuple):
    """How to tell a format from the others, and how to read it."""

    recognise: Callable[[Content], bool]
    read: Callable[[Content, ReadOptions], Rows]


LAYOUTS = {
    "minari": Layout(_is_minari, _minari),
    "robomimic": Layout(_is_robomimic, _robomimic),
    "d3rlpy": Layout(
        lambda c: _has(c, "columns", "num_episodes") or _has(c, "terminals", "episode_terminals"), _d3rlpy
    ),
    "d4rl": Layout(lambda c: c.kind == "hdf5" and _has(c, "observations", "actions", "terminals"), _table),
    "rllib": Layout(_is_rllib, _rllib),
    "imitation": Layout(_is_imitation, _imitation),
    "lerobot": Layout(
        lambda c: c.kind in ("parquet", "arrow") and _has(c, "episode_index", "frame_index"), read_lerobot
    ),
    "drq": Layout(_is_drq, _drq),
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
