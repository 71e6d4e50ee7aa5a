"""LeRobot's datasets: a table with a row for each frame, and the cameras' images in its cells or in videos."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from copt.demos.lazy import Stored
from copt.demos.limits import MAX_FRAME_VALUES
from copt.demos.options import ReadOptions
from copt.demos.readers.columns import Columns
from copt.demos.readers.files import Content, open_content
from copt.demos.readers.gather import gather
from copt.demos.rows import Rows
from copt.errors import InputError


def read_lerobot(content: Content, options: ReadOptions) -> Rows:
    table, folders = content.tree, content.path.absolute().parents[:3]
    root = next((folder for folder in folders if (folder / "meta/info.json").is_file()), None)
    info = json.loads((root / "meta/info.json").read_bytes()) if root else {}
    cameras = {}
    for name, feature in info.get("features", {}).items():
        if root and feature.get("dtype") in ("image", "video"):
            in_video = partial(_video_frames, root, info, table, name)
            frames = in_video if feature["dtype"] == "video" else partial(_cells, table, name)
            cameras[name] = Stored.of_frames((len(table["frame_index"]), *feature["shape"]), frames)
    states = tuple(name for name in ("observation.state", "observation.environment_state") if name in table)
    options = replace(options, obs=options.obs or states or tuple(cameras) or None)
    return gather(Columns(table, cameras), options, by_episode=False)


def _cells(table: Any, name: str) -> Iterator[Any]:
    return iter(table[f"{name}/bytes"])


def _video_frames(root: Path, info: dict[str, Any], table: Any, name: str) -> Iterator[np.ndarray]:
    """The frame of each row. Version 2 has a video for each episode, and version 3 lays episodes end to end."""
    episodes, places = table["episode_index"].ravel().tolist(), {}
    if "{file_index" in info["video_path"]:
        for path in sorted((root / "meta/episodes").glob("*/*.parquet")):
            with open_content(path, ReadOptions()) as listing:
                keys = (f"videos/{name}/{key}" for key in ("chunk_index", "file_index", "from_timestamp"))
                for episode, chunk, file, start in zip(
                    *(listing.tree[key] for key in ("episode_index", *keys)), strict=True
                ):
                    video = _video_path(root, info, video_key=name, chunk_index=chunk, file_index=file)
                    places[episode] = video, round(start * info["fps"])
    else:
        for episode in set(episodes):
            chunk = episode // info.get("chunks_size", 1000)
            places[episode] = _video_path(root, info, video_key=name, episode_chunk=chunk, episode_index=episode), 0
    if unlisted := set(episodes) - set(places):
        raise InputError(f"meta/episodes does not list episode {min(unlisted)}. Download the whole dataset.")
    frames = zip(episodes, table["frame_index"].ravel().tolist(), strict=True)
    wanted = [(places[episode][0], places[episode][1] + frame) for episode, frame in frames]
    # A video is decoded from its start, and again wherever the rows go back.
    passes = np.cumsum([0, *(b[0] != a[0] or b[1] <= a[1] for a, b in pairwise(wanted))])
    for (_, video), rows in groupby(zip(passes, wanted, strict=True), lambda row: (row[0], row[1][0])):
        yield from _decode(video, [number for _, (_, number) in rows])


def _video_path(root: Path, info: dict[str, Any], **fields: Any) -> Path:
    """The template is the dataset's own, so it may neither format freely nor lead out of the dataset."""
    filled = re.sub(r"\{(\w+)(?::(0\dd))?\}", lambda m: format(fields[m[1]], m[2] or ""), info["video_path"])
    if Path(filled).is_absolute() or ".." in Path(filled).parts:
        raise InputError(f"meta/info.json puts the videos outside the dataset, at {filled!r:.100}. Move them into it.")
    return root / filled


def _decode(video: Path, numbers: list[int]) -> Iterator[np.ndarray]:
    """The frames with these numbers, which rise."""
    import imageio_ffmpeg

    if not video.is_file() or video.stat().st_size < 200:
        raise InputError(f"The video {video} is missing or empty. Download the dataset with its videos.")
    # Only MP4: a playlist under that name would make ffmpeg open other files and addresses.
    safe = ["-f", "mp4", "-max_pixels", str(MAX_FRAME_VALUES // 3)]
    with closing(imageio_ffmpeg.read_frames(video, input_params=safe)) as stream:
        width, height = next(stream)["size"]
        for skipped in (np.diff(numbers, prepend=-1) - 1).tolist():
            if (frame := next(islice(stream, skipped, None), None)) is None:
                raise InputError(f"The video {video} ends before frame {numbers[-1]}. Download it again.")
            yield np.frombuffer(frame, np.uint8).reshape(height, width, 3)
