"""CoPT-AIL as its authors ran it, and as their Algorithm 3 prints it."""

from dataclasses import dataclass, replace

from torch import Tensor

from copt.core.batch import Batch
from copt.core.method import Method
from copt.core.settings import Weight, used
from copt.core.steps import Context
from copt.methods.copt_ail import DensityReward
from copt.methods.presets import AUTHORS

ACTION_EDGE = 1 - 1e-5


@dataclass(frozen=True, kw_only=True)
class AuthorsCloning(Method):
    """The cloning loss of the authors' code, which their ablations share."""

    atanh_weight: Weight = 0.1
    """The weight in cloning of the squared error before tanh."""

    def cloning_loss(self, ctx: Context, batch: Batch) -> Tensor:
        """E[-log π(a|s)] + w·MSE(u, atanh a), where tanh u is the mean."""
        policy = ctx.nets.policy(batch.obs)
        if ctx.nets.discrete or not used(self.atanh_weight):
            return -policy.log_prob(batch.action).mean(-1)
        action = batch.action.clamp(-ACTION_EDGE, ACTION_EDGE)
        error = (policy.logits - action.atanh()).square().mean((-2, -1))
        return self.atanh_weight * error - policy.log_prob(action).mean(-1)


@dataclass(frozen=True, kw_only=True)
class CoptAilPaper(DensityReward, AuthorsCloning):
    """The paper's method has no more than its reward and its cloning loss."""


_paper = replace(
    CoptAilPaper(**AUTHORS),
    critics=2,
    batch_size=256,
    expert_share=0.2,
    actor_every=2,
    density_rate=1e-5,
    density_decay=1e-4,
    reward_every=20,
)
METHODS = {
    "copt-ail-paper": _paper,
    "copt-ail-printed-paper": replace(_paper, atanh_weight=0.0, per_dimension=False, recent_rows=1000),
}
