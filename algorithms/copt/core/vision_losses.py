"""What teaches the cameras' networks. No reward and no critic is involved, so every method gets the same eyes."""

import torch
from torch import Tensor, nn

from copt.core.architecture import OUTLINE, Architecture
from copt.core.layers import Dense, Standardiser, mlp
from copt.core.steps import Context
from copt.core.vision import Waves
from copt.spaces import Part

SKETCH_FREQUENCIES = 6
WEIGHTS = {"image": 5.0, "cloning": 1.0, "state": 5.0, "inverse": 1.0, "change": 0.3, "inertia": 1.0}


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
    """The small networks that read the cameras' descriptions in training, and are then left behind.

    A description has to show the `image` again, the expert's next actions (`cloning`), the `state` that is hidden from
    the policy, the action behind a step (`inverse`) and the `change` that an action makes. With `inertia` it also stays
    near the stored description, which the other networks have learned to read.
    """

    private: Tensor
    public: Tensor

    def __init__(self, runs: int, architecture: Architecture) -> None:
        super().__init__()
        self.architecture, spaces = architecture, architecture.spaces
        hidden, features, cameras = 8 * architecture.camera_width, architecture.camera_features, len(spaces.images)
        private = architecture.columns_of(set(spaces.hidden) & set(spaces.columns))
        public = architecture.columns_of(set(spaces.columns) - {*spaces.hidden, *architecture.missing})
        for name, columns in ("private", private), ("public", public):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.int64), persistent=False)
        sights, embeddings = cameras * architecture.sight, cameras * architecture.embedding
        self.sketches = nn.ModuleList(Sketch(runs, image, features, hidden) for image in spaces.images)
        self.cloning = nn.Sequential(*mlp(runs, sights + len(public), 2 * hidden, architecture.actions, normed=1))
        self.state, self.state_scale = Dense(runs, sights, len(private), last=True), Standardiser(runs, len(private))
        self.inverse = nn.Sequential(*mlp(runs, sights + embeddings, hidden, spaces.action_dim, normed=1))
        self.change = Dense(runs, cameras * features + spaces.action_dim, embeddings, last=True)
        self.change_scale = Standardiser(runs, embeddings)

    def _draw(self, ctx: Context, shown: int, seen: int) -> tuple[Tensor, Tensor]:
        """Transitions, and their images [runs, B, lags (+ 1), pixels]. With motion, the last is where each arrives."""
        replay, index, frames = ctx.replay, [], []
        assert replay.frames
        for expert, count in (True, shown), (False, seen):
            if count:
                uniform = ctx.rng.uniform(count)
                index.append(replay.expert_index(uniform, absorbing=False) if expert else replay.policy_index(uniform))
                slots = replay.lagged(replay.before(index[-1]))
                slots = torch.cat((slots, index[-1][..., None]), -1) if slots.shape[-1] > 1 else slots
                frames.append(replay.frames.images(slots, expert=expert))
        return torch.cat(index, 1), torch.cat(frames, 1)

    def _embed(self, ctx: Context, frames: Tensor, shift: float) -> tuple[Tensor, Tensor]:
        """The embeddings of `frames`, each transition's shifted alike, and the error of their sketches."""
        vision, (_, rows, moments, _) = ctx.nets.vision, frames.shape
        offsets = shift * (2 * ctx.rng.uniform(rows, 2) - 1).repeat_interleave(moments, 1)
        embeddings, errors = [], []
        for camera, sketch, images in zip(vision.cameras, self.sketches, vision.images(frames), strict=True):
            moved = images.flatten(1, 2)
            if shift:
                moved = shifted(moved, camera.shape, (offsets * camera.shape[0]).round().long())
            embeddings.append(camera.embed(camera.centred(moved)).unflatten(1, (rows, moments)))
            errors.append(sketch(embeddings[-1][:, :, 0, OUTLINE:], camera.centred(images[:, :, 0])))
        return torch.cat(embeddings, -1), torch.stack(errors).sum(0)

    def forward(self, ctx: Context, shown: int, seen: int, shift: float) -> Tensor:
        """The loss on `shown` fresh transitions of the demonstrations followed by `seen` of the learner's."""
        architecture, spaces, terms = self.architecture, self.architecture.spaces, {}
        index, frames = self._draw(ctx, shown, seen)
        obs, action = ctx.replay.stored(ctx.replay.before(index)).obs, ctx.replay[index].action
        embeddings, terms["image"] = self._embed(ctx, frames, shift)
        sights = ctx.nets.vision.describe(embeddings[:, :, : len(architecture.lags)], fit=True)

        if shown and not architecture.actionless:
            public = ctx.replay.scaling.encoder.scaled(obs).index_select(-1, self.public)
            terms["cloning"] = _error(self.cloning(torch.cat((sights, public), -1)[:, :shown]), action[:, :shown])
        # What was only inferred for the demonstrations teaches nothing, so the terms below may start after their rows.
        first = shown * bool(set(architecture.missing) & set(spaces.hidden))
        if len(self.private) and first < shown + seen:
            state = self.state_scale.fit(obs[:, first:].index_select(-1, self.private))
            terms["state"] = _error(self.state(sights[:, first:]), state)
        first = shown * architecture.actionless
        if len(architecture.lags) > 1 and first < shown + seen:
            known, taken = sights[:, first:], action[:, first:, : spaces.action_dim]
            change = self.change_scale.fit(embeddings[:, first:, -1] - embeddings[:, first:, 0])
            motion = known.unflatten(-1, (len(spaces.images), -1))[..., -architecture.camera_features :].flatten(2)
            terms["inverse"] = _error(self.inverse(torch.cat((known, change), -1)), taken)
            terms["change"] = _error(self.change(torch.cat((motion, taken), -1)), change.detach())
        if seen and architecture.clonable:
            stored = obs[..., spaces.obs_dim :]
            terms["inertia"] = _error(sights, stored) / 10 + (
                _error(sights[:, :shown], stored[:, :shown]) if shown else 0
            )
        return torch.stack([WEIGHTS[name] * term for name, term in terms.items()]).sum(0)


def _error(found: Tensor, target: Tensor) -> Tensor:
    return (found - target).abs().mean((1, 2))
