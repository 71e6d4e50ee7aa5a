"""The defaults that suit a run with many environments."""

from collections.abc import Mapping
from math import ceil, sqrt
from typing import Any

from copt.core.method import Method
from copt.methods import build_method


def build_for_envs(name: str, overrides: Mapping[str, Any] | None = None, *, device: str = "cpu", envs: int) -> Method:
    """`build_method` for a run that steps `envs` environments. Whatever `overrides` sets stays as it is.

    A round becomes a whole number of steps of every environment. Steps also become cheaper as environments are added,
    while updates do not, so the learner takes fewer and larger ones and keeps up. A published form keeps its own.
    """
    method = build_method(name, overrides, device=device)
    if envs <= 2:
        return method
    defaults: dict[str, Any] = {"round_steps": min(ceil(method.round_steps / envs) * envs, 1 << 16)}
    if not name.endswith("-paper"):
        share = sqrt(2 / envs)
        defaults["updates_per_step"] = max(round(method.updates_per_step * share, 4), 1e-4)
        # A larger batch is nearly free on a GPU. On a CPU it may use up only a part of what was saved.
        growth = min(1 / share, 8) if device == "cuda" else min(max(1, 0.5 / share), 2)
        defaults["batch_size"] = round(method.batch_size * growth / 8) * 8 or method.batch_size
    return build_method(name, defaults | dict(overrides or {}), device=device)
