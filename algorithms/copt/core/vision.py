"""From camera images to a short description of each view, which the other networks read like any vector part."""

from math import isqrt

import torch
from torch import Tensor, nn

from copt.core.architecture import OUTLINE, Architecture
from copt.core.layers import Conv, Standardiser, mlp
from copt.spaces import Part

CELLS = 24
"""The first convolution's patches are as large as it takes to have no more than this many along a side."""
FREQUENCIES = 6
WHITENING_FLOOR = 0.02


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
    """Embeds each image of one camera, and describes its view by the newest embedding and by how it is moving.

    An embedding is the image's *outline* followed by learned features. The outline is a fixed, whitened set of its
    lowest frequencies: it is coarse, but its changes measure speeds exactly and it never drifts.
    """

    background: Tensor
    gain: Tensor
    whitening: Tensor
    pace: Tensor

    def __init__(self, runs: int, image: Part, architecture: Architecture) -> None:
        super().__init__()
        self.shape, lags = image.image_shape, len(architecture.lags)
        *sides, channels = self.shape
        width, features = architecture.camera_width, architecture.camera_features
        patch = min(max(min(4, min(sides) // 8), -(-max(sides) // CELLS)), min(sides))
        self.convolution = Conv(runs, channels, width, patch, patch)
        self.waves, hidden = Waves(sides[0] // patch, sides[1] // patch, FREQUENCIES), 8 * width
        self.summary = nn.Sequential(*mlp(runs, self.waves.count * width, hidden, features, normed=1))
        self.scale = Standardiser(runs, features * lags)
        self.motion = nn.Sequential(*mlp(runs, (OUTLINE + features) * lags, hidden, features, depth=1) * (lags > 1))
        self.coarse = Waves(sides[0], sides[1], isqrt(OUTLINE))
        calibrated = {
            "background": (1, image.width),
            "gain": (1, 1),
            "whitening": (OUTLINE, OUTLINE),
            "pace": (1, lags, 1),
        }
        for name, shape in calibrated.items():
            self.register_buffer(name, torch.zeros(runs, *shape))

    @torch.no_grad()
    def calibrate(self, images: Tensor) -> None:
        """Fix the usual image and the scales of the outline, from typical images [runs, N, lags, pixels]."""
        newest = images[:, :, 0].float()
        self.background.copy_(newest.mean(1, keepdim=True))
        self.gain.copy_(1 / ((newest - self.background).square().mean((1, 2), keepdim=True).sqrt() + 1))
        coarse = torch.stack([self._coarse(self.centred(lagged)) for lagged in images.unbind(2)], 2)
        variances, axes = torch.linalg.eigh(coarse[:, :, 0].mT @ coarse[:, :, 0] / coarse.shape[1])
        floor = WHITENING_FLOOR * variances.mean(1, keepdim=True) + 1e-2
        self.whitening.copy_(axes * (variances + floor).rsqrt()[:, None] @ axes.mT)
        spreads = _changes(coarse @ self.whitening[:, None]).square().mean((1, 3), keepdim=True).sqrt()
        self.pace.copy_(1 / (spreads + 1e-2))

    def centred(self, images: Tensor) -> Tensor:
        """Bytes [runs, N, pixels] less the usual image, so that what moves stands out."""
        return images.to(torch.float32, copy=True).sub_(self.background).mul_(self.gain)

    def _coarse(self, centred: Tensor) -> Tensor:
        return self.coarse(centred.reshape(-1, *self.shape)).mean(-1).unflatten(0, (centred.shape[0], -1))

    def embed(self, centred: Tensor) -> Tensor:
        """[runs, N, pixels] -> [runs, N, embedding]."""
        x = centred.unflatten(-1, self.shape).permute(1, 2, 3, 0, 4).flatten(-2).permute(0, 3, 1, 2)
        x = self.waves(self.convolution(x).relu_().permute(0, 2, 3, 1)).unflatten(-1, (centred.shape[0], -1))
        return torch.cat((self._coarse(centred) @ self.whitening, self.summary(x.permute(2, 0, 1, 3).flatten(2))), -1)

    def describe(self, embeddings: Tensor, *, fit: bool = False) -> Tensor:
        """Embeddings at each lag [runs, N, lags, embedding] -> [runs, N, sight]."""
        changes = _changes(embeddings)
        outline, learned = (changes[..., :OUTLINE] * self.pace).flatten(2), changes[..., OUTLINE:].flatten(2)
        learned = self.scale.fit(learned) if fit else self.scale(learned)
        motion = [self.motion(torch.cat((outline, learned), -1))] if self.motion else []
        return torch.cat((outline, learned[..., : embeddings.shape[-1] - OUTLINE], *motion), -1)


def _changes(lagged: Tensor) -> Tensor:
    """[runs, N, lags, width]: the newest, and then how it differs from each earlier one."""
    return torch.cat((lagged[:, :, :1], lagged[:, :, :1] - lagged[:, :, 1:]), 2)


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

    def calibrate(self, frames: Tensor) -> None:
        """Calibrate each camera on [runs, N, lags, pixels]."""
        for camera, images in zip(self.cameras, self.images(frames), strict=True):
            camera.calibrate(images)

    @property
    def calibrated(self) -> bool:
        """Until then, every image looks the same."""
        return bool(self.cameras[0].gain.all())

    def embed(self, frames: Tensor) -> Tensor:
        """[runs, N, pixels] -> [runs, N, cameras·embedding]."""
        pairs = zip(self.cameras, self.images(frames), strict=True)
        return torch.cat([camera.embed(camera.centred(images)) for camera, images in pairs], -1)

    def describe(self, embeddings: Tensor, *, fit: bool = False) -> Tensor:
        """[runs, N, lags, cameras·embedding] -> [runs, N, cameras·sight]."""
        pairs = zip(self.cameras, embeddings.split(self.architecture.embedding, -1), strict=True)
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
