"""Tells RLlib's metrics and callbacks of the episodes that a runner plays."""

from math import ceil
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics import NUM_EPISODES, NUM_EPISODES_LIFETIME
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from copt.envs.flat import FlatEnv
from copt.envs.simulators import Simulator, Transitions, VectorSimulator
from copt.rollout.loop import Observer

EPISODE_EVENTS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end", "on_sample_end")


class EpisodeReporter(Observer):
    """RLlib's episode objects are slow to fill, so they exist only where the user has callbacks."""

    def __init__(self, runner: Any, metrics: MetricsLogger) -> None:
        self.runner, self.config, self.metrics = runner, runner.config, metrics
        self.callbacks = [each() for each in self.config.runner_callbacks]
        self.has_callbacks = bool(self.callbacks) or any(getattr(self.config, f"callbacks_{x}") for x in EPISODE_EVENTS)
        self._episodes: dict[tuple[int, int], SingleAgentEpisode] = {}
        self._sampled: dict[str, SingleAgentEpisode] = {}

    def opened(self, simulator: Simulator) -> None:
        self._call("on_environment_created", env=_env_of(simulator), env_context=self.runner.env_context())

    def before_step(self, simulator: Simulator, acting: np.ndarray) -> None:
        for slot in np.flatnonzero(acting).tolist() if self.has_callbacks else ():
            if not simulator.steps[slot] or (id(simulator), slot) not in self._episodes:
                env = simulator.env
                episode = SingleAgentEpisode(observation_space=_kept_space(env), action_space=env.action_space)
                self._episodes[id(simulator), slot] = episode
                self._call_for_episode("on_episode_created", simulator, slot)
                episode.add_env_reset(_kept(env, simulator.obs[slot].copy()))
                self._call_for_episode("on_episode_start", simulator, slot)

    def after_step(self, simulator: Simulator, transitions: Transitions) -> None:
        for row, slot in enumerate(transitions.slots.tolist() if self.has_callbacks else ()):
            episode = self._episodes[id(simulator), slot]
            episode.add_env_step(
                _kept(simulator.env, transitions.next_obs[row]),
                transitions.action[row],
                float(transitions.reward[row]),
                dict(transitions.info(slot)),
                terminated=bool(transitions.terminated[row]),
                truncated=bool(transitions.truncated[row]),
            )
            self._sampled[episode.id_] = episode
            self._call_for_episode("on_episode_step", simulator, slot)
            if episode.is_done:
                self._call_for_episode("on_episode_end", simulator, slot, prev_episode_chunks=[])
                del self._episodes[id(simulator), slot]
        for row in (transitions.terminated | transitions.truncated).nonzero()[0]:
            self._log_episode(simulator, transitions.slots[row], transitions.terminated[row])

    def after_request(self) -> None:
        """A round or an evaluation is over."""
        sampled, self._sampled = list(self._sampled.values()), {}
        self._call("on_sample_end", samples=sampled)

    def _log_episode(self, simulator: Simulator, slot: int, terminated: bool) -> None:
        self.metrics.log_value(NUM_EPISODES, 1, reduce="sum")
        self.metrics.log_value(NUM_EPISODES_LIFETIME, 1, reduce="lifetime_sum")
        if not terminated and simulator.cuts[slot] <= simulator.steps[slot] < simulator.env.limit:
            return  # the return of an episode that training has cut short says little
        window = ceil(self.config.metrics_num_episodes_for_smoothing / max(1, self.config.num_env_runners))
        for name, value in ("return", simulator.returns[slot]), ("len", simulator.steps[slot]):
            for reduce in "mean", "min", "max":
                self.metrics.log_value(f"episode_{name}_{reduce}", value.item(), reduce=reduce, window=window)

    def _call_for_episode(self, event: str, simulator: Simulator, slot: int, **more: Any) -> None:
        episode, module = self._episodes[id(simulator), slot], self.runner.module
        self._call(event, episode=episode, env=_env_of(simulator), env_index=slot, rl_module=module, **more)

    def _call(self, event: str, **arguments: Any) -> None:
        arguments |= {"env_runner": self.runner, "metrics_logger": self.metrics}
        make_callback(event, self.callbacks, getattr(self.config, f"callbacks_{event}"), kwargs=arguments)


def _kept(env: FlatEnv, row: np.ndarray) -> Any:
    """An observation as an episode holds it: the packed row, or with cameras its `vectors` and its uint8 `frames`."""
    return dict(zip(("vectors", "frames"), env.spaces.split(row), strict=True)) if env.spaces.images else row


def _kept_space(env: FlatEnv) -> Space:
    if not env.spaces.images:
        return env.observation_space
    vectors = Box(-np.inf, np.inf, (env.spaces.obs_dim,), np.float32)
    return Dict(vectors=vectors, frames=Box(0, 255, (env.spaces.pixels,), np.uint8))


def _env_of(simulator: Simulator) -> Any:
    """The user's vector environment, or else an object whose `envs` are the single ones, as under RLlib."""
    return simulator.adapter.vector_env if isinstance(simulator, VectorSimulator) else simulator
