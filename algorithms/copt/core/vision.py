"""From camera images to a short description of each view, which the other networks read like any vector part."""

import torch
from torch import Tensor, nn

from copt.core.architecture import Architecture
from copt.core.layers import Conv, Standardiser, mlp, relu
from copt.spaces import Part

CELLS = 24
"""The first convolution's patches are as large as it takes to have no more than this many along a side."""
FREQUENCIES = 6


class Waves(nn.Module):
    """The lowest frequencies of a discrete cosine transform: [N, H, W, C] -> [N, count, C].

    Unlike pooled cells, they change smoothly as something moves across the image, also by less than a pixel.
    """

    down: Tensor
    across: Tensor

    def __init__(self, height: int, width: int, frequencies: int) -> None:
        super().__init__()
        for name, side in ("down", height), ("across", width):
            angles = torch.arange(min(frequencies, side))[:, None] * (torch.arange(side) + 0.5) * (torch.pi / side)
            self.register_buffer(name, angles.cos() * (2 / side) ** 0.5, persistent=False)
        self.count = len(self.down) * len(self.across)

    def forward(self, x: Tensor) -> Tensor:
        rows = (self.down @ x.flatten(2)).unflatten(-1, x.shape[2:])
        return (self.across @ rows).flatten(1, 2)


class Camera(nn.Module):
    """Embeds each image of one camera, and describes its view by the newest embedding and by how it is moving."""

    def __init__(self, runs: int, image: Part, architecture: Architecture) -> None:
        super().__init__()
        self.shape, self.moving = image.image_shape, len(architecture.lags) > 1
        *sides, channels = self.shape
        width, features = architecture.camera_width, architecture.camera_features
        patch = min(max(min(4, min(sides) // 8), -(-max(sides) // CELLS)), min(sides))
        self.convolutions = nn.Sequential(Conv(runs, channels, width, patch, patch), relu())
        self.waves, hidden = Waves(sides[0] // patch, sides[1] // patch, FREQUENCIES), 8 * width
        self.summary = nn.Sequential(*mlp(runs, self.waves.count * width, hidden, features, normed=1))
        self.background = nn.Parameter(torch.zeros(runs, 1, image.width))
        self.gain = nn.Parameter(torch.full((runs, 1, 1), 1 / 64))
        self.inputs = Standardiser(runs, features * len(architecture.lags))
        if self.moving:
            self.motion = nn.Sequential(*mlp(runs, features * len(architecture.lags), hidden, features, depth=1))

    def centred(self, images: Tensor) -> Tensor:
        """Bytes [runs, N, pixels] less the usual image, so that what moves stands out."""
        return (images - self.background.detach()) * self.gain.detach()

    def embed(self, centred: Tensor) -> Tensor:
        """[runs, N, pixels] -> [runs, N, features]."""
        runs = centred.shape[0]
        x = centred.unflatten(-1, self.shape).permute(1, 2, 3, 0, 4).flatten(-2).permute(0, 3, 1, 2)
        x = self.waves(self.convolutions(x).permute(0, 2, 3, 1)).unflatten(-1, (runs, -1))
        return self.summary(x.permute(2, 0, 1, 3).flatten(2))

    def describe(self, embeddings: Tensor, *, fit: bool = False) -> Tensor:
        """Embeddings at each lag [runs, N, lags, features] -> [runs, N, sight]."""
        now = embeddings[:, :, :1]
        changes = torch.cat((now, now - embeddings[:, :, 1:]), 2).flatten(2)
        x = self.inputs.fit(changes) if fit else self.inputs(changes)
        return torch.cat((x[..., : now.shape[-1]], self.motion(x)), -1) if self.moving else x


class Vision(nn.Module):
    """Every camera of a stack of runs."""

    def __init__(self, runs: int, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.cameras = [Camera(runs, image, architecture) for image in architecture.spaces.images]
        for place, camera in enumerate(self.cameras):
            self.add_module(str(place), camera)

    def images(self, frames: Tensor) -> tuple[Tensor, ...]:
        """Each camera's share of `frames` [..., pixels]."""
        return frames.split([image.width for image in self.architecture.spaces.images], -1)

    def embed(self, frames: Tensor) -> Tensor:
        """[runs, N, pixels] -> [runs, N, cameras·features]."""
        pairs = zip(self.cameras, self.images(frames), strict=True)
        return torch.cat([camera.embed(camera.centred(images)) for camera, images in pairs], -1)

    def describe(self, embeddings: Tensor, *, fit: bool = False) -> Tensor:
        """[runs, N, lags, cameras·features] -> [runs, N, cameras·sight]."""
        pairs = zip(self.cameras, embeddings.split(self.architecture.camera_features, -1), strict=True)
        return torch.cat([camera.describe(own, fit=fit) for camera, own in pairs], -1)

    def forward(self, window: Tensor) -> Tensor:
        """Packed rows [runs, N, window, row_dim], oldest first -> [runs, N, history, columns]."""
        architecture, obs_dim = self.architecture, self.architecture.spaces.obs_dim
        moments = range(architecture.window - architecture.history, architecture.window)
        needed = sorted({moment - lag for moment in moments for lag in architecture.lags})
        frames = torch.stack([window[:, :, moment, obs_dim:] for moment in needed], 2).float()
        embeddings = self.embed(frames.flatten(1, 2)).unflatten(1, (-1, len(needed)))
        sights = [
            self.describe(torch.stack([embeddings[:, :, needed.index(moment - lag)] for lag in architecture.lags], 2))
            for moment in moments
        ]
        return torch.cat((window[:, :, moments[0] :, :obs_dim], torch.stack(sights, 2).to(window.dtype)), -1)


def vision_for(runs: int, architecture: Architecture) -> Vision | None:
    """A `Vision` with all weights zero, or None without cameras."""
    return Vision(runs, architecture) if architecture.spaces.images else None
