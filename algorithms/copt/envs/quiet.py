"""Silences simulators where what they say is of no use to the user."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quietly() -> Iterator[None]:
    """No warnings from Python or from MuJoCo, which would also write a log into the current folder."""
    mujoco = sys.modules.get("mujoco")
    if mujoco:
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda message: None)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if mujoco:
            mujoco.set_mju_user_warning(handler)
