"""Lays a file's observation columns out as the environment's, by name wherever both sides have names."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from copt.spaces import Part

ROLE_WORDS = {"obs", "observation", "observations", "state", "states"}

Columns = list[np.ndarray]
"""For each part of the environment's observation, the file's columns that hold it. None do if it is missing."""


class Mismatch(Exception):
    """The file's observations cannot be laid out as the environment's. The message says why."""


class Match(NamedTuple):
    """Where a file holds each part of the environment's observation."""

    columns: Columns
    by_name: bool
    unused: tuple[str, ...] = ()
    """The file's parts that the environment does not observe."""


def match_parts(
    stored: Sequence[Part], width: int, wanted: Sequence[Part], *, ordered: bool = False, filmed: bool = False
) -> Match:
    """Find the parts `wanted` in a file of `width` columns, whose own parts are `stored` (none if it has no names).

    Names decide. Columns are taken in the file's order only where names cannot: either side has none, the user has
    put them in order (`ordered`), or they name the entries of arrays, as a table's header does.

    Parts may be missing, and all of them if the file is `filmed`, unless it has columns that could be those parts
    under another name.
    """
    if not wanted or (filmed and not width):
        return Match([np.arange(0)] * len(wanted), True, tuple(part.name for part in stored))
    named = any(part.path for part in stored) and sum(part.width for part in stored) == width
    if not named or not any(part.path for part in wanted):
        return Match(_in_order(width, wanted), by_name=False)
    places = np.split(np.arange(width), np.cumsum([part.width for part in stored])[:-1])
    members = _members(stored, wanted)
    found = [np.concatenate([np.arange(0), *(places[i] for i in group)]) for group in members]
    spare = sorted(set(range(len(stored))).difference(*members))
    absent = [j for j, group in enumerate(members) if not group]
    guessed = False

    def spread(i: int, over: list[int]) -> None:
        with suppress(Mismatch):
            for j, columns in zip(over, _in_order(stored[i].width, [wanted[j] for j in over]), strict=True):
                found[j] = places[i][columns]
                absent.remove(j)
            spare.remove(i)

    for i in list(spare):  # one array may hold all the parts beneath its path, as a Tuple of equal arrays does
        depth = len(stored[i].path)
        if depth and (
            beneath := [j for j in absent if words(replace(wanted[j], path=wanted[j].path[:depth])) == words(stored[i])]
        ):
            spread(i, beneath)
    # A part called just `state`, as LeRobot's is, holds whatever has no name of its own.
    if absent and len(rest := [i for i in spare if set(words(stored[i])) <= ROLE_WORDS]) == 1:
        guessed = len(absent) > 1
        spread(rest[0], list(absent))
        if filmed and len(fitting := [j for j in absent if wanted[j].width == stored[rest[0]].width]) == 1:
            spread(rest[0], fitting)
    lacking = [part for columns, part in zip(found, wanted, strict=True) if len(columns) not in _widths(part)]
    numbers = any(all("".join(words(part)).isdecimal() for part in side) for side in (stored, wanted))
    left = [stored[i] for i in spare]
    unclear = numbers or (ordered and left) or any(set(words(part)) <= ROLE_WORDS for part in left)
    unclear = unclear or could_hold(left, [part.width for part in lacking])
    if not lacking or (len(lacking) == len(absent) < len(wanted) + filmed and not unclear):
        for part, group in zip(wanted, members, strict=True):
            if group:
                _require_shape(stored[group[0]], part)
        return Match(found, not guessed, tuple(stored[i].name for i in spare))

    entries = len(stored) > len(wanted) and all(part.shape == () for part in stored)
    if ordered or numbers or entries:
        in_order = _in_order(width, wanted)
        if numbers or all(np.isin(own, placed).all() for own, placed in zip(found, in_order, strict=True)):
            return Match(in_order, by_name=False)
    raise Mismatch(
        f"The file has no match for {described(lacking)} of the environment's observation. The file's parts are "
        f"{described(stored)}."
    )


def could_hold(parts: Sequence[Part], widths: Sequence[int]) -> bool:
    """Whether one of the parts, all of them, or some that are single columns could be an array of such a width."""
    own, singles = [part.width for part in parts], sum(part.width == 1 for part in parts)
    return bool(own) and any(width in (*own, sum(own)) or width <= singles for width in (*widths, sum(widths)))


