"""The Learner holds the agent. Its update replaces RLlib's, which would take every loss from one forward pass."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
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
from copt.training.snapshot_format import Snapshot, is_bulky, joined


def average_over_learners(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Our steps bypass the DDP wrapper, so they average for themselves, in one message."""
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    parts = (flat / dist.get_world_size()).split([gradient.numel() for gradient in gradients])
    return [part.view(gradient.shape) for part, gradient in zip(parts, gradients, strict=True)]


class ImitationLearner(TorchLearner):
    """Its module holds the very networks that the agent trains."""

    config: Any
    _lent: Weights
    _received: IO[bytes] | None = None

    def start(self, plan: Plan) -> None:
        """Allocate the agent. The demonstrations come this way, not in the config that every runner gets too."""
        if self.config.threads:
            torch.set_num_threads(self.config.threads)
        replica = None
        if self.config.num_learners > 1:
            replica = Replica(dist.get_rank(), average_over_learners, lambda tensor: dist.broadcast(tensor, 0))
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

    # A remote learner's camera frames travel in pieces, or Ray's object store would hold a second copy of them.

    def lend_state(self) -> tuple[Weights, dict[str, tuple[int, ...]]]:
        """The agent's state without its frames, and the shapes of those, which `lent_rows` then hands out."""
        state = self.agent.state()
        self._lent = {key: state.pop(key) for key in list(state) if is_bulky(state[key])}
        return state, {key: frames.shape for key, frames in self._lent.items()}

    def lent_rows(self, key: str, rows: slice) -> np.ndarray:
        """Some of the frames that `lend_state` left out. After the last, they are let go."""
        frames = self._lent[key] if rows.stop < len(self._lent[key]) else self._lent.pop(key)
        return frames[rows]

    def receive(self, piece: bytes, *, first: bool) -> None:
        """Keep the next piece of a snapshot on disk."""
        if first or self._received is None:
            self._received = tempfile.TemporaryFile()  # noqa: SIM115
        self._received.write(piece)

    def load_received(self) -> None:
        """Load the agent's state from the pieces received."""
        file, self._received = self._received, None
        assert file is not None
        with file:
            self.agent.load_state(Snapshot.read(file).groups["agent"])


@dataclass(frozen=True)
class _RemoteFrames:
    """Stands in for an array of frames in a snapshot, and fetches each slice as it is written."""

    shape: tuple[int, ...]
    fetch: Callable[[slice], np.ndarray]
    dtype = np.dtype(np.uint8)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.fetch(rows)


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

    def state(self) -> dict[str, Any]:
        def fetch(key: str, rows: slice) -> np.ndarray:
            return self._each(lambda learner: learner.lent_rows(key, rows), first_only=True)

        state, shapes = self._each(lambda learner: learner.lend_state(), first_only=True)
        return state | {key: _RemoteFrames(shape, partial(fetch, key)) for key, shape in shapes.items()}

    def load_state(self, state: Weights) -> None:
        if self.group.is_local or not any(map(is_bulky, state.values())):
            self._each(lambda learner: learner.agent.load_state(state))
            return
        for number, piece in enumerate(joined(Snapshot({}, {"agent": state}).pieces())):
            self._each(lambda learner, piece=piece, first=not number: learner.receive(piece, first=first))
        self._each(lambda learner: learner.load_received())

    def set_module_state(self, state: Weights) -> None:
        """Load networks and scaling into every learner."""
        self._each(lambda learner: learner.module[DEFAULT_MODULE_ID].unwrapped().set_state(state))
