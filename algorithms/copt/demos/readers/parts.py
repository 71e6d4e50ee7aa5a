"""The names, shapes and types of the arrays that make up an observation or an action."""

import re
from collections.abc import Sequence
from contextlib import suppress
from math import prod

import numpy as np

from copt.demos.limits import MAX_WIDTH
from copt.demos.options import ReadOptions
from copt.demos.readers.columns import POSITION, Columns, is_image
from copt.demos.readers.roles import NAMES, NEXT, assign_roles
from copt.errors import InputError
from copt.spaces import Part


def describe(columns: Columns, names: Sequence[str], role: str, axes: int) -> tuple[Part, ...]:
    """A part for each column, without the prefix that all share (`obs/`, `state_`). None for one array named `obs`."""
    prefix = re.compile(rf"(expert_)?({NAMES[role].replace(' ', '|')})($|[/\s.\[-]|_|(?=\d))", re.IGNORECASE)
    matches = [prefix.match(name) for name in names]
    if len({match and match[0] for match in matches}) == 1 and matches[0]:
        start = matches[0].end()
        labels = [name[start:].removesuffix("]") if name[start - 1] == "[" else name[start:] for name in names]
    else:
        labels = list(names)
    parts = []
    for name, label in zip(names, labels, strict=True):
        path = [int(key[len(POSITION) :]) if re.fullmatch(POSITION + r"\d+", key) else key for key in label.split("/")]
        shape, dtype = columns.form(name)
        parts.append(Part(path=tuple(path) if label else (), shape=shape[axes:], dtype=dtype.name))
    return () if labels == [""] else tuple(parts)


def without_images(
    columns: Columns, roles: dict[str, list[str]], options: ReadOptions, axes: int, notes: list[str]
) -> tuple[dict[str, list[str]], tuple[Part, ...]]:
    """The roles without the observation's images and text, unless the user named them; and the file's images."""
    images, text = [], []
    for name in dict.fromkeys([*roles["obs"], *columns.shallow]):
        with suppress(InputError):  # reported when the column is read
            shape, dtype = columns.form(name)
            is_obs = name in roles["obs"]
            if is_image(shape[axes:], dtype) or (is_obs and prod(shape[axes:]) > MAX_WIDTH):
                images += [name] if is_obs or not NEXT.search(name) else []
            elif is_obs and dtype.kind in "US":
                text.append(name)
    unread = [name for name in roles["obs"] if name in images + text and not _is_named(name, options)]
    if unread and len(unread) < len(roles["obs"]):
        roles = assign_roles([name for name in columns if name not in unread], options)
        notes.append(f"Left out of the observation, as images or text: {', '.join(unread)}.")
    listed: list[Part] = []
    for name in images:
        shape, dtype = columns.form(name)
        if name not in roles["obs"]:
            listed += describe(columns, [name], "obs", axes) or [
                Part(path=(name,), shape=shape[axes:], dtype=dtype.name)
            ]
        elif prod(shape[axes:]) > MAX_WIDTH:
            raise InputError(
                f"{name!r} holds {dtype.name} of shape {shape[axes:]}, over the limit of {MAX_WIDTH:,} values a step. "
                "copt learns from states, not images: choose other keys with --obs."
            )
    return roles, tuple(listed)


def _is_named(name: str, options: ReadOptions) -> bool:
    return any(f"/{name}".endswith(f"/{given}") for given in options.obs or ())


def reordered(values: np.ndarray, parts: Sequence[Part], wanted: Sequence[Part], role: str) -> np.ndarray:
    """`values`, whose columns hold `parts`, with the columns in the order of `wanted`."""
    ours, theirs = ([(part.name, part.width) for part in side] for side in (parts, wanted))
    if ours == theirs or len(ours) == len(theirs) == 1:
        return values
    if sorted(ours) != sorted(theirs):
        only = [
            ", ".join(f"{name} ({n})" for name, n in a if (name, n) not in b)
            for a, b in [(ours, theirs), (theirs, ours)]
        ]
        raise InputError(
            f"Its {role} columns cannot be matched to the first file's by name. Only this file has: "
            f"{only[0] or 'nothing'}. Only the first has: {only[1] or 'nothing'}. Choose those that both have with "
            f"--{role}, or convert each file with `copt demos import --env`."
        )
    places = dict(zip(ours, np.split(np.arange(values.shape[1]), np.cumsum([n for _, n in ours])[:-1]), strict=True))
    return values.take(np.concatenate([places[part] for part in theirs]), axis=1)
