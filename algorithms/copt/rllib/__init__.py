"""Every method as an RLlib algorithm on the new API stack. RLlib is imported on first use of a name."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from copt.rllib.algorithm import Imitation
    from copt.rllib.config import ImitationConfig

__all__ = ["Imitation", "ImitationConfig"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    with warnings.catch_warnings(action="ignore"):  # RLlib imports dm_control, which complains of a missing display
        return getattr(import_module("copt.rllib.algorithm"), name)
