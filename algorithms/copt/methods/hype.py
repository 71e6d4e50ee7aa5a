"""HyPE (Ren et al., 2024): FILTER's loop, with expert rows in each batch in place of expert resets."""

from dataclasses import dataclass
from typing import Any

from copt.core.losses import PerRun
from copt.core.settings import Count, Share
from copt.core.steps import Context
from copt.methods.filter import PUBLISHED_FILTER, Filter


@dataclass(frozen=True, kw_only=True)
class Hype(Filter):
    """Moment matching whose critic also learns from expert rows."""

    expert_resets: Share = 0.0
    expert_share: Share = 0.5
    rollouts_kept: Count = 4000
    fading_share: bool = False
    """As published for Hopper: the share halves by 200,000 updates and falls to a twentieth by a million."""

    def share_of_expert(self, ctx: Context) -> PerRun:
        if not self.fading_share:
            return self.expert_share
        early, late = (ctx.updates / 2e5).clamp(max=1), ((ctx.updates - 2e5) / 8e5).clamp(0, 1)
        return self.expert_share * (1 - 0.5 * early - 0.45 * late)


_published: dict[str, Any] = {
    "expert_share": 0.2,
    "cycle_steps_for_critic": 10_000,
    "reward_rate": 8e-4,
    "fading_share": True,
}
METHODS = {"hype": Hype(), "hype-paper": Hype(**PUBLISHED_FILTER | _published)}
