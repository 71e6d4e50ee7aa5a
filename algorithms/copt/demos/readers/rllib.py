"""RLlib's offline data: JSON batches, and Parquet with a row for each step or for each episode."""

import io
from binascii import a2b_base64
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import msgpack
import numpy as np

from copt.demos.archives import inflate
from copt.demos.dataset import end_to_end
from copt.demos.options import ReadOptions
from copt.demos.pickles import unpickle
from copt.demos.readers.columns import Columns, numbers
from copt.demos.readers.gather import gather
from copt.demos.readers.roles import assign_roles
from copt.demos.rows import Rows
from copt.errors import InputError, unknown

_PACKED = ("obs", "new_obs", "actions")


def read_batches(lines: Iterable[Mapping[str, Any]], options: ReadOptions) -> Rows:
    """One SampleBatch a line. A line may hold several episodes, or part of one."""
    return _join((_batch(line, options) for line in lines), options)


def read_episodes(table: Any, options: ReadOptions) -> Rows:
    """One msgpack cell for each episode, or for each chunk of one."""
    return _join((_chunk(cell) for batch in table.cells("item") for cell in batch), options)


def read_steps(table: Any, options: ReadOptions) -> Rows:
    table.decoders = {name: _unpack_all for name in _PACKED if name in table and table.holds_text(name)}
    return gather(Columns(table), _by_agent(table, options), by_episode=False)


def drop_rewrites(rows: Rows) -> None:
    """Without `output_max_rows_per_file`, RLlib writes everything so far again at each iteration. Keep one copy."""
    if rows.episode is None or rows.next_obs is None or not len(rows.obs) == len(rows.next_obs) == len(rows.action):
        return
    order = np.argsort(rows.episode, kind="stable")
    obs, next_obs, action = (_fingerprint(values)[order] for values in (rows.obs, rows.next_obs, rows.action))
    new_episode = np.r_[True, np.diff(rows.episode[order]) != 0]
    new_copy = new_episode | np.r_[True, obs[1:] != next_obs[:-1]]
    starts, copy = np.flatnonzero(new_copy), np.cumsum(new_copy) - 1
    last_row = np.flatnonzero(np.r_[new_episode[1:], True])[np.cumsum(new_episode) - 1]
    twin = starts[copy[last_row]] + np.arange(len(order)) - starts[copy]  # the same step in the episode's last copy
    repeated = (copy != copy[last_row]) & (twin <= last_row)
    repeated &= (obs == obs.take(twin, mode="clip")) & (action == action.take(twin, mode="clip"))
    if (dropped := np.logical_and.reduceat(repeated, starts)[copy]).any():
        rows.keep(np.sort(order[~dropped]))
        rows.notes.append(f"Dropped {dropped.sum()} steps that RLlib wrote more than once.")


def _fingerprint(values: np.ndarray) -> np.ndarray:
    """[N] uint32, equal for equal rows."""
    words = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return words @ (np.random.default_rng(0).integers(2**32, size=words.shape[1], dtype=np.uint32) | 1)


def _by_agent(columns: Mapping[str, Any], options: ReadOptions) -> ReadOptions:
    """Agents share an episode's id."""
    if "agent_index" in columns and "eps_id" in columns and not options.episode:
        return replace(options, episode=("eps_id", "agent_index"))
    return options


def _join(batches: Iterable[Mapping[str, Any]], options: ReadOptions) -> Rows:
    columns: dict[str, list[np.ndarray]] = {}
    for batch in map(Columns, filter(None, batches)):
        if not columns:
            options = _by_agent(batch, options)
            columns = {name: [] for names in assign_roles(batch, options).values() for name in names}
        for name, pieces in columns.items():
            pieces.append(np.asarray(batch[name]) if name == "eps_id" else numbers(batch[name], name))
    joined = {name: end_to_end(pieces, repr(name)) for name, pieces in columns.items()}
    return gather(Columns(joined), options, by_episode=False)


