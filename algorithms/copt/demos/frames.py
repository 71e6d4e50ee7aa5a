"""Finds a file's images for an environment's cameras, and loads them in the environment's size and colours."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from copt.demos.dataset import Demos, Reel
from copt.demos.findings import option
from copt.demos.limits import MAX_BYTES, explained
from copt.demos.matching import ROLE_WORDS, Mismatch, described, words
from copt.demos.options import ReadOptions
from copt.demos.readers import open_cameras
from copt.demos.readers.cameras import decoded
from copt.errors import InputError, unknown
from copt.spaces import Part

REPAIRS = {"upside_down": -3, "mirrored": -2, "bgr": -1}
"""The axis of a frame [H, W, C] that each of them reverses."""
_GENERAL = ROLE_WORDS | {"image", "images", "img", "pixels", "rgb", "camera", "cam", "frames", "video"}
_SCALE_FRAMES = 100


def match_images(demos: Demos, wanted: Sequence[Part], options: ReadOptions) -> list[Part]:
    """The file's part for each of the environment's images. Empty if the file lacks some of them."""
    own = [*demos.images, *(part for part in demos.parts if replace(part, dtype="uint8").is_image)]
    if len(wanted) == 1 and not demos.parts and demos.obs_dim == wanted[0].width:
        own.append(replace(wanted[0], path=()))
    if options.images == ("none",):
        return []
    if options.images:
        if len(options.images) != len(wanted):
            raise InputError(
                f"`images` lists {len(options.images)} of the file's images, but the environment has "
                f"{described(wanted) or 'none'}. List one for each, in that order."
            )
        return [_named(name, own) for name in options.images]
    found = [_namesake(part, own) for part in wanted]
    spare = [
        part for part in own if part not in found and (part in demos.images or len(part.shape) > 2 or not part.path)
    ]
    if len(wanted) == len(spare) == 1 and None in found:
        return spare
    if None in found and spare:
        raise Mismatch(
            f"The environment's images are {_names(wanted)}, but the file's are {_names(own)}. List the file's in the "
            f"environment's order with {option('images', 'NAMES')}, or do without them with {option('images', 'none')}."
        )
    return [part for part in found if part and None not in found]


def _names(parts: Iterable[Part]) -> str:
    return ", ".join(part.name or "obs" for part in parts)


def _namesake(wanted: Part, own: Sequence[Part]) -> Part | None:
    """The one part of the same name, if need be without words such as `image`: `images.top` is `pixels/top`."""
    telling = [word for word in words(wanted) if word not in _GENERAL]
    alike = [part for part in own if telling == [word for word in words(part) if word not in _GENERAL]]
    alike = [part for part in own if part.name == wanted.name] or alike
    return alike[0] if len(alike) == 1 else None


def _named(name: str, own: Sequence[Part]) -> Part:
    if part := _namesake(Part(path=(name,), shape=()), own):
        return part
    raise unknown("image", name, [part.name for part in own])


def frame_repairs(options: ReadOptions, wanted: Sequence[Part]) -> list[list[str]]:
    """For each of the environment's images, the `REPAIRS` that `image_repairs` asks for."""
    asked: dict[str, list[str]] = {part.name: [] for part in wanted}
    for entry in options.image_repairs or ():
        name, _, repair = entry.rpartition("=")
        if repair not in REPAIRS or (name and name not in asked):
            raise unknown("image", name, asked) if repair in REPAIRS else unknown("image repair", repair, REPAIRS)
        for each in [name] if name else asked:
            asked[each].append(repair)
    return list(asked.values())


def repaired(frames: np.ndarray, repairs: Iterable[str]) -> np.ndarray:
    """Frames [..., H, W, C] with those `REPAIRS` made, as a view."""
    return np.flip(frames, tuple({REPAIRS[repair] for repair in repairs}))


def load_frames(
    demos: Demos,
    sources: Sequence[Part] | None = None,
    wanted: Sequence[Part] | None = None,
    repairs: Sequence[Sequence[str]] | None = None,
) -> Demos:
    """The demonstrations with their frames in memory. Files are read a few frames at a time.

    Args:
        demos: As `read_demos` returned them.
        sources: The file's images to load. By default all.
        wanted: For each, the environment's image whose size and channels it takes. By default its own.
        repairs: For each, the `REPAIRS` to make.
    """
    sources = tuple(demos.images if sources is None else sources)
    wanted = tuple(wanted or (replace(part, dtype="uint8") for part in sources))
    repairs = repairs or [()] * len(wanted)
    same = sources == demos.images and [one.image_shape for one in sources] == [one.image_shape for one in wanted]
    if demos.episodes.frames is not None and same and not any(repairs):
        return replace(demos, images=wanted)
    episodes = (demos := _only_filmed(demos)).episodes
    shape = len(episodes.obs), sum(part.width for part in wanted)
    if shape[0] * shape[1] > MAX_BYTES:
        raise InputError(
            f"{shape[0]:,} frames of {shape[1]:,} values are more than the limit of {MAX_BYTES // 2**30} GiB. Read "
            "fewer episodes, or give the environment smaller images."
        )
    frames, edges = np.empty(shape, np.uint8), np.cumsum([part.width for part in wanted])[:-1]
    for source, part, asked, out in zip(sources, wanted, repairs, np.split(frames, edges, axis=1), strict=True):
        for reel in demos.reels if source in demos.images and episodes.frames is None else [None]:
            with explained(reel.path if reel else "demonstrations"):
                scale = _scale(frame for _, frame in islice(_frames(demos, source, reel), _SCALE_FRAMES))
                for row, frame in _frames(demos, source, reel):
                    out[row] = repaired(fitted(_bytes(frame, scale, source), part.image_shape), asked).ravel()
    moved = [source.name for source in sources if source not in demos.images]  # small ones were read as vectors
    obs = episodes.obs[:, :0].copy() if moved and not demos.parts else episodes.obs
    loaded = replace(demos, episodes=replace(episodes, obs=obs, frames=frames, frame_ids=None), images=wanted, reels=())
    return replace(loaded, missing=(*demos.missing, *moved)).as_recorded() if moved else loaded