def packed(obs: np.ndarray, columns: Columns, wanted: Sequence[Part]) -> np.ndarray:
    """The file's rows as the environment's, with its discrete parts one-hot."""
    if all(len(held) == part.width for held, part in zip(columns, wanted, strict=True)):
        order = np.concatenate([np.arange(0), *columns])
        return obs if np.array_equal(order, np.arange(obs.shape[1])) else obs.take(order, axis=1)
    pieces = [
        obs[:, held] if len(held) == part.width else _one_hot(obs[:, held], part)
        for held, part in zip(columns, wanted, strict=True)
    ]
    return np.concatenate(pieces, axis=1)


def described(parts: Sequence[Part], most: int = 20) -> str:
    """Names with their sizes, as in `joints (7), goal (3)`."""
    listed = ", ".join(f"{part.name or 'obs'} ({prod(part.shape)})" for part in parts[:most])
    return listed + (f" and {len(parts) - most} more" if len(parts) > most else "")


def _one_hot(values: np.ndarray, part: Part) -> np.ndarray:
    pieces = []
    for column, count, start in zip(values.T, part.choices, part.starts, strict=True):
        hot = column[:, None] == start + np.arange(count)
        if (invalid := np.isfinite(column) & ~hot.any(1)).any():
            raise Mismatch(
                f"The part {part.name or 'obs'} takes the whole numbers {start} to {start + count - 1}, but the file "
                f"has {column[invalid][0]:g}."
            )
        pieces.append(np.where(np.isfinite(column)[:, None], hot, np.float32("nan")))
    return np.concatenate(pieces, axis=1)


def _widths(part: Part) -> tuple[int, int]:
    """The columns that a file may give to a part: as the environment returns it, or one-hot."""
    return prod(part.shape), part.width


def _in_order(width: int, wanted: Sequence[Part]) -> Columns:
    layouts = list(zip(*map(_widths, wanted), strict=True))
    for widths in layouts:
        if sum(widths) == width:
            return np.split(np.arange(width), np.cumsum(widths)[:-1])
    parts = f": {described(wanted)}" if len(wanted) > 1 else ""
    raise Mismatch(f"Observations have {width} columns, but the environment has {sum(layouts[0])}{parts}.")


def _require_shape(stored: Part, wanted: Part) -> None:
    ours, theirs = ([size for size in part.shape if size > 1] for part in (stored, wanted))
    if len(ours) > 1 and len(theirs) > 1 and ours != theirs:
        raise Mismatch(f"The part {wanted.name} has the shape {wanted.shape}, but the file's has {stored.shape}.")


class _Claim(NamedTuple):
    """A stored part whose name contains a wanted part's, with the words around it."""

    stored: int
    before: tuple[str, ...]
    after: tuple[str, ...]


def _members(stored: Sequence[Part], wanted: Sequence[Part]) -> list[list[int]]:
    """For each wanted part, the stored parts that bear its name: one array, or entries such as `goal_x, goal_y`."""
    names, exact = [words(part) for part in wanted], {part.name: i for i, part in enumerate(stored)}
    claims: list[list[_Claim]] = [[] for _ in wanted]
    for i in set(range(len(stored))) - {exact.get(part.name) for part in wanted}:
        own = words(stored[i])
        # A group or a role may stand before the name. Another word, as in `object_pos`, makes it another part.
        last_group = len(words(replace(stored[i], path=stored[i].path[:-1])))
        found = [
            (len(name), -at, j)
            for j, name in enumerate(names)
            for at in range(len(own))
            if own[at : at + len(name)] == name and set(own[last_group:at]) <= ROLE_WORDS
        ]
        if found:
            length, back, j = max(found)  # the longest name, so that `goal_pos` is not an entry of `goal`
            claims[j].append(_Claim(i, own[: abs(back)], own[length + abs(back) :]))
    return [
        [exact[part.name]] if part.name in exact else _chosen(sorted(claimed), stored)
        for part, claimed in zip(wanted, claims, strict=True)
    ]


def _chosen(claims: list[_Claim], stored: Sequence[Part]) -> list[int]:
    claims = [claim for claim in claims if not claim.before] or claims
    if len({claim.before for claim in claims}) > 1:
        return []  # `left/pos` and `right/pos` are equally good for `pos`
    if whole := [claim.stored for claim in claims if not claim.after]:
        return whole
    entries = {claim.stored: claim.after for claim in claims if stored[claim.stored].width == 1}
    if numbered := {i: [*map(int, after)] for i, after in entries.items() if "".join(after).isdecimal()}:
        return sorted(numbered, key=numbered.__getitem__)
    if set(entries.values()) <= {("x",), ("y",), ("z",)}:
        return sorted(entries, key=entries.__getitem__)
    return list(entries) if len(entries) > 1 else []


def words(part: Part) -> tuple[str, ...]:
    """A name without its case and punctuation: `Arm/joint_pos[0]` gives arm, joint, pos, 0."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", part.name.lower()))
