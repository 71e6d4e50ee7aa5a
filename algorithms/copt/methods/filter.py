"""FILTER (Swamy et al., 2023): moment matching in which some episodes start at expert states."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from copt.core.batch import Batch
from copt.core.losses import moment_loss
from copt.core.method import Method
from copt.core.networks import Architecture, Scorer
from copt.core.optimisers import Rule
from copt.core.replay import ROLLOUTS
from copt.core.settings import Count, Period, Scalar, Share, Size, Weight
from copt.core.steps import Context, Networks, Step
from copt.methods.adversary import contrast_loss
from copt.methods.presets import PUBLISHED

SLOPE = 0.4


@dataclass(frozen=True, kw_only=True)
class Filter(Method):
    """The reward is -f, where the cost f learns from rollouts of its own. `expert_resets=0` is moment matching.

    Departs from the paper: batches hold the shared `expert_share` of expert rows. Where a fall does not end the
    episode, resets alone give too few steps near the expert to learn from.
    """

    reward_networks = ("reward",)

    expert_resets: Share = 0.5
    cycle_steps_for_critic: Size = 200
    """Environment steps in each cycle that the critic learns from."""
    cycle_steps_for_reward: Size = 50
    """Environment steps in each cycle that are rolled out for the cost alone."""
    rollouts_kept: Count = 0
    """The cost sees this many newest rollout steps (best response), or with 0 all of them (no regret)."""
    reward_rate: Scalar = 1e-3
    """The cost's learning rate."""
    reward_repeats: Period = 25
    """Gradient steps of the cost at the end of each cycle."""
    sign_steps: bool = False
    """As published: a new optimistic Adam for each step, which makes it a sign step, at a rate that falls as 1/k."""
    penalty_weight: Weight = 10.0
    """The weight of the gradient penalty on the cost."""

    @property
    def reward_cycle(self) -> tuple[int, int, int]:
        return self.cycle_steps_for_critic, self.cycle_steps_for_reward, self.rollouts_kept or self.replay_size

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        return super().networks(runs, architecture) | {"reward": Scorer(runs, architecture.pair, self.width)}

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        return nets.reward(nets.pair(batch))

    def reward_loss(self, ctx: Context) -> Tensor:
        """E_π[r] - E_E[r] on the reward's own rollouts, with a gradient penalty."""
        rows = ctx.nets.pair(ctx.contrast(self.reward_rows, ROLLOUTS))
        return contrast_loss(ctx, ctx.nets.reward, rows, moment_loss, self.penalty_weight, centre=SLOPE)

    def cycle_steps(self) -> list[Step]:
        falling = Rule(self.reward_rate, "sign", schedule=lambda count: 1 / (count - 1).clamp(min=1))
        moves = {"reward": falling if self.sign_steps else Rule(self.reward_rate)}
        return [Step("reward", self.reward_loss, moves, repeats=self.reward_repeats, on_batch=False)]


PUBLISHED_FILTER: dict[str, Any] = PUBLISHED | {
    "critics": 2,
    "batch_size": 256,
    "expert_share": 0.0,
    "gamma": 0.98,
    "tau": 0.02,
    "critic_rate": 7.3e-4,
    "actor_rate": 7.3e-4,
    "alpha": 1.0,
    "learn_alpha": True,
    "optimistic": True,
    "learning_starts": 0,
    "round_steps": 64,
    "replay_size": 1_000_000,
    "cycle_steps_for_critic": 5000,
    "cycle_steps_for_reward": 4000,
    "reward_batch": 4096,
    "reward_rate": 8e-3,
    "reward_repeats": 1,
    "sign_steps": True,
}
METHODS = {"filter": Filter(), "filter-paper": Filter(**PUBLISHED_FILTER)}