def as_vectors(demos: Demos, wanted: Sequence[Part]) -> Demos:
    """With the file's images moved into `obs` where the environment observes the same grid as plain numbers."""
    for image in demos.images if demos.reels else ():
        alone = not demos.obs_dim and len(wanted) == 1
        if (demos.parts or alone) and any(
            one.width == image.width and (alone or one.name == image.name) for one in wanted
        ):
            episodes, flat = (
                (demos := _only_filmed(demos)).episodes,
                np.empty((len(demos.episodes.obs), image.width), "f"),
            )
            for reel in demos.reels:
                for row, frame in _frames(demos, image, reel):
                    flat[row] = frame.ravel()
            episodes = replace(episodes, obs=np.c_[episodes.obs, flat])
            demos = replace(demos, episodes=episodes, parts=() if alone else (*demos.parts, image))
    return demos


def _only_filmed(demos: Demos) -> Demos:
    """Without the final observations that have no frame, as where `next_obs` holds only vectors."""
    episodes = demos.episodes
    if episodes.frame_ids is None or (filmed := episodes.frame_ids >= 0).all():
        return demos
    kept = filmed[episodes.obs_edges[1:] - 1]
    every, steps = np.arange(len(episodes)), np.arange(len(episodes.action))
    return replace(
        demos, episodes=episodes.select(every, steps, np.flatnonzero(filmed), has_final=episodes.has_final & kept)
    )


def _frames(demos: Demos, source: Part, reel: Reel | None) -> Iterator[tuple[int, np.ndarray]]:
    """One image's frames as they are stored, each with its row of `obs`: from one file, or else from memory."""
    episodes = demos.episodes
    if reel is None:
        is_image = source in demos.images
        parts: Any = demos.images if is_image else demos.parts or (source,)
        start = sum(part.width for part in parts[: parts.index(source)])
        values: Any = episodes.frames if is_image else episodes.obs
        shape = source.image_shape if is_image else source.shape
        yield from enumerate(row.reshape(shape) for row in values[:, start : start + source.width])
        return
    assert episodes.frame_ids is not None
    ours = np.flatnonzero((episodes.frame_ids >= reel.first) & (episodes.frame_ids < reel.first + reel.size))
    rows = dict(zip((episodes.frame_ids[ours] - reel.first).tolist(), ours.tolist(), strict=True))
    if rows:
        with open_cameras(reel) as cameras:
            for number, frame in enumerate(islice(cameras[source.name](), max(rows) + 1)):
                if number in rows:
                    yield rows.pop(number), decoded(frame)
    if rows:
        raise InputError(f"{_names([source])} has fewer frames than there are observations. Export the file again.")


def _scale(frames: Iterator[np.ndarray]) -> int:
    """255 for fractions from 0 to 1, and 1 for values from 0 to 255."""
    return 255 if all(frame.dtype.kind in "fb" and frame.max() < 1.01 for frame in frames) else 1


def _bytes(frame: np.ndarray, scale: int, source: Part) -> np.ndarray:
    """As uint8 [H, W, C]."""
    if frame.dtype != np.uint8:
        if not -0.01 * 255 < scale * float(frame.min()) <= scale * float(frame.max()) < 1.01 * 255:
            raise InputError(
                f"A frame of {_names([source])} has values from {frame.min():.3g} to {frame.max():.3g}. Store all "
                "frames from 0 to 255, or all from 0 to 1."
            )
        frame = (frame * np.float32(scale)).round().clip(0, 255).astype(np.uint8)
    return np.moveaxis(frame, 0, -1) if Part(shape=frame.shape).channels_first else np.atleast_3d(frame)


def fitted(frame: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """A uint8 frame [H, W, C] in another size and with other channels."""
    (height, width, channels), own = shape, frame.shape[2]
    if own != channels:
        if channels not in (1, 3) or (own not in (1, 4) and own % 3):
            raise InputError(f"Frames have {own} channels, but the environment's have {channels}. Convert them.")
        frame = frame[..., :3] if own == 4 else frame[..., -3:]  # without transparency; the newest of a stack
    if frame.shape == shape:
        return frame
    planes = [frame] if frame.shape[2] == 3 else list(np.moveaxis(frame, 2, 0))
    images: list[Any] = [Image.fromarray(plane).resize((width, height), Image.Resampling.BOX) for plane in planes]
    return np.dstack([images[0].convert("RGB" if channels == 3 else "L")] if len(images) == 1 else images)


def changes(source: Part, wanted: Part) -> str | None:
    """A sentence on what loading does to an image, if it does anything."""
    ours, theirs = (" x ".join(map(str, part.image_shape)) for part in (source, wanted))
    if ours == theirs and source.name in (wanted.name, ""):
        return None
    return f"The file's {_names([source])} ({ours}) is read as the environment's {_names([wanted])} ({theirs})."
