"""What teaches the cameras' networks. No reward and no critic is involved, so every method gets the same eyes."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from copt.core.architecture import Architecture
from copt.core.layers import Dense, Standardiser, mlp
from copt.core.steps import Context
from copt.core.vision import Camera

SKETCH_SIDE = 32
"""Images are reconstructed at about this size."""
BACKGROUND_RATE = 0.02
IMAGE, CLONE, STATE, INVERSE, MOTION, SMOOTH, INERTIA = 1.0, 1.0, 5.0, 1.0, 0.3, 0.1, 0.1
"""The weights of the loss's terms."""


def _sketch(camera: Camera, centred: Tensor) -> Tensor:
    """[runs, N, pixels] at a lower resolution."""
    pool = min(max(1, round(max(camera.shape[:2]) / SKETCH_SIDE)), *camera.shape[:2])
    images = centred.reshape(-1, *camera.shape).permute(0, 3, 1, 2)
    return avg_pool2d(images, pool).permute(0, 2, 3, 1).reshape(*centred.shape[:2], -1)


def shifted(images: Tensor, shape: tuple[int, int, int], offsets: Tensor) -> Tensor:
    """Images [runs, N, pixels] moved by whole pixels `offsets` [runs, N, 2]. Their edges repeat."""
    height, width, channels = shape
    rows, columns = (
        (torch.arange(side, device=images.device) + offset[..., None]).clamp(0, side - 1)
        for side, offset in zip((height, width), offsets.unbind(-1), strict=True)
    )
    index = (rows[..., None] * width + columns[..., None, :]).flatten(2)
    return images.unflatten(-1, (-1, channels)).gather(2, index[..., None].expand(-1, -1, -1, channels)).flatten(2)


class VisionLosses(nn.Module):
    """The small networks that read a camera's description in training, and are then left behind.

    A description has to show the image again, the expert's next actions, the action that was just taken, how the view
    is about to change, and whatever the simulator tells training but not the policy.
    """

    def __init__(self, runs: int, architecture: Architecture) -> None:
        super().__init__()
        self.architecture, spaces = architecture, architecture.spaces
        hidden, features, cameras = 8 * architecture.camera_width, architecture.camera_features, len(spaces.images)
        sizes = [_sketch(Camera(1, image, architecture), torch.zeros(1, 1, image.width)) for image in spaces.images]
        self.decoders = nn.ModuleList(nn.Sequential(*mlp(runs, features, hidden, size.numel())) for size in sizes)
        unread = set(architecture.columns_of([*spaces.hidden, *architecture.missing]))
        private = [column for column in architecture.columns_of(spaces.hidden) if column < spaces.obs_dim]
        known = [column for column in range(spaces.obs_dim) if column not in unread]
        for name, columns in ("private", private), ("known", known):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.int64), persistent=False)
        sights = cameras * architecture.sight
        self.state, self.state_scale = Dense(runs, sights, len(private), last=True), Standardiser(runs, len(private))
        self.cloning = nn.Sequential(*mlp(runs, sights + len(known), 2 * hidden, architecture.actions, normed=1))
        self.change_scale = Standardiser(runs, cameras * features)
        self.inverse = nn.Sequential(*mlp(runs, sights + cameras * features, hidden, spaces.action_dim, normed=1))
        self.push = Dense(runs, spaces.action_dim, cameras * features, last=True)

    def forward(self, ctx: Context, shown: int, seen: int, shift: float) -> Tensor:
        """The loss on `shown` fresh transitions of the demonstrations and `seen` of the learner's."""
        architecture, replay, vision, rng = self.architecture, ctx.replay, ctx.nets.vision, ctx.rng
        assert replay.frames
        moving, sides = len(architecture.lags) > 1, {}
        if shown:
            sides[True] = replay.expert_index(rng.uniform(shown), absorbing=False)
        if seen:
            sides[False] = replay.policy_index(rng.uniform(seen))
        windows = {side: replay.lagged(replay.before(index)) for side, index in sides.items()}
        if moving:
            windows = {side: torch.cat((windows[side], index[..., None]), -1) for side, index in sides.items()}
        frames = torch.cat([replay.frames.images(slots, expert=side) for side, slots in windows.items()], 1)
        index = torch.cat(list(sides.values()), 1)
        before, action = replay.stored(replay.before(index)).obs, replay[index].action
        offsets = (2 * rng.uniform(shown + seen, 1, 2) - 1).expand(-1, -1, frames.shape[2], -1).flatten(1, 2)

        loss, embedded = 0, []
        for camera, decoder, images in zip(vision.cameras, self.decoders, vision.images(frames), strict=True):
            newest = camera.centred(images[:, :, 0])
            with torch.no_grad():
                camera.background += BACKGROUND_RATE * newest.mean(1, keepdim=True) / camera.gain
                camera.gain /= (newest.square().mean((1, 2), keepdim=True) + 1e-2 * (16 * camera.gain) ** 2) ** (
                    BACKGROUND_RATE / 2
                )
            images = images.flatten(1, 2)
            if shift:
                images = shifted(images, camera.shape, (offsets * shift * camera.shape[0]).round().long())
            embedded.append(camera.embed(camera.centred(images)).unflatten(1, frames.shape[1:3]))
            sketch = _sketch(camera, newest)
            error = (decoder(embedded[-1][:, :, 0]) - sketch).square().mean((1, 2))
            loss = loss + IMAGE * error
        embeddings = torch.cat(embedded, -1)
        sights = vision.describe(embeddings[:, :, : len(architecture.lags)], fit=True)

        def error(found: Tensor, target: Tensor, rows: slice = slice(None)) -> Tensor:
            return (found - target)[:, rows].abs().mean((1, 2))

        if shown and not architecture.actionless:
            known = replay.scaling.encoder.scaled(before).index_select(-1, self.known)
            loss = loss + CLONE * error(self.cloning(torch.cat((sights, known), -1)[:, :shown]), action[:, :shown])
        whole = slice(shown if set(architecture.missing) & set(architecture.spaces.hidden) else 0, None)
        if len(self.private) and (seen or not whole.start):
            target = self.state_scale.fit(before.index_select(-1, self.private)[:, whole])
            loss = loss + STATE * error(self.state(sights[:, whole]), target)
        acted = slice(shown * architecture.actionless, None)
        if moving and (seen or not acted.start):
            first = action[..., : architecture.spaces.action_dim]
            change = self.change_scale.fit(embeddings[:, :, -1] - embeddings[:, :, 0])
            loss = loss + INVERSE * error(self.inverse(torch.cat((sights, change), -1)), first, acted)
            motion = sights.unflatten(-1, (len(vision.cameras), 2, -1))[..., 1, :].flatten(2)
            loss = (
                loss
                + MOTION * error(motion + self.push(first), change.detach(), acted)
                + SMOOTH * error(motion.detach() + self.push(first).detach(), change, acted)
            )
        if seen:  # the other networks have learned to read the stored descriptions
            loss = loss + INERTIA * (sights - before[..., architecture.spaces.obs_dim :]).square().mean((1, 2)) * (
                before[..., architecture.spaces.obs_dim :].abs().amax((1, 2)) > 0
            )
        return loss
