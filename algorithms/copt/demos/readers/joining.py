"""Joins several files' episodes, with their columns matched by name, and leaves out failed attempts."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from copt.demos.cutting import cut
from copt.demos.dataset import Demos, Episodes, Reel, end_to_end
from copt.demos.limits import explained
from copt.demos.options import ReadOptions
from copt.demos.readers.parts import reordered
from copt.demos.rows import Rows
from copt.errors import InputError
from copt.spaces import Part


class Recording(NamedTuple):
    """One file's episodes."""

    source: object
    demos: Demos
    action_parts: tuple[Part, ...] = ()
    success: np.ndarray | None = None
    """[E]: the share of each attempt's rows that are flagged as a success."""
    is_verdict: bool = False
    """Whether `success` judges whole attempts. If not, it may be the simulator's signal, which good ones can miss."""

    @classmethod
    def cut(cls, source: object, rows: Rows, format: str, options: ReadOptions) -> "Recording":
        """Cut a file's rows into episodes."""
        episodes, success = cut(rows)
        names: dict[str, Any] = {
            "parts": rows.parts,
            "images": rows.images,
            "ordered": bool(options.obs),
            "unread": rows.unread,
        }
        demos = Demos(episodes, format, notes=rows.notes, **names)
        return cls(source, demos, rows.action_parts, success, "success" in rows.per_episode or bool(options.success))


def join_rows(pieces: Sequence[Rows]) -> Rows:
    """The rows of several files as one, for formats that let an episode run on into the next file."""
    first = pieces[0]
    for rows in pieces[1:]:
        rows.obs = reordered(rows.obs, rows.parts, first.parts, "obs")
        rows.next_obs = None if rows.next_obs is None else reordered(rows.next_obs, rows.parts, first.parts, "obs")
        rows.action = reordered(rows.action, rows.action_parts, first.action_parts, "action")
    shared = set.intersection(*(set(rows.columns()) for rows in pieces))
    joined: dict[str, Any] = dict.fromkeys(first.columns())
    joined |= {name: end_to_end([getattr(rows, name) for rows in pieces], name) for name in shared}
    return replace(first, **joined, notes=[note for rows in pieces for note in rows.notes])


def join(recordings: Sequence[Recording], options: ReadOptions, notes: list[str], reels: Sequence[Reel]) -> Demos:
    """The episodes of all the files, in the first one's layout."""
    if len(recordings) == 1 and recordings[0].demos.checked:
        return recordings[0].demos
    recordings = [one._replace(demos=one.demos.as_recorded()) for one in recordings]
    every = [recording.demos for recording in recordings]
    if len(sources := {one.demos.has_actions: one.source for one in recordings}) > 1:
        raise InputError(
            f"{sources[True]} has actions, but {sources[False]} has none. Name the missing columns with --action, "
            "leave that file out, or ignore all actions with --action none."
        )
    if len(repeats := {demos.action_repeat for demos in every} - {None}) > 1:
        raise InputError(f"The files were recorded at different action repeats: {repeats}. Use one kind.")
    notes = _notes(recordings) + notes
    parts, obs = _matched(recordings, "obs", notes)
    _, actions = _matched(recordings, "action", notes)
    with explained(", ".join(str(recording.source) for recording in recordings[:3])):
        pieces = [replace(demos.episodes, obs=o, action=a) for demos, o, a in zip(every, obs, actions, strict=True)]
        images = _shared_images(every, notes)
        pieces = pieces if images else [replace(piece, frames=None, frame_ids=None) for piece in pieces]
        episodes = _without_failures(Episodes.join(pieces), recordings, options, notes)
    return Demos(
        episodes,
        "+".join(dict.fromkeys(demos.format for demos in every)),
        next(iter(repeats), None),
        notes=list(dict.fromkeys(notes)),
        parts=parts,
        ordered=all(demos.ordered for demos in every),
        images=images,
        doubts=list(dict.fromkeys(doubt for demos in every for doubt in demos.doubts)),
        reels=reels if images else (),
        unread=list(dict.fromkeys(part for demos in every for part in demos.unread)),
    )


