"""Imitation learning from a few demonstrations.

    import copt

    copt.train("Pendulum-v1", "demos.npz", env_steps=20_000).policy().save("my-policy")
    policy = copt.Policy.load("my-policy")
    policy.reset()
    action = policy.act(obs)

Importing this package imports no other: each name below is loaded when it is first used.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from copt.core.policy import Policy
    from copt.demos.dataset import Demos
    from copt.demos.readers import read_demos
    from copt.envs import EnvSpec
    from copt.errors import InputError
    from copt.local import train
    from copt.methods.learned_reward import LearnedReward

__all__ = ["Demos", "EnvSpec", "InputError", "LearnedReward", "Policy", "read_demos", "train"]

_HOMES = {
    "Demos": "copt.demos.dataset",
    "EnvSpec": "copt.envs",
    "InputError": "copt.errors",
    "LearnedReward": "copt.methods.learned_reward",
    "Policy": "copt.core.policy",
    "read_demos": "copt.demos.readers",
    "train": "copt.local",
}

# Read when torch loads. Its threads otherwise spin so long for each other that one more busy process on a small machine
# slows training a hundredfold.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'copt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
