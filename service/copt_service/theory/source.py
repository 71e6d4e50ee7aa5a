"""The options that name an MDP. Light to import, for the command line."""

from dataclasses import dataclass
from typing import Any

from copt.exact.settings import option


@dataclass(frozen=True, kw_only=True)
class Source:
    mdp: str = option(
        "", "cliff, grid, random, linear-mixture, shortcut, lock, a FILE.npz or a toy-text id such as FrozenLake-v1"
    )
    horizon: int | None = option(None, "steps in an episode, H")
    temperature: float | None = option(None, "the expert's τ")
    states: int | None = option(None, "states of cliff, random or linear-mixture")
    actions: int | None = option(None, "actions of cliff, random, linear-mixture or lock")
    instance: int | None = option(None, "seed of random, linear-mixture or lock")
    env_kwargs: dict[str, Any] | None = option(None, "a toy-text environment's arguments, as JSON")  # noqa: RUF009
