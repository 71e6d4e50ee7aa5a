"""The CoPT-AIL authors' ablations, which use OPT-AIL's reward (Xu et al., 2024) without its optimism term."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from copt.core.batch import Batch
from copt.core.losses import moment_loss
from copt.core.networks import Architecture, Scorer
from copt.core.optimisers import Rule
from copt.core.settings import Scalar, Weight
from copt.core.steps import Context, Networks, Step
from copt.methods.adversary import contrast_loss
from copt.methods.copt_ail_paper import AuthorsCloning
from copt.methods.presets import AUTHORS


@dataclass(frozen=True, kw_only=True)
class OptAil(AuthorsCloning):
    """r = tanh(MLP(LayerNorm([s, a]))), trained on E_π[r] - E_E[r] + λ·GP(1)."""

    reward_networks = ("reward",)

    reward_rate: Scalar = 3e-5
    """Adam's rate for the reward."""
    penalty_weight: Weight = 10.0
    """The weight of the gradient penalty on the reward."""

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        scorer = Scorer(runs, architecture.pair, self.width, norm_inputs=True)
        return super().networks(runs, architecture) | {"reward": nn.Sequential(scorer, nn.Tanh())}

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        return nets.reward(nets.pair(batch))

    def reward_loss(self, ctx: Context) -> Tensor:
        """E_π[r] - E_E[r], with a gradient penalty centred on 1."""
        rows = ctx.nets.pair(ctx.contrast(self.reward_rows))
        return contrast_loss(ctx, ctx.nets.reward, rows, moment_loss, self.penalty_weight, centre=1)

    def reward_steps(self) -> list[Step]:
        return [Step("reward", self.reward_loss, {"reward": Rule(self.reward_rate)}, on_batch=False, beside=True)]


_ail = OptAil(**AUTHORS)
METHODS = {"ail-paper": _ail, "policy-pretrained-ail-paper": replace(_ail, pretrain_policy=1.0)}