def _shared_images(every: Sequence[Demos], notes: list[str]) -> list[Part]:
    """The images that all the files have. Frames that are already loaded join only frames of the same layout."""
    shared = [
        one for one in every[0].images if all(one.name in (part.name for part in demos.images) for demos in every)
    ]
    if any(demos.episodes.frames is not None for demos in every):
        shared *= all(demos.episodes.frames is not None and demos.images == every[0].images for demos in every)
    if lost := {part.name for demos in every for part in demos.images} - {part.name for part in shared}:
        notes.append(
            f"Left out the images that the files do not all have alike: {', '.join(sorted(lost))}. To join files in "
            "copt's format with others, convert each with `copt demos import --env`."
        )
    return shared


def _notes(recordings: Sequence[Recording]) -> list[str]:
    """One note of each kind, with its file if the files' notes differ."""
    kinds: dict[str, list[tuple[object, str]]] = defaultdict(list)
    for one in recordings:
        for note in one.demos.notes:
            kinds[re.sub(r"[\d,]+|(is read from|: ).*", "", note)].append((one.source, note))
    notes = []
    for (source, note), *others in kinds.values():
        is_general = len(others) + 1 >= len(recordings) and all(other == note for _, other in others)
        more = f" (and likewise in {len(others)} more)" if others else ""
        notes.append(note if is_general or "is read from" in note else f"{source}{more}: {note}")
    return notes


def _matched(recordings: Sequence[Recording], role: str, notes: list[str]) -> tuple[Sequence[Part], list[np.ndarray]]:
    """The parts of `role` in the first file that names them, and each file's values in that order."""
    layouts = [one.demos.parts if role == "obs" else one.action_parts for one in recordings]
    wanted = next((parts for parts in layouts if len(parts) > 1), layouts[0])
    is_header = all(part.shape == () for part in wanted) or all(part.name.isdecimal() for part in wanted)
    matrices = []
    for one, parts in zip(recordings, layouts, strict=True):
        values = getattr(one.demos.episodes, role)
        if len(parts) > 1 or (len(wanted) > 1 and not is_header and role == "obs"):
            with explained(one.source):
                values = reordered(values, parts or [Part(path=(role,), shape=values.shape[1:])], wanted, role)
        elif len(wanted) > 1:
            notes.append(f"Some files do not name their {role} columns, which are taken to be in the others' order.")
        matrices.append(values)
    is_shared = all(len(parts) > 1 or parts == wanted for parts in layouts)
    return wanted if is_shared else (), matrices


def _without_failures(
    episodes: Episodes, recordings: Sequence[Recording], options: ReadOptions, notes: list[str]
) -> Episodes:
    counts = [len(one.demos.episodes) for one in recordings]
    shares = [
        np.full(n, np.nan) if one.success is None else one.success for one, n in zip(recordings, counts, strict=True)
    ]
    success = np.concatenate(shares)
    if options.keep_failed or not (never := success == 0).any():
        return episodes
    is_label = (success == 1).any() and not ((success > 0) & (success < 1)).any()  # a verdict repeated on every row
    failed = never & (is_label | np.repeat([one.is_verdict for one in recordings], counts))
    total, dropped, missed = (int((episodes.is_start & which).sum()) for which in (True, failed, never & ~failed))
    if missed:
        notes.append(f"{missed} of {total} episodes never flag a success, and were kept. See --success.")
    if failed.all():
        raise InputError("Every attempt is marked as failed. To imitate them all the same, use --keep-failed.")
    if not dropped:
        return episodes
    notes.append(
        f"Left out {dropped} of {total} attempts that are marked as failed. "
        "To keep them, use --keep-failed (`keep_failed: true` in YAML)."
    )
    return episodes.take(np.flatnonzero(~failed))
