"""The loss of a network that tells the expert's rows from the learner's."""

from collections.abc import Callable

from torch import Tensor, nn

from copt.core.losses import PerRun, gradient_penalty
from copt.core.settings import used
from copt.core.steps import Context


def contrast_loss(
    ctx: Context,
    network: nn.Module,
    rows: Tensor,
    fit: Callable[[Tensor, Tensor], Tensor],
    penalty_weight: PerRun,
    *,
    centre: float,
) -> Tensor:
    """fit(expert scores, learner scores) + weight·GP(centre), on `rows` laid out as by `Context.contrast`."""
    loss = fit(*network(rows).chunk(2, 1))
    if not used(penalty_weight):
        return loss
    expert, policy = rows.chunk(2, 1)
    return loss + penalty_weight * gradient_penalty(network, expert, policy, ctx.rng.uniform(expert.shape[1]), centre)
