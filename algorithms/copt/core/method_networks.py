"""The part of `Method` that chooses and builds its networks."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from copt.core.actions import tracked_columns
from copt.core.batch import Rows
from copt.core.encoder import EncoderSettings
from copt.core.features import meeting_columns, wrapping_columns
from copt.core.heads import HeadSettings, NoisyHead
from copt.core.hyperparameters import (
    ActorSettings,
    CloningSettings,
    CriticSettings,
    InteractionSettings,
    NetworkSettings,
)
from copt.core.layers import initialise
from copt.core.method_annotations import MethodAnnotations
from copt.core.networks import Architecture, Constant, Critic
from copt.core.settings import used
from copt.core.steps import Networks
from copt.errors import InputError
from copt.spaces import Spaces

_SET_BY = {
    "width": "policy_width",
    "depth": "policy_depth",
    "modes": "policy_modes",
    "head": "policy_head",
    "trunk": "policy_trunk",
    "layer_norm": "layer_norm",
    "compress": "scale_inputs",
    "absorbing": "absorbing",
    "history": "history",
    "chunk": "chunk",
}
"""The hyperparameter behind each field of an `Architecture`."""


def hyperparameters_of(architecture: Architecture) -> dict[str, Any]:
    """The hyperparameters that give a policy this network."""
    fields = {key: getattr(architecture, field) for field, key in _SET_BY.items()}
    if architecture.spaces.images:
        fields |= {key: getattr(architecture, key) for key in ("camera_width", "camera_features")}
        fields["camera_frames"] = len(architecture.lags)
    return fields | {"relative_actions": bool(architecture.anchors)}


def _layout(spaces: Spaces) -> str:
    parts = ", ".join(f"{part.name} ({part.width})" for part in spaces.all_parts if part.name)
    actions = f"from {spaces.low} to {spaces.high}" if spaces.low else f"of {spaces.choices or spaces.branches} choices"
    return f"the observations {parts or f'of {spaces.obs_dim} values'} and actions {actions}"


@dataclass(frozen=True, kw_only=True)
class MethodNetworks(
    MethodAnnotations,
    InteractionSettings,
    ActorSettings,
    CriticSettings,
    CloningSettings,
    HeadSettings,
    EncoderSettings,
    NetworkSettings,
):
    """The shared hyperparameters, and the networks that follow from them."""

    def architecture(self, spaces: Spaces, demos: Rows | None = None) -> Architecture:
        """The networks' shapes. What is chosen from the demonstrations is left out if there are none."""
        if self.relative_actions and demos and not demos.action.size:
            raise InputError(
                "relative_actions is chosen from the recordings' actions, and there are none. Switch it off."
            )
        anchors = tracked_columns(demos, spaces) if self.relative_actions and demos else ()
        if anchors and max(anchors) < 0:
            raise InputError(
                "relative_actions is for actions that are target positions, but no action in the demonstrations stays "
                "near any column of the observation in the same units. Switch it off, or observe the position too."
            )
        return Architecture(
            spaces=spaces,
            width=self.policy_width or self.width,
            depth=self.policy_depth,
            modes=self.policy_modes,
            head=self.policy_head,
            trunk=self.policy_trunk,
            layer_norm=self.layer_norm,
            compress=self.scale_inputs,
            absorbing=self.absorbing and spaces.terminates,
            history=self.history,
            chunk=self.chunk,
            anchors=anchors,
            differences=meeting_columns(demos) if self.derived_inputs and demos else (),
            angles=wrapping_columns(demos) if self.derived_inputs and demos else (),
            camera_width=self.camera_width * bool(spaces.images),
            camera_features=self.camera_features * bool(spaces.images),
            full_state=self.full_state and bool(spaces.images) and not spaces.columns.keys().isdisjoint(spaces.hidden),
            lags=(0, *(4**place for place in range(self.camera_frames - 1 if spaces.images else 0))),
        )

    def architecture_from(self, saved: Architecture, spaces: Spaces) -> Architecture:
        """A saved policy's architecture, for a run that starts from it. Settings that contradict it are refused."""
        theirs = replace(saved.spaces, parts=saved.spaces.parts or spaces.parts, terminates=spaces.terminates)
        if _layout(theirs) != _layout(spaces):
            raise InputError(
                f"The policy to start from was made for {_layout(theirs)}, but the environment has {_layout(spaces)}."
            )
        if set(saved.spaces.hidden) != set(spaces.hidden):
            names = [part.name for part in theirs.policy_parts]
            raise InputError(f"The policy to start from reads the parts {names}. Give the same as env.policy_keys.")
        own = self.architecture(spaces)
        ours = hyperparameters_of(own) | {"relative_actions": self.relative_actions}
        needed = {key: value for key, value in hyperparameters_of(saved).items() if value != ours[key]}
        if not spaces.terminates:  # the flag is an input that stays 0
            needed.pop("absorbing", None)
        if needed:
            settings = " ".join(f"hyperparameters.{key}={str(value).lower()}" for key, value in needed.items())
            raise InputError(f"The policy to start from has another network than this run would. Set {settings}.")
        return replace(saved, spaces=spaces, missing=(), actionless=False)

    def critic(self, runs: int, architecture: Architecture) -> nn.Module:
        """A critic network, of which the target is a second one."""
        return Critic(runs, architecture, width=self.width, heads=self.critics, normed=2 * self.layer_norm)

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        """Every network of the method, by the name under which `ctx.nets` has it."""
        nets = {"policy": architecture.actor(runs), "critic": self.critic(runs, architecture)}
        if used(self.tau):
            nets["target"] = self.critic(runs, architecture)
        if used(self.average_rate):
            nets["average"] = architecture.actor(runs)
        if used(self.anchor_weight):
            nets["clone"] = architecture.actor(runs)
        if self.learn_alpha:
            nets["log_alpha"] = Constant(runs)
        return nets

    def build(self, architecture: Architecture, seeds: list[int]) -> Networks:
        """The `networks` of a stack, with each run's first weights drawn from its seed."""
        networks = self.networks(len(seeds), architecture) | self.annotators(len(seeds), architecture)
        for name, network in networks.items():
            copy_of = {"target": "critic", "average": "policy"}
            initialise(network, copy_of.get(name, name), seeds, orthogonal=self.orthogonal)
            if isinstance(network, NoisyHead):
                network.std.fill_(self.action_noise)
        return Networks(architecture, networks)
