"""A method of your own: `copt run quickstart method=least_squares:LeastSquares`, from this folder."""

from dataclasses import dataclass

from torch import Tensor, nn

from copt.core.batch import Batch
from copt.core.method import Method
from copt.core.networks import Architecture, Scorer
from copt.core.optimisers import Rule
from copt.core.settings import Scalar
from copt.core.steps import Context, Networks, Step


@dataclass(frozen=True, kw_only=True)
class LeastSquares(Method):
    """The reward is a least-squares classifier of (s, a): 1 on the expert's rows and -1 on the learner's."""

    reward_networks = ("judge",)
    judge_rate: Scalar = 1e-3  # a hyperparameter like any other: checked, searched, stacked and logged

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        return super().networks(runs, architecture) | {"judge": Scorer(runs, architecture.pair, self.width)}

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        return nets.judge(batch.pair).clamp(-1, 1)

    def judge_loss(self, ctx: Context) -> Tensor:
        rows = ctx.contrast(self.reward_rows)
        return (ctx.nets.judge(rows.pair) - (2 * rows.expert - 1)).square().mean(-1)

    def reward_steps(self) -> list[Step]:
        return [Step("judge", self.judge_loss, {"judge": Rule(self.judge_rate)}, every=4, on_batch=False)]
