"""The part of `Method` that prepares what its other networks read: cameras' descriptions and completed recordings."""

from dataclasses import dataclass
from typing import Annotated

from torch import Tensor, nn

from copt.core.architecture import Architecture
from copt.core.completion import Completion
from copt.core.optimisers import Rule, cosine
from copt.core.settings import Count, Range, Scalar, Settings
from copt.core.steps import Context, Phase, Refit, Step
from copt.core.vision import Vision
from copt.core.vision_losses import VisionLosses

COMPLETION_BATCH = 256
LABEL_GROWTH = 0.125


@dataclass(frozen=True, kw_only=True)
class MethodAnnotations(Settings):
    """These networks learn in bursts. After each, what they say of every stored step is written into the replay."""

    camera_width: Annotated[int, Range(1, 256)] = 32
    """The channels of a camera's first convolution. Its other layers grow in proportion."""
    camera_features: Annotated[int, Range(1, 1024)] = 20
    """How many numbers an image is reduced to."""
    camera_frames: Annotated[int, Range(1, 5)] = 4
    """How many images of each camera the policy reads: those of 0, 1, 4, 16 and 64 steps ago."""
    camera_batch: Annotated[int, Range(8, 1 << 16)] = 64
    """Transitions in each step of the cameras' networks."""
    camera_rate: Scalar = 2e-3
    """Adam's rate for the cameras' networks."""
    camera_shift: Annotated[float, Range(0, 0.5)] = 0.0
    """In training, images are shifted at random by up to this share of their height."""
    camera_pretrain_steps: Count = 1500
    """Steps of the cameras' networks before the policy is cloned."""
    camera_updates_per_step: Annotated[float, Range(0, 1e3)] = 0.15
    """Steps of the cameras' networks for each environment step."""
    full_state: bool = True
    """If `env.policy_keys` hides some vector parts, they and the other vectors describe the whole scene. The critic and
    the reward then learn sooner without the cameras."""
    completion_rate: Scalar = 2e-3
    """Adam's rate for the model that infers the actions or parts that the recordings lack."""
    completion_steps: Count = 1500
    """Steps of that model before it first completes the recordings."""
    completion_updates_per_step: Annotated[float, Range(0, 1e3)] = 0.25
    """Steps of that model for each environment step."""

    def annotators(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        """The networks that these spaces and recordings need, whatever the method."""
        nets: dict[str, nn.Module] = {}
        if architecture.spaces.images:
            nets |= {"vision": Vision(runs, architecture), "vision_losses": VisionLosses(runs, architecture)}
        return nets | ({"completion": Completion(runs, architecture)} if architecture.incomplete else {})

    def _vision_step(self, name: str, shown: int, seen: int, rule: Rule) -> Step:
        def loss(ctx: Context) -> Tensor:
            return ctx.nets.vision_losses(ctx, shown, seen, self.camera_shift)

        return Step(name, loss, {"vision": rule, "vision_losses": rule}, on_batch=False)

    def camera_pretraining(self, architecture: Architecture) -> list[Phase]:
        """Fit the cameras' networks to the demonstrations, if those are enough to clone from."""
        count = self.camera_pretrain_steps
        if not (count and _has_frames(architecture) and architecture.clonable):
            return []
        rule = Rule(self.camera_rate, schedule=lambda done: cosine(done, count))
        return [Phase([self._vision_step("first_vision", self.camera_batch, 0, rule)], count)]

    def refits(self, architecture: Architecture) -> list[Refit]:
        """What is trained further on the learner's steps, in order."""
        refits = []
        if architecture.spaces.images:
            shown = self.camera_batch // 4 * _has_frames(architecture)
            step = self._vision_step("vision", shown, self.camera_batch - shown, Rule(self.camera_rate))
            first = 0 if self.camera_pretraining(architecture) else self.camera_pretrain_steps
            refits.append(
                Refit(step, self.camera_updates_per_step, first, 1, lambda nets, to: to.describe(nets.vision))
            )
        if architecture.incomplete:

            def loss(ctx: Context) -> Tensor:
                return ctx.nets.completion.loss(ctx.replay, ctx.replay.policy_index(ctx.rng.uniform(COMPLETION_BATCH)))

            step = Step("completion", loss, {"completion": Rule(self.completion_rate)}, on_batch=False)
            rate, first = self.completion_updates_per_step, self.completion_steps
            refits.append(Refit(step, rate, first, LABEL_GROWTH, lambda nets, to: nets.completion.complete(to)))
        return refits


def _has_frames(architecture: Architecture) -> bool:
    return any(image.name not in architecture.missing for image in architecture.spaces.images)
