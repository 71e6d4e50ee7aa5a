"""The replay's images, stored once as bytes, and the embeddings and descriptions that are kept for them."""

import warnings
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from copt.core.architecture import Architecture
from copt.core.batch import Rows

CHUNK_BYTES = 1 << 20
"""Images are embedded and copied in pieces of about this size, which bounds the memory that it takes."""


def with_checksums(rows: Rows) -> Rows:
    """`rows` with one more column of the observation, which stands for the images when rows are joined up."""

    def extended(obs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        sums = [crc32(frame) >> 8 for frame in np.ascontiguousarray(frames)] if frames.shape[1] else np.zeros(len(obs))
        return np.column_stack((obs, sums)).astype(np.float32)

    return rows._replace(obs=extended(rows.obs, rows.frames), next_obs=extended(rows.next_obs, rows.next_frames))


class FrameStore:
    """The demonstrations' images serve every run, and on a CPU they stay in the caller's array.

    Their slots start at `first_shown`, and repeat for each run. The learners' slots start at `first_seen`.
    """

    def __init__(
        self, architecture: Architecture, shown: np.ndarray, slots: tuple[int, int, int], device: torch.device | str
    ) -> None:
        self.first_shown, self.first_seen, total = slots
        cameras, pixels = len(architecture.spaces.images), architecture.spaces.pixels
        self.widths = cameras * architecture.sight, cameras * architecture.embedding
        self.chunk = max(1, CHUNK_BYTES // pixels)
        with warnings.catch_warnings(action="ignore"):  # that the array may be read-only
            self.shown = torch.from_numpy(shown).to(device)
        self.seen = torch.empty(max(1, total - self.first_seen), pixels, dtype=torch.uint8, device=device)
        self.seen[0] = 0
        self.codes = torch.empty(total, sum(self.widths), device=device)
        """For each slot, the description of the views and then the images' embeddings."""
        self.codes[: self.first_seen] = 0

    def images(self, slots: Tensor, *, expert: bool) -> Tensor:
        """[..., pixels], for slots that are all the demonstrations' or all the learners'."""
        if expert:
            table, rows = self.shown, (slots - self.first_shown) % len(self.shown)
        else:
            table, rows = self.seen, (slots - self.first_seen).clamp(min=0)
        return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)  # indexing would copy byte by byte

    def write(self, slots: np.ndarray, images: np.ndarray) -> None:
        """Store a learner's images, which may be mapped from a file."""
        for start in range(0, len(slots), self.chunk):
            piece, device = slice(start, start + self.chunk), self.seen.device
            self.seen[torch.tensor(slots[piece] - self.first_seen, device=device)] = torch.tensor(images[piece]).to(
                device
            )

    def pieces(self, slots: np.ndarray) -> list[np.ndarray]:
        """The images of a ring's slots, before and after the place where it wraps round. On a CPU they are views."""
        wrap = int(slots.argmin()) if len(slots) else 0
        spans = [(part[0], part[-1] + 1) if len(part) else (0, 0) for part in np.split(slots - self.first_seen, [wrap])]
        return [self.seen[start:stop].cpu().numpy() for start, stop in spans]
