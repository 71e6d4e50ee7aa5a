"""Cheaper stand-ins for what dm_control tasks call at every step. The installed package is left untouched.

A stock step spends most of its time resolving names to indices and running NumPy on single numbers.
"""

import importlib.util
import math
from collections.abc import Callable
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from dm_control.utils import rewards

SIGMOIDS: dict[str, Callable[[float, float], float]] = {
    # Each falls from 1 at distance 0 to `value` at distance 1.
    "gaussian": lambda distance, value: value ** (distance * distance),
    "linear": lambda distance, value: max(0.0, 1 - distance * (1 - value)),
    "quadratic": lambda distance, value: max(0.0, 1 - distance * distance * (1 - value)),
    "long_tail": lambda distance, value: 1 / (distance * distance * (1 / value - 1) + 1),
    "reciprocal": lambda distance, value: 1 / (distance * (1 / value - 1) + 1),
    "hyperbolic": lambda distance, value: 1 / math.cosh(min(700, distance * math.acosh(1 / value))),
}


def tolerance(
    x: Any, bounds: Any = (0.0, 0.0), margin: float = 0.0, sigmoid: str = "gaussian", value_at_margin: float = 0.1
) -> Any:
    """`dm_control.utils.rewards.tolerance` in plain floats."""
    fall, (lower, upper) = SIGMOIDS.get(sigmoid), bounds
    if fall is None or (vector := getattr(x, "ndim", 0)) > 1:
        return rewards.tolerance(x, bounds, margin, sigmoid, value_at_margin)
    values = [
        1.0
        if lower <= number <= upper
        else fall((lower - number if number < lower else number - upper) / margin, value_at_margin)
        if margin
        else 0.0
        for number in (x.tolist() if vector else (float(x),))
    ]
    return np.array(values) if vector else values[0]


@cache
def domain_module(domain: str) -> ModuleType:
    """A private copy of `dm_control.suite.DOMAIN` whose rewards use our `tolerance`."""
    spec = importlib.util.find_spec(f"dm_control.suite.{domain}")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["rewards"] = SimpleNamespace(tolerance=tolerance)
    return module


def overriding(original: Any, **attributes: Any) -> Any:
    """An object that shares all state with `original`, but has these class attributes."""
    view: Any = object.__new__(type(type(original).__name__, (type(original),), attributes))
    view.__dict__ = original.__dict__
    return view


def cached_physics(physics: Any) -> Any:
    """A view of `physics` for reading, which looks each array and each name up once."""
    data = physics.data
    arrays = {name: getattr(data, name) for name in ("qpos", "qvel", "act", "ctrl")}
    return overriding(
        physics,
        model=physics.model,
        # MjData's metaclass would replace the two properties that the class defines itself.
        data=overriding(data, **arrays, model=data.model, contact=type(data).contact),
        named=SimpleNamespace(model=_CachedFields(physics.named.model), data=_CachedFields(physics.named.data)),
    )


class _CachedFields:
    def __init__(self, fields: Any) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> "_CachedField":
        field = vars(self)[name] = _CachedField(getattr(self._fields, name))
        return field


class _CachedField:
    """A named array, such as `named.data.xmat`, that remembers the numeric index of each key."""

    __slots__ = ("_array", "_indices", "_named")

    def __init__(self, named: Any) -> None:
        self._named, self._array = named, named.view()
        self._indices: dict[Any, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        label = key if type(key) is str else repr(key)  # lists and slices cannot be hashed
        try:
            return self._array[self._indices[label]]
        except KeyError:
            index = self._named._convert_key(key)
            self._indices[label] = np.array(index) if isinstance(index, list) else index
            return self._array[index]
