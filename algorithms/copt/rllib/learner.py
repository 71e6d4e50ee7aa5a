"""The Learner holds the agent. Its update replaces RLlib's, which would take every loss from one forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from torch import Tensor

from copt.core.agent import LearnerStatus, Replica, Weights
from copt.core.batch import Rows
from copt.training.plan import Plan


def average_over_learners(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Our steps bypass the DDP wrapper, so they average for themselves, in one message."""
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    parts = (flat / dist.get_world_size()).split([gradient.numel() for gradient in gradients])
    return [part.view(gradient.shape) for part, gradient in zip(parts, gradients, strict=True)]


class ImitationLearner(TorchLearner):
    """Its module holds the very networks that the agent trains."""

    config: Any

    def start(self, plan: Plan) -> None:
        """Allocate the agent. The demonstrations come this way, not in the config that every runner gets too."""
        if self.config.threads:
            torch.set_num_threads(self.config.threads)
        replica = Replica(dist.get_rank(), average_over_learners) if self.config.num_learners > 1 else None
        module: Any = self.module[DEFAULT_MODULE_ID].unwrapped()
        self.agent = plan.agent(torch.device(self.device), module.nets, replica)
        module.scaling = self.agent.scaling

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """The agent owns its optimisers."""

    def compute_loss_for_module(self, **kwargs: Any) -> Tensor:
        raise TypeError("A method takes several gradient steps in turn, so there is no one loss; call `update`.")

    def update(self, *, training_data: Any, env_steps: int, **kwargs: Any) -> dict[str, LearnerStatus]:  # type: ignore[override]
        """Store one round of rows, and take every update that is then due."""
        columns = training_data.batch[DEFAULT_MODULE_ID]
        return {"progress": self.agent.learn(Rows(*(columns[name] for name in Rows._fields)), env_steps)}


class Learners:
    """A learner group as the trainer sees it. Every learner gets every row, so the first one's state is everyone's."""

    def __init__(self, group: LearnerGroup, plan: Plan) -> None:
        self.group = group
        self._each(lambda learner: learner.start(plan))

    def _each(self, function: Any, *, first_only: bool = False) -> Any:
        ids: Any = [0] if first_only else None
        results = self.group.foreach_learner(function, healthy_only=False, remote_actor_ids=ids)
        for result in results:
            if not result.ok:
                raise result.get()
        return next(iter(results)).get()

    def progress(self) -> LearnerStatus:
        return self._each(lambda learner: learner.agent.progress(), first_only=True)

    def pretrain(self) -> LearnerStatus:
        return self._each(lambda learner: learner.agent.pretrain())

    def learn(self, rows: Rows, env_steps: int) -> LearnerStatus:
        batch = MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(rows._asdict())}, len(rows.obs))
        data: dict[str, Any] = {"batch": batch} if self.group.is_local else {"batches": [batch] * len(self.group)}
        return self.group.update(**data, env_steps=env_steps)[0]["progress"]

    def weights(self, *names: str) -> dict[str, Weights]:
        return self._each(lambda learner: learner.agent.weights(*names), first_only=True)

    def state(self) -> Weights:
        return self._each(lambda learner: learner.agent.state(), first_only=True)

    def load_state(self, state: Weights) -> None:
        self._each(lambda learner: learner.agent.load_state(state))

    def set_module_state(self, state: Weights) -> None:
        """Load networks and scaling into every learner."""
        self._each(lambda learner: learner.module[DEFAULT_MODULE_ID].unwrapped().set_state(state))
