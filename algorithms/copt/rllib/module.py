"""The RLModule: a method's networks on the learner, and the actor alone anywhere else."""

from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from copt.core.scaling import Scaling


class ImitationModule(TorchRLModule, InferenceOnlyAPI):
    """`model_config` holds the `runs` and `spaces`. Acting is by the first run, in the environment's units."""

    model_config: Any

    def setup(self) -> None:
        runs, spaces = self.model_config["runs"], self.model_config["spaces"]
        method = runs[0].method
        architecture = method.architecture(spaces)
        self.scaling = Scaling(architecture)
        self.actor = architecture.actor(1)
        self.actor.requires_grad_(False)
        if not self.inference_only:
            self.nets = method.build(spaces, [run.seed for run in runs])

    def get_non_inference_attributes(self) -> list[str]:
        return ["nets"]

    def _act(self, batch: dict[str, Any], *, explore: bool) -> dict[str, Any]:
        policy = self.actor(self.scaling.features(batch[Columns.OBS])[None])
        action = policy.sample(torch.rand_like(policy.logits)) if explore else policy.mode
        return {Columns.ACTIONS: self.scaling.from_unit(action[0])}

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._act(batch, explore=False)

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._act(batch, explore=True)
