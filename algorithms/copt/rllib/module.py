"""The RLModule: a method's networks on the learner, and the actor alone anywhere else."""

from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from copt.core.scaling import Scaling
from copt.core.stored import VISION
from copt.core.vision import vision_for
from copt.errors import InputError
from copt.training.collector import select


class ImitationModule(TorchRLModule, InferenceOnlyAPI):
    """Acts as the first run's policy does, in the environment's units. `model_config` holds `runs` and `architecture`.

    It keeps no state: observations are packed rows [B, d], or [B, window, d] for a policy that remembers some, and of
    a chunk of actions it returns the first.
    """

    model_config: Any

    def setup(self) -> None:
        runs, self.architecture = self.model_config["runs"], self.model_config["architecture"]
        self.scaling = Scaling(self.architecture)
        if self.inference_only:
            self.actor, self.vision = self.architecture.actor(1), vision_for(1, self.architecture)
            self.requires_grad_(False)
        else:
            self.nets = runs[0].method.build(self.architecture, [run.seed for run in runs])

    def get_non_inference_attributes(self) -> list[str]:
        return ["nets"]

    def get_state(self, *args: Any, inference_only: bool = False, **kwargs: Any) -> dict[str, Any]:
        """Copies of the weights. With `inference_only`, those that an inference-only module takes."""
        state = self.state_dict()
        if inference_only and not self.inference_only:
            cameras = vision.state_dict(prefix=VISION) if (vision := self._vision()) else {}
            acting = select(self._actor().state_dict(prefix="actor.") | cameras, [0])
            state = self.scaling.state_dict(prefix="scaling.") | acting
        return {key: value.detach().to("cpu", copy=True).numpy() for key, value in state.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Load every weight in place. RLlib's own would pass over missing and unknown ones."""
        own = {key: tuple(value.shape) for key, value in self.state_dict().items()}
        given = {key: tuple(value.shape) for key, value in state.items()}
        if wrong := sorted(key for key in own | given if own.get(key) != given.get(key)):
            raise InputError(f"These weights are of another method or size: {', '.join(wrong[:3])} does not fit.")
        self.load_state_dict({key: torch.as_tensor(value.copy()) for key, value in state.items()})

    def _actor(self) -> Any:
        return self.actor if self.inference_only else getattr(self.nets, "average", self.nets.policy)

    def _vision(self) -> Any:
        return getattr(self if self.inference_only else self.nets, "vision", None)

    def _act(self, batch: dict[str, Any], *, explore: bool) -> dict[str, Any]:
        history = torch.as_tensor(batch[Columns.OBS], dtype=torch.float32)
        history = history[:, None] if history.ndim == 2 else history
        if history.shape[1:] != (shape := (self.architecture.window, self.architecture.spaces.row_dim)):
            raise InputError(f"This module takes observations [batch, {shape[0]}, {shape[1]}]. Use algo.policy().act.")
        runs = 1 if self.inference_only else len(self.model_config["runs"])
        history = history.expand(runs, -1, -1, -1)
        history = vision(history) if (vision := self._vision()) else history
        policy = self._actor()(self.scaling.encoder(history))
        unit = policy.sample(torch.rand_like(policy.logits)) if explore else policy.mode
        action = self.scaling.actions.from_unit(unit[0], history[0, :, -1])[:, 0]
        return {Columns.ACTIONS: action.reshape(len(action), *self.architecture.spaces.action_shape)}

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._act(batch, explore=False)

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._act(batch, explore=True)
