"""A `gymnasium.vector.VectorEnv` with NumPy values and one convention for final observations."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from copt.errors import InputError


def is_vector_env(env: Any) -> bool:
    """Whether `env` follows the interface of `VectorEnv`, which not every simulator derives from."""
    return isinstance(env, VectorEnv) or (hasattr(env, "num_envs") and hasattr(env, "single_action_space"))


def to_numpy(value: Any) -> Any:
    """Nested dicts and tuples, with each torch tensor copied to an array."""
    if isinstance(value, Mapping):
        return {key: to_numpy(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(to_numpy, value))
    return value.detach().cpu().numpy().copy() if hasattr(value, "detach") else value


def row_of(batch: Any, index: int) -> Any:
    """One environment's share of a batched observation."""
    if isinstance(batch, Mapping):
        return {key: row_of(item, index) for key, item in batch.items()}
    return tuple(row_of(item, index) for item in batch) if isinstance(batch, tuple) else batch[index]


class VectorStep(NamedTuple):
    """What one step of all environments returned."""

    obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Mapping[str, Any]
    restarted: np.ndarray
    """Where the episode ended and `obs` already belongs to the next one."""

    def final_obs(self, index: int) -> Any:
        """The observation that one environment's action led to."""
        if not self.restarted[index]:
            return row_of(self.obs, index)
        finals = self.info.get("final_obs", self.info.get("final_observation"))
        if finals is None:
            raise InputError(
                "The vector environment resets in the step that ends an episode, but gives no info['final_obs']. "
                "Add it, or correct metadata['autoreset_mode']."
            )
        return to_numpy(row_of(finals, index))

    def final_info(self, index: int, keys: Sequence[str] | None = None) -> dict[str, Any]:
        """One environment's `info` for the step that it took, or only its `keys`."""
        finals = self.info.get("final_info") if self.restarted[index] else None
        if finals is None or isinstance(finals, Mapping):
            return self._info_of(finals or self.info, index, keys)
        return dict(finals[index])

    def _info_of(self, info: Mapping[str, Any], index: int, keys: Sequence[str] | None = None) -> dict[str, Any]:
        own = {}
        for key in [key for key in keys or info if key in info]:
            value = info[key]
            is_mask = str(key).startswith("_") and str(key)[1:] in info
            if is_mask or str(key).startswith(("final_obs", "final_info")):
                continue
            if f"_{key}" in info and not info[f"_{key}"][index]:
                continue
            if isinstance(value, Mapping):
                own[key] = self._info_of(value, index)
            else:
                own[key] = to_numpy(value[index] if getattr(value, "shape", ())[:1] == self.reward.shape else value)
        return own


class VectorAdapter(gymnasium.Env):
    """Steps all environments through `reset_many` and `step_all`. As a `gymnasium.Env`, it is the first of them."""

    def __init__(self, vector_env: Any) -> None:
        self.vector_env, self.size = vector_env, int(vector_env.num_envs)
        self.observation_space, self.action_space = vector_env.single_observation_space, vector_env.single_action_space
        self.metadata = dict(getattr(vector_env, "metadata", {}))
        self.mode = AutoresetMode(self.metadata.get("autoreset_mode") or AutoresetMode.NEXT_STEP)
        inner = getattr(vector_env, "unwrapped", vector_env)
        self._takes_seed_lists = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        # Other simulators and wrappers reset every environment, whatever the mask says.
        plain_async = type(vector_env) is AsyncVectorEnv and vector_env.shared_memory
        self.resets_singly = self.mode is AutoresetMode.DISABLED or plain_async
        spec = inner.get_attr("spec")[0] if self._takes_seed_lists else getattr(inner, "spec", None)
        self.limit = getattr(getattr(spec, "config", spec), "max_episode_steps", None)
        self.ended = np.zeros(self.size, bool)
        """Where an episode has ended and the next has yet to start."""
        self._tensor: Any = None

    @property
    def members(self) -> list[gymnasium.Env] | None:
        """The single environments, if stepping them one by one is all that the vector environment does."""
        return self.vector_env.envs if type(self.vector_env) is SyncVectorEnv else None

    def reset_many(self, mask: np.ndarray, seeds: np.ndarray | None) -> Any:
        """Reset the environments in `mask`, which must be all unless `resets_singly`. Returns every observation."""
        arguments: dict[str, Any] = {} if mask.all() else {"options": {"reset_mask": mask.copy()}}
        if seeds is not None and (self._takes_seed_lists or mask.all()):
            arguments["seed"] = seeds.tolist() if self._takes_seed_lists else int(seeds[0]) % (1 << 30)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*seed.* is ignored")  # EnvPool's, at every reset
            obs, _ = self.vector_env.reset(**arguments)
        self._tensor = obs
        while isinstance(self._tensor, Mapping | tuple):
            self._tensor = next(iter(self._tensor.values() if isinstance(self._tensor, Mapping) else self._tensor))
        self.ended = self.ended & ~mask
        return to_numpy(obs)

    def step_all(self, actions: np.ndarray) -> VectorStep:
        """A simulator that returns torch tensors gets its actions as a tensor on the same device."""
        if self.mode is AutoresetMode.DISABLED and self.ended.any():
            self.reset_many(self.ended, None)
        given: Any = actions
        if hasattr(self._tensor, "detach"):
            import torch

            given = torch.from_numpy(actions).to(self._tensor.device)
        *values, info = self.vector_env.step(given)
        obs, reward, terminated, truncated = map(to_numpy, values)
        terminated, truncated = (np.array(flags, bool).reshape(self.size) for flags in (terminated, truncated))
        restarted = (terminated | truncated) & (self.mode is AutoresetMode.SAME_STEP)
        self.ended = (terminated | truncated) & ~restarted
        return VectorStep(obs, np.array(reward, float).reshape(self.size), terminated, truncated, info, restarted)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        seeds = None if seed is None else seed + np.arange(self.size)
        return row_of(self.reset_many(np.ones(self.size, bool), seeds), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        step = self.step_all(np.repeat(np.asarray(action, self.action_space.dtype)[None], self.size, 0))
        return step.final_obs(0), step.reward[0], step.terminated[0], step.truncated[0], step.final_info(0)

    def render(self) -> Any:
        return to_numpy(self.vector_env.render()[0])


class Borrowed(gymnasium.Wrapper):
    """One member of a vector environment, which stays open when this is closed."""

    def close(self) -> None:
        pass