def _batch(line: Mapping[str, Any], options: ReadOptions) -> dict[str, Any]:
    if policies := line.get("policy_batches"):
        if options.subset is None and len(policies) > 1:
            raise InputError(f"There is data of several policies. Choose one with --subset: {', '.join(policies)}.")
        if (name := options.subset or next(iter(policies))) not in policies:
            raise unknown("policy", name, policies)
        line = policies[name]
    columns = dict(line)
    for name in _PACKED:
        if isinstance(cell := columns.get(name), str):
            columns[name] = unpickle(_pickles([cell]))
        elif isinstance(cell, list) and cell and isinstance(cell[0], str):
            columns[name] = _unpack_all(cell)
    return columns


def _pickles(cells: list[str]) -> io.BytesIO:
    """End to end. Each cell is base64 of LZ4 of a pickle."""
    import pyarrow as pa  # its decoder takes many small frames in one call

    return inflate(pa.CompressedInputStream(pa.BufferReader(b"".join(map(a2b_base64, cells))), "lz4"))


def _unpack_all(cells: list[str]) -> np.ndarray:
    """An array a cell. Pickles that differ from the first only in the array's own bytes need no unpickling."""
    stream = _pickles(cells)
    first, data = numbers(unpickle(stream), "a packed cell"), stream.getvalue()
    size, raw = stream.tell(), first.tobytes()
    if len(data) == size * len(cells) and 0 < (at := data.find(raw, 0, size)) == data.rfind(raw, 0, size):
        table, values = np.frombuffer(data, np.uint8).reshape(-1, size), np.s_[at : at + len(raw)]
        if first.flags.c_contiguous and not np.delete(table != table[0], values, axis=1).any():
            return table[:, values].copy().view(first.dtype).reshape(-1, *first.shape)
    return numbers([first, *(unpickle(_pickles([cell])) for cell in cells[1:])], "a packed column")


def _chunk(cell: bytes) -> dict[str, Any]:
    """The steps in a `SingleAgentEpisode`'s state. Its infos may hold pickles, and are skipped undecoded."""
    unpacker = msgpack.Unpacker(io.BytesIO(cell), strict_map_key=False, use_list=False, max_buffer_size=len(cell))
    state = {}
    for _ in range(unpacker.read_map_header()):
        key = unpacker.unpack()
        state[key] = unpacker.skip() if key in ("infos", "extra_model_outputs") else unpacker.unpack()
    if "observations" not in state:
        raise InputError("These are not single-agent episodes. Record one agent's, or use output_write_episodes=False.")
    action, reward = (_decode(state[key]["data"])[state[key]["lookback"] :] for key in ("actions", "rewards"))
    if not len(reward):
        return {}
    parts, start = Columns({"obs": _decode(state["observations"]["data"])}), state["observations"]["lookback"]
    steps = np.arange(len(reward), dtype=np.int32)
    return {
        **{name: values[start:-1] for name, values in parts.items()},
        **{f"new_{name}": values[start + 1 :] for name, values in parts.items()},
        "actions": action,
        "rewards": reward,
        "terminateds": (steps == steps[-1]) & bool(_decode(state["is_terminated"])),
        "eps_id": np.full(len(steps), hash(str(state["id_"]))),
        "t": steps + state["t_started"],
    }


def _decode(data: Any) -> Any:
    """msgpack-numpy's arrays, a list of them, or a list of dicts of them, with time as the first axis."""
    if isinstance(data, dict):
        return _decode([data])[0] if b"nd" in data else {key: _decode(value) for key, value in data.items()}
    if not isinstance(data, list | tuple):
        return data
    if len(set(map(type, data))) > 1:  # Python's numbers among NumPy's, as rewards often are
        return np.concatenate([_decode([step]) for step in data])
    if not data or not isinstance(data[0], dict):
        return np.asarray(data)
    if b"nd" not in data[0]:
        return {key: _decode([step[key] for step in data]) for key in data[0]}
    if len({step[b"type"] for step in data}) > 1:
        return np.concatenate([_decode([step]) for step in data])
    raw = np.frombuffer(b"".join([step[b"data"] for step in data]), data[0][b"type"])
    return raw.reshape(len(data), *data[0].get(b"shape", ()))
