"""What teaches the cameras' networks. No reward and no critic is involved, so every method gets the same eyes."""

import torch
from torch import Tensor, nn

from copt.core.architecture import OUTLINE, Architecture
from copt.core.layers import Dense, Standardiser, mlp
from copt.core.steps import Context
from copt.core.vision import Waves
from copt.spaces import Part

SKETCH_FREQUENCIES = 6
IMAGE, CLONE, STATE, INVERSE, MOTION, INERTIA = 5.0, 1.0, 5.0, 1.0, 0.3, 1.0
"""The weights of the loss's terms."""


def shifted(images: Tensor, shape: tuple[int, int, int], offsets: Tensor) -> Tensor:
    """Images [runs, N, pixels] moved by whole pixels `offsets` [runs, N, 2]. Their edges repeat."""
    height, width, channels = shape
    rows, columns = (
        (torch.arange(side, device=images.device) + offset[..., None]).clamp(0, side - 1)
        for side, offset in zip((height, width), offsets.unbind(-1), strict=True)
    )
    index = (rows[..., None] * width + columns[..., None, :]).flatten(2)
    return images.unflatten(-1, (-1, channels)).gather(2, index[..., None].expand(-1, -1, -1, channels)).flatten(2)


class Sketch(nn.Module):
    """Draws the coarse outlines of a camera's image from its embedding."""

    def __init__(self, runs: int, image: Part, features: int, hidden: int) -> None:
        super().__init__()
        self.shape = image.image_shape
        self.waves = Waves(*self.shape[:2], SKETCH_FREQUENCIES)
        self.layers = nn.Sequential(*mlp(runs, features, hidden, self.waves.count * self.shape[2]))

    def forward(self, embedding: Tensor, centred: Tensor) -> Tensor:
        """The root of each image's squared error, as a share of how much the images vary."""
        target = self.waves(centred.reshape(-1, *self.shape)).reshape(*centred.shape[:2], -1)
        target = target / (target.square().mean((1, 2), keepdim=True) + 1e-6).sqrt()
        return ((self.layers(embedding) - target).square().mean(-1) + 1e-6).sqrt().mean(-1)


class VisionLosses(nn.Module):
    """The small networks that read a camera's description in training, and are then left behind.

    A description has to show the image again, the expert's next actions, the action that was just taken, how the view
    is about to change, and whatever the simulator tells training but not the policy.
    """

    def __init__(self, runs: int, architecture: Architecture) -> None:
        super().__init__()
        self.architecture, spaces = architecture, architecture.spaces
        hidden, features, cameras = 8 * architecture.camera_width, architecture.camera_features, len(spaces.images)
        self.sketches = nn.ModuleList(Sketch(runs, image, features, hidden) for image in spaces.images)
        unread = set(architecture.columns_of([*spaces.hidden, *architecture.missing]))
        private = [column for column in architecture.columns_of(spaces.hidden) if column < spaces.obs_dim]
        known = [column for column in range(spaces.obs_dim) if column not in unread]
        for name, columns in ("private", private), ("known", known):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.int64), persistent=False)
        sights = cameras * architecture.sight
        self.state, self.state_scale = Dense(runs, sights, len(private), last=True), Standardiser(runs, len(private))
        self.cloning = nn.Sequential(*mlp(runs, sights + len(known), 2 * hidden, architecture.actions, normed=1))
        self.change_scale = Standardiser(runs, cameras * architecture.embedding)
        self.inverse = nn.Sequential(
            *mlp(runs, sights + cameras * architecture.embedding, hidden, spaces.action_dim, normed=1)
        )
        self.push = Dense(runs, cameras * features + spaces.action_dim, cameras * architecture.embedding, last=True)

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
        for camera, sketch, images in zip(vision.cameras, self.sketches, vision.images(frames), strict=True):
            newest = camera.centred(images[:, :, 0])
            images = images.flatten(1, 2)
            if shift:
                images = shifted(images, camera.shape, (offsets * shift * camera.shape[0]).round().long())
            embedded.append(camera.embed(camera.centred(images)).unflatten(1, frames.shape[1:3]))
            loss = loss + IMAGE * sketch(embedded[-1][:, :, 0, OUTLINE:], newest)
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
            learned = sights.unflatten(-1, (len(vision.cameras), -1))[..., -architecture.camera_features :].flatten(2)
            change = self.change_scale.fit(embeddings[:, :, -1] - embeddings[:, :, 0])
            loss = loss + INVERSE * error(self.inverse(torch.cat((sights, change), -1)), first, acted)
            loss = loss + MOTION * error(self.push(torch.cat((learned, first), -1)), change.detach(), acted)
        if seen:  # the other networks have learned to read the stored descriptions, above all the demonstrations'
            stored = before[..., architecture.spaces.obs_dim :]
            if architecture.clonable:
                loss = loss + INERTIA * (error(sights, stored, slice(shown or None)) + error(sights, stored) / 10)
        return loss
