"""Method names, and the checked hyperparameters behind them.

A name is one of ours, an entry point in the group `copt.methods`, or `package.module:attribute`.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache
from importlib.metadata import entry_points
from inspect import get_annotations
from pkgutil import resolve_name
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from copt.core.method import Method
from copt.errors import InputError, unknown
from copt.methods import bc, copt_ail, copt_ail_paper, csil, dac, expert, filter, hype, iq_learn, opt_ail, ppil, sqil
from copt.methods.presets import SMALL

_OURS: dict[str, Method] = {
    name: method
    for module in (copt_ail, copt_ail_paper, opt_ail, bc, iq_learn, ppil, filter, hype, dac, sqil, csil, expert)
    for name, method in module.METHODS.items()
}


@cache
def _installed() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group="copt.methods")}


def names() -> list[str]:
    """Our methods, and those that installed packages add."""
    return list(_OURS | _installed())


def _defaults(name: str) -> Method:
    if name in _OURS:
        return _OURS[name]
    if ":" not in name and name not in _installed():
        raise unknown("method", name, names())
    try:
        found = resolve_name(_installed().get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import the method {name!r}: {error}. Install its package or fix the name.") from error
    method = found() if isinstance(found, type) and issubclass(found, Method) else found
    if not isinstance(method, Method):
        raise InputError(f"{name!r} is not a method. Name a subclass or an instance of copt.core.method.Method.")
    return method


def hyperparameters(name: str) -> list[str]:
    """The names of a method's hyperparameters."""
    return _defaults(name).names()


@cache
def _adapter(method: Method, key: str) -> TypeAdapter:
    return TypeAdapter(get_type_hints(type(method))[key])


def _checked(method: Method, key: str, value: Any) -> Any:
    try:
        value = _adapter(method, key).validate_python(value)
    except ValidationError as error:
        raise InputError(f"The hyperparameter {key} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
    allowed = method.ranges().get(key)
    if allowed and not allowed.low <= value <= allowed.high:
        raise InputError(f"The hyperparameter {key} is {value}. Set it between {allowed.low:g} and {allowed.high:g}.")
    return value


def build_method(name: str, overrides: Mapping[str, Any] | None = None, *, device: str = "cpu") -> Method:
    """The method with its defaults, made smaller for a CPU unless `size` says otherwise, and then `overrides`.

    Sizes that another package's method has chosen for itself are kept.
    """
    method, known = _defaults(name), hyperparameters(name)
    given = {}
    for key, value in (overrides or {}).items():
        if key not in known:
            raise unknown(f"hyperparameter of {name}", key, known)
        given[key] = _checked(method, key, value)
    published = name.endswith("-paper")
    own = chosen(method)
    size = given.get("size", method.size if "size" in own else "small" if device == "cpu" and not published else "full")
    smaller = {key: value for key, value in SMALL.items() if size == "small" and key not in own}
    changes: dict[str, Any] = smaller | given | {"name": name, "size": size}
    return replace(method, **changes, given=frozenset({*own, *given, "size"}))


def chosen(method: Method) -> set[str]:
    """The hyperparameters that the user set, or that another package's method sets in its classes or its instance."""
    if (ours := _OURS.get(method.name)) and method.given:  # built here, and perhaps changed with `replace` since
        built = ours.settings() | (SMALL if method.size == "small" else {})
        return set(method.given) | {key for key, value in method.settings().items() if value != built.get(key)}
    if method.given or any(method is ours for ours in _OURS.values()):
        return set(method.given)
    classes = [cls for cls in type(method).__mro__ if not cls.__module__.startswith("copt.")]
    declared = {key for cls in classes for key in get_annotations(cls)}
    return declared | {field.name for field in fields(method) if getattr(method, field.name) != field.default}


def name_of(method: Method) -> str:
    """A name from which `build_method` makes this kind of method, also for one that was constructed directly."""
    kind = type(method)
    if ":" in method.name or method.name in _installed() or type(_OURS.get(method.name)) is kind:
        return method.name
    return next((name for name, ours in _OURS.items() if type(ours) is kind), f"{kind.__module__}:{kind.__qualname__}")
