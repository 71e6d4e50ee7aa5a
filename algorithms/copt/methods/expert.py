"""Reinforcement learning on the true reward, to make experts. No other method is given that reward."""

from dataclasses import dataclass
from typing import Annotated, Any

from torch import Tensor, nn

from copt.core.method import Method
from copt.core.networks import Architecture, Critic
from copt.core.settings import Count, Period, Range, Scalar, Share
from copt.core.steps import Context, Step
from copt.errors import InputError
from copt.methods.presets import PUBLISHED
from copt.spaces import Spaces

FINAL_NOISE = 0.1


@dataclass(frozen=True, kw_only=True)
class Expert(Method):
    """SAC with n-step returns; with `policy_head="noisy"`, DrQ-v2 on states (Yarats et al., 2021)."""

    needs_demos = False

    absorbing: bool = False
    expert_share: Share = 0.0
    n_step: Period = 5
    actor_rate: Scalar = 1.5e-3
    cut_share: Share = 0.0
    random_steps: Count = 2000
    learning_starts: Count = 1000
    replay_size: Annotated[int, Range(1, 1 << 24)] = 1_000_000
    noise_steps: Annotated[float, Range(1, 1e9, stacks=True)] = 100_000.0
    """DrQ-v2's noise falls from 1 to 0.1 over this many steps."""

    def check(self, spaces: Spaces, has_states: bool) -> None:
        super().check(spaces, has_states)
        if self.expert_share or self.pretrain_policy or self.absorbing:
            raise InputError(f"{self.name} has no demonstrations: leave expert_share, pretrain_policy, absorbing at 0.")

    def critic(self, runs: int, architecture: Architecture) -> nn.Module:
        normed = 2 * self.layer_norm
        return Critic(
            runs, architecture, width=self.width, heads=self.critics, normed=normed, trunk_width=self.policy_trunk
        )

    def window_reward(self, ctx: Context, index: Tensor, length: Tensor) -> Tensor:
        """True rewards are stored, so the exact sum is cheap."""
        return self.stored_reward(ctx, index, length)

    def lower_noise(self, ctx: Context) -> None:
        """Set the exploration noise for the steps taken so far."""
        env_steps = self.learning_starts + ctx.updates / self.updates_per_step
        ctx.nets.policy.std[:, 0, 0] = 1 - (1 - FINAL_NOISE) * (env_steps / self.noise_steps).clamp(max=1)

    def steps(self) -> list[Step]:
        noise = [Step("noise", self.lower_noise, on_batch=False)] if self.policy_head == "noisy" else []
        return [*noise, *super().steps()]


_drq: dict[str, Any] = {
    "width": 1024,
    "policy_head": "noisy",
    "policy_trunk": 50,
    "critics": 2,
    "batch_size": 256,
    "expert_share": 0.0,
    "n_step": 3,
    "critic_rate": 1e-4,
    "actor_rate": 1e-4,
    "tau": 0.01,
    "alpha": 0.0,
    "updates_per_step": 0.5,
    "learning_starts": 2000,
    "round_steps": 100,
}
METHODS = {"expert": Expert(), "expert-paper": Expert(**PUBLISHED | _drq)}
