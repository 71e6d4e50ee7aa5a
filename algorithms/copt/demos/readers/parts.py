"""The names, shapes and types of the arrays that make up an observation or an action."""

import re
from collections.abc import Sequence
from contextlib import suppress
from math import prod

import numpy as np

from copt.demos.limits import MAX_WIDTH
from copt.demos.options import ReadOptions
from copt.demos.readers.cameras import frame_form, leading_axes
from copt.demos.readers.columns import POSITION, Columns, is_image
from copt.demos.readers.roles import NAMES, NEXT, next_columns, plain_name
from copt.demos.rows import NoDemos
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
    return () if labels in ([], [""]) else tuple(parts)


def without_images(
    columns: Columns, roles: dict[str, list[str]], options: ReadOptions, axes: int, notes: list[str]
) -> tuple[dict[str, list[str]], dict[str, Part]]:
    """The roles without the observation's images and text, and the file's images by their columns.

    A small grid of numbers stays in the observation if the user named it, or if there is nothing else.
    """
    images, text = dict[str, Part](), []
    for name in dict.fromkeys([*roles["obs"], *columns.shallow]):
        with suppress(InputError):  # reported when the column is read
            shape, dtype = frame_form(columns, name, axes)
            is_obs = name in roles["obs"]
            if is_image(shape, dtype) or (is_obs and prod(shape) > MAX_WIDTH):
                path = (describe(columns, [name], "obs", axes) or [Part(path=(name,), shape=())])[0].path
                images |= (
                    {name: Part(path=path, shape=shape, dtype=dtype.name)} if is_obs or not NEXT.search(name) else {}
                )
            elif is_obs and dtype.kind in "US":
                text.append(name)
    unread = [name for name in roles["obs"] if name in (*images, *text) and not _is_named(name, options)]
    unread = unread if len(unread) < len(roles["obs"]) else [name for name in unread if name in text and images]
    frames = [name for name, part in images.items() if _is_only_an_image(part)]
    if len(obs := [name for name in roles["obs"] if name not in (*unread, *frames)]) < len(roles["obs"]):
        following = next_columns(obs, {name: plain_name(name) for name in columns}) if not options.next_obs else []
        following = following or [name for name in roles.get("next_obs", ()) if not leading_axes(columns, name)]
        roles = {role: names for role, names in roles.items() if role != "next_obs"} | {"obs": obs}
        roles |= {"next_obs": following} if obs and following else {}
    if left_out := [name for name in unread if name not in images]:
        notes.append(f"Left out of the observation, as text: {', '.join(left_out)}.")
    if not obs and not images:
        raise NoDemos("The observation holds only text. Choose other columns with --obs.")
    return roles, {name: part for name, part in images.items() if name not in obs}


def _is_only_an_image(part: Part) -> bool:
    is_large = part.width > MAX_WIDTH and len(part.shape) in (2, 3)
    return part.is_image or is_large or (len(part.shape) == 3 and part.image_shape[2] == 3)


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
